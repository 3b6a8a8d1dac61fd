"""Registration of one scan to another, from start to finish."""

from __future__ import annotations

from pathlib import Path

from ctatlas.files.atomic import check_ending, check_output
from ctatlas.files.scans import read_scan
from ctatlas.files.transforms import write_transform
from ctatlas.imaging.algebra import serial_algebra
from ctatlas.imaging.body import body
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.jobs.threads import thread_map
from ctatlas.model.errors import InputError
from ctatlas.model.settings import REGISTRATION_METHODS
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume, common_range, hu_range
from ctatlas.registration.affine import FINE_AFFINE_ROUNDS, register_affine
from ctatlas.registration.dense import DENSE_ROUNDS, register_dense
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.start import find_start


@serial_algebra()
def register(
    fixed: Volume, moving: Volume, method: str = "dense", progress: Progress = SILENT
) -> Transform:
    """The transform from points of `fixed` to the matching points of `moving`.

    `method` is "affine", or "dense" for affine followed by a fold-free deformation.
    """
    if method not in REGISTRATION_METHODS:
        raise InputError(f"There is no method {method!r}. Use one of {REGISTRATION_METHODS}.")
    starting, deforming = progress.split(1, 3 if method == "dense" else 0)
    starting.report(0, "Finding the pose")
    hu = common_range(hu_range(fixed), hu_range(moving))
    target, source = thread_map(lambda scan: Pyramid.of_body(body(scan, 2, hu)), (fixed, moving))
    affine = register_affine(target, source, find_start(target, source).transform)
    starting.report(1, "Finding the pose")
    if method == "affine":
        return register_affine(target, source, affine, FINE_AFFINE_ROUNDS)
    return register_dense(target, source, affine, DENSE_ROUNDS, deforming)


def register_files(
    fixed: str | Path,
    moving: str | Path,
    out: str | Path,
    method: str = "dense",
    progress: Progress = SILENT,
) -> Transform:
    """Register two scan files or DICOM folders, and write the transform as an ITK `.h5` file."""
    check_ending(Path(out), ".h5")
    check_output(Path(out))
    target, source = thread_map(read_scan, (fixed, moving))
    transform = register(target, source, method, progress)
    write_transform(transform, target.grid, out)
    return transform
