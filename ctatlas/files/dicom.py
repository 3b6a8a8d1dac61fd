"""A folder of DICOM slices as one volume, at its true geometry."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.misc import is_dicom

from ctatlas.files.images import reading, visible
from ctatlas.jobs.threads import thread_map
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array, Grid, affine_matrix
from ctatlas.model.volume import Volume

_IMAGE_TAGS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns")
#: A stack with fewer slices is a scout or a screen shot.
_FEWEST_SLICES = 4


@dataclass(frozen=True, eq=False)
class _Slice:
    path: Path
    #: What all slices of one volume share.
    stack: tuple[object, ...]
    description: str
    position_lps: Array
    #: The steps to the next column and the next row.
    axes_mm: Array


def _slice_files(folder: Path) -> list[Path]:
    files = (path for path in visible(folder) if path.is_file() and path.name != "DICOMDIR")
    return [path for path in files if path.suffix.lower() == ".dcm" or is_dicom(path)]


def holds_dicom(path: Path) -> bool:
    return path.is_dir() and bool(_slice_files(path))


def _read_header(path: Path) -> _Slice | None:
    """None for anything but a CT slice."""
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if header.get("Modality", "CT") != "CT" or "LOCALIZER" in header.get("ImageType", ""):
            return None
        if "Modality" in header and "Rows" in header and _IMAGE_TAGS[0] not in header:
            return None
        position, directions, spacing, rows, columns = (header[tag].value for tag in _IMAGE_TAGS)
        axes = np.reshape(np.array(directions, float), (2, 3)).T * np.array(spacing, float)[::-1]
        stack = header.get("SeriesInstanceUID"), rows, columns, *axes.round(3).ravel()
        description = f"series {header.get('SeriesNumber')} {header.get('SeriesDescription', '')}"
        return _Slice(path, stack, description.strip(), np.array(position, float), axes)
    except Exception as error:  # pydicom raises many kinds on a damaged file
        raise InputError(f"{path} is not a whole DICOM slice. Export the series again.") from error


def _only_stack(folder: Path) -> list[_Slice]:
    stacks = defaultdict(list)
    for header in filter(None, map(_read_header, _slice_files(folder))):
        stacks[header.stack].append(header)
    volumes = [stack for stack in stacks.values() if len(stack) >= _FEWEST_SLICES]
    if not volumes:
        raise InputError(
            f"{folder} holds no series of CT slices. Give the folder that has the slices "
            "directly in it, one to a file."
        )
    if len(volumes) > 1:
        listed = "; ".join(f"{stack[0].description} ({len(stack)} slices)" for stack in volumes)
        raise InputError(
            f"{folder} holds several CT volumes: {listed}. Put the one to use in its own folder."
        )
    return volumes[0]


def _read_pixels(piece: _Slice) -> Array:
    with reading(piece.path):
        image = sitk.ReadImage(str(piece.path), sitk.sitkFloat32, "GDCMImageIO")
    return np.asarray(np.rint(sitk.GetArrayViewFromImage(image)[0].clip(-32768, 32767)), np.int16)


def read_series(folder: Path) -> Volume:
    """The folder's one CT volume in Hounsfield units. A tilted gantry gives a sheared grid."""
    stack = _only_stack(folder)
    normal = np.cross(*stack[0].axes_mm.T)
    stack.sort(key=lambda piece: piece.position_lps @ normal)
    positions = np.array([piece.position_lps for piece in stack])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if gaps.min() < 0.01:
        raise InputError(
            f"{folder} has several slices at one position, so it holds more than one "
            "acquisition. Put the one to use in its own folder."
        )
    step = (positions[-1] - positions[0]) / (len(stack) - 1)
    even = positions[0] + np.outer(np.arange(len(stack)), step)
    if np.linalg.norm(positions - even, axis=1).max() > 0.1 * np.linalg.norm(step):
        raise InputError(
            f"{folder} has slices from {gaps.min():.3g} to {gaps.max():.3g} mm apart: some are "
            "missing or the spacing changes. Export the whole series, evenly spaced."
        )
    array = np.stack(list(thread_map(_read_pixels, stack)))
    axes = np.column_stack([stack[0].axes_mm, step])
    return Volume(array, Grid(array.shape[::-1], affine_matrix(axes, positions[0])))
