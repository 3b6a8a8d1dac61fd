"""Image files, through SimpleITK: NIfTI, NRRD and MetaImage."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from ctatlas.files.atomic import replacing
from ctatlas.files.packing import unpacked_size
from ctatlas.jobs.threads import thread_map
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Grid, affine_matrix
from ctatlas.model.volume import Volume

#: Longer endings come first.
ENDINGS = (".seg.nrrd", ".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd")


def image_ending(path: Path) -> str:
    """The ending that marks the path as an image, or an empty string."""
    return next((ending for ending in ENDINGS if path.name.lower().endswith(ending)), "")


def stem(path: Path) -> str:
    """The name without an image's ending."""
    return path.absolute().name[: -len(image_ending(path)) or None]


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without hidden ones such as macOS's `._` files."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def images_in(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if image_ending(path) and path.is_file()]


def to_volume(image: sitk.Image) -> Volume:
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    grid = Grid(image.GetSize(), affine_matrix(axes, image.GetOrigin()))
    return Volume(sitk.GetArrayFromImage(image), grid)


def to_image(volume: Volume) -> sitk.Image:
    image = sitk.GetImageFromArray(volume.array, isVector=volume.array.ndim == 4)
    image.SetOrigin(volume.grid.origin_lps.tolist())
    image.SetSpacing(volume.grid.spacing_mm.tolist())
    image.SetDirection((volume.grid.axes_mm / volume.grid.spacing_mm).ravel().tolist())
    return image


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a reader's failure into a refusal of the file."""
    try:
        yield
    except (RuntimeError, OSError, EOFError, zlib.error) as error:
        detail = str(error).strip().splitlines()[-1].rstrip(".")
        raise InputError(
            f"{path} is damaged or not in the format that its name says ({detail}). "
            "Copy or export it again."
        ) from error


def open_image(path: Path) -> sitk.ImageFileReader:
    """A reader that has read the header only."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    if not image_ending(path):
        raise InputError(
            f"{path} is not a NIfTI, NRRD or MetaImage file. Give a file that ends in "
            f"{', '.join(ENDINGS[1:])}, or for DICOM the folder of the series."
        )
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    with reading(path):
        reader.ReadImageInformation()
    size = reader.GetSize()
    if len(size) < 3 or math.prod(size[3:]) > 1:
        shape = " x ".join(map(str, size))
        raise InputError(f"{path} is {shape} voxels, not one 3D volume. Export a single volume.")
    return reader


def _check_nifti(path: Path, reader: sitk.ImageFileReader, found: int) -> None:
    """ITK fills a short NIfTI file up with zeros, and guesses an orientation that is missing."""
    offset, bits = (int(float(reader.GetMetaData(key))) for key in ("vox_offset", "bitpix"))
    expected = offset + math.prod(reader.GetSize()) * bits // 8
    if found < expected:
        raise InputError(f"{path} is cut short: {found} of {expected} bytes. Copy it again.")
    if reader.GetMetaData("qform_code") == reader.GetMetaData("sform_code") == "0":
        raise InputError(
            f"{path} records no orientation, so left cannot be told from right. "
            "Convert it again from the original DICOM series."
        )


def read_image(path: Path) -> Volume:
    """The file's voxels as they are stored, in its own axis order."""
    reader = open_image(path)
    with reading(path):
        jobs: list[Callable[[], Any]] = [reader.Execute, lambda: unpacked_size(path)]
        image, size = thread_map(lambda job: job(), jobs)
    if image_ending(path).startswith(".nii"):
        _check_nifti(path, reader, size)
    return to_volume(image[:, :, :, 0] if image.GetDimension() == 4 else image)


def check_writable(path: Path, grid: Grid | None = None) -> None:
    """Refuse a name whose format is unknown or cannot hold the grid."""
    if not image_ending(path) or not path.name.endswith(image_ending(path)):
        raise InputError(f"{path} has no known ending. End it in {', '.join(ENDINGS)}.")
    directions = np.eye(3) if grid is None else grid.axes_mm / grid.spacing_mm
    sheared = np.abs(directions.T @ directions - np.eye(3)).max() > 1e-3
    if sheared and image_ending(path).startswith(".nii"):
        raise InputError(
            f"{path} cannot hold the grid of a scan with a tilted gantry. Write .seg.nrrd instead."
        )


def write_image(volume: Volume, path: Path, fields: Mapping[str, str] | None = None) -> None:
    """Write the volume, with extra header fields, in the format that the path's ending names."""
    check_writable(path, volume.grid)
    image = to_image(volume)
    for key, value in (fields or {}).items():
        image.SetMetaData(key, value)
    with replacing(path) as scratch:
        try:
            sitk.WriteImage(image, str(scratch), useCompression=True, compressionLevel=1)
        except RuntimeError as error:
            raise OSError(str(error).strip().splitlines()[-1]) from error
