"""What a DICOM file is, and where its slices lie."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.filereader import read_partial

from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array

LABEL_MODALITIES = ("RTSTRUCT", "SEG")

_CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
_PIXEL_DATA, _ROI_CONTOURS = 0x7FE00010, 0x30060039


@dataclass(frozen=True, eq=False)
class Slice:
    """One image: a file, or a frame of one."""

    path: Path
    frame: int
    uid: str
    series: str
    #: The UID of the patient coordinate system.
    space: str
    #: What else sets one volume of a series apart from another.
    kind: tuple[object, ...]
    description: str
    acquisition: int | None
    number: int
    #: Columns and rows.
    size: tuple[int, int]
    position_lps: Array
    #: The steps to the next column and the next row.
    axes_mm: Array
    #: The slope and intercept from stored values to Hounsfield units.
    rescale: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Header:
    path: Path
    modality: str
    #: Empty for anything but CT slices.
    slices: tuple[Slice, ...] = ()


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Refuse the file for whatever goes wrong inside the block."""
    try:
        yield
    except (InputError, PermissionError):
        raise
    # pydicom raises many kinds on a damaged file. Their texts may quote the patient's data.
    except Exception as error:
        raise InputError(f"{path} is damaged or cut short. Copy or export it again.") from error


def read_dataset(path: Path, *, pixels: bool = True) -> Dataset:
    data = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in data.file_meta:
        data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return data


def frame_item(data: Dataset, frame: int, sequence: str) -> Dataset:
    """Where a frame's attributes are: in its own functional group, a shared one, or the top."""
    for groups, n in (("PerFrame", frame), ("Shared", 0)):
        items = data.get(f"{groups}FunctionalGroupsSequence")
        if items and items[n].get(sequence):
            return items[n].get(sequence)[0]  # type: ignore[no-any-return]
    return data


def frame_plane(data: Dataset, frame: int) -> tuple[Array, Array]:
    """The centre of a frame's first pixel, and the steps to the next column and row."""
    position = frame_item(data, frame, "PlanePositionSequence").ImagePositionPatient
    directions = frame_item(data, frame, "PlaneOrientationSequence").ImageOrientationPatient
    spacing = np.array(frame_item(data, frame, "PixelMeasuresSequence").PixelSpacing, float)
    origin, units = np.array(position, float).reshape(3), np.array(directions, float).reshape(2, 3)
    sane = np.abs([*origin, *spacing, *units.ravel()]).max() < 1e7 and spacing.min() > 1e-4
    if not sane or np.abs(units @ units.T - np.eye(2)).max() > 0.02:
        raise ValueError("impossible geometry")
    return origin, units.T * spacing.reshape(2)[::-1]


def _number(value: Any, default: Any) -> Any:
    return default if value in (None, "") else float(value)


def _slice(path: Path, data: Dataset, frame: int) -> Slice:
    content = frame_item(data, frame, "FrameContentSequence")
    scale = frame_item(data, frame, "PixelValueTransformationSequence")
    acquisition = _number(
        content.get("FrameAcquisitionNumber", data.get("AcquisitionNumber")), None
    )
    kind = ("ConvolutionKernel", "TemporalPositionIdentifier", "TemporalPositionIndex", "StackID")
    rescale = _number(scale.get("RescaleSlope"), 1.0), _number(scale.get("RescaleIntercept"), 0.0)
    if not np.abs(rescale).max() < 1e9:
        raise ValueError("impossible scale")
    return Slice(
        path,
        frame,
        str(data.get("SOPInstanceUID", "")),
        str(data.get("SeriesInstanceUID", "")),
        str(data.get("FrameOfReferenceUID", "")),
        tuple(str(content.get(keyword, "")) for keyword in kind),
        f"series {data.get('SeriesNumber') or ''} {data.get('SeriesDescription') or ''}".strip(),
        acquisition and int(acquisition),
        int(_number(data.get("InstanceNumber"), 0)),
        (int(data.Columns), int(data.Rows)),
        *frame_plane(data, frame),
        rescale,
    )


def _slices(path: Path, data: Dataset, bytes_left: int) -> tuple[Slice, ...]:
    if "LOCALIZER" in (data.get("ImageType") or "") or (data.get("SamplesPerPixel") or 1) > 1:
        return ()
    placed = "ImagePositionPatient" in data or "PerFrameFunctionalGroupsSequence" in data
    if not placed and ("Rows" in data or data.get("SOPClassUID") not in _CT_CLASSES):
        return ()
    frames = int(data.get("NumberOfFrames") or 1)
    if frames > 1 and "PerFrameFunctionalGroupsSequence" not in data:
        raise InputError(
            f"{path} has {frames} frames but does not say where they lie. Export the series "
            "again, as single slices or as Enhanced CT."
        )
    syntax = data.file_meta.get("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    stored = frames * data.Rows * data.Columns * data.BitsAllocated // 8
    if not stored or (
        not syntax.is_deflated and bytes_left < (16 if syntax.is_compressed else stored)
    ):
        raise EOFError("the pixels are missing")
    return tuple(_slice(path, data, frame) for frame in range(frames))


@lru_cache(maxsize=20_000)
def _header(path: Path, size: int, _state: object) -> Header:
    with parsing(path), path.open("rb") as file:
        data = read_partial(file, lambda tag, *_: tag in (_PIXEL_DATA, _ROI_CONTOURS), force=True)
        if data.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
            return Header(path, "")
        modality = data.get("Modality") or dict.fromkeys(_CT_CLASSES, "CT")[data.SOPClassUID]
        if modality != "CT":
            # A file that was cut within this very field must not pass for another kind.
            return Header(path, str(modality) if data.SeriesInstanceUID else "")
        return Header(path, "CT", _slices(path, data, size - file.tell()))


def read_header(path: Path) -> Header:
    """A folder is looked through several times in one run, so headers are remembered."""
    state = path.stat()
    return _header(path, state.st_size, (state.st_mtime_ns, state.st_ctime_ns, state.st_ino))
