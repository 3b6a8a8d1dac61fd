"""CT scans in Hounsfield units, from any supported file or folder."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ctatlas.files.images import image_ending, read_image, visible
from ctatlas.model.errors import InputError
from ctatlas.model.volume import Volume

#: Any scan of a patient shows fat or air below the first, and muscle above the second.
_MUST_SPAN_HU = (-50, 50)
_SMALLEST_MM = 30
_LONGEST_MM = 3000


def holds_dicom(path: Path) -> bool:
    """Whether the path is a folder with DICOM files directly in it."""
    from ctatlas.files import dicom  # noqa: PLC0415 - pydicom is slow to import

    return dicom.holds_dicom(path)


def read_scan(path: str | Path) -> Volume:
    """Read a NIfTI, NRRD or MetaImage file or a DICOM folder, as int16 Hounsfield units."""
    path = Path(path)
    if path.is_dir():
        from ctatlas.files.dicom import read_series  # noqa: PLC0415

        scan = read_series(path)
    else:
        scan = read_image(path)
    if scan.array.ndim != 3:
        raise InputError(f"{path} has several values in each voxel. Give a CT volume.")
    if scan.grid.extent_mm.min() < _SMALLEST_MM or scan.grid.extent_mm.max() > _LONGEST_MM:
        extent = " x ".join(f"{length:.3g}" for length in scan.grid.extent_mm)
        raise InputError(
            f"{path} spans {extent} mm, but a scan must span {_SMALLEST_MM} to {_LONGEST_MM} mm "
            "in each direction. Give the whole scan, with its voxel size in millimetres."
        )
    array = scan.array
    if array.dtype.kind == "f":
        array = np.rint(np.nan_to_num(array, copy=False, nan=-1000), out=array)
    low, high = array.min(), array.max()
    if low > _MUST_SPAN_HU[0] or high < _MUST_SPAN_HU[1]:
        raise InputError(
            f"{path} holds values from {low:g} to {high:g}, not Hounsfield units: it is rescaled, "
            "offset, a label map or not CT. Export it from the original DICOM series."
        )
    if array.dtype != np.int16:
        array = np.clip(array, max(low, -32768), min(high, 32767), out=array).astype(np.int16)
    return Volume(array, scan.grid)


def _scans_under(folder: Path) -> list[Path]:
    found = [folder] if holds_dicom(folder) else []
    for path in visible(folder):
        # TotalSegmentator keeps a scan's masks in a folder of this name.
        if path.is_dir() and path.name != "segmentations":
            found += _scans_under(path)
        elif image_ending(path) not in ("", ".seg.nrrd") and path.is_file():
            found.append(path)
    return found


def find_scans(paths: Iterable[str | Path]) -> list[Path]:
    """The scans among files, DICOM folders and folders of them."""
    scans = []
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        found = _scans_under(path) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no scan. Give NIfTI, NRRD, MetaImage or DICOM files.")
        scans += found
    return list(dict.fromkeys(scans))
