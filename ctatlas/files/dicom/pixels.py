"""The voxels of a CT volume, in Hounsfield units."""

from __future__ import annotations

import itertools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import iter_pixels

from ctatlas.files import sitk
from ctatlas.files.dicom.headers import parsing, read_dataset
from ctatlas.files.dicom.stacks import Stack
from ctatlas.files.images import itk_name
from ctatlas.jobs.threads import thread_map
from ctatlas.model.grid import Array
from ctatlas.model.volume import Volume

_LOG = logging.getLogger(__name__)

_AIR_HU = -1024
_PIXEL_MODULE = slice(0x00280002, 0x00280104)


def _through_itk(data: Dataset, frame: bytes) -> Array:
    """ITK has the JPEG decoders that pydicom lacks, but reads only files.

    The file that it gets holds one frame and nothing about the patient.
    """
    if b"\xff\xd9" not in frame[-16:]:
        raise EOFError("the frame has no end")
    single = Dataset(data[_PIXEL_MODULE])
    single.file_meta = FileMetaDataset()
    single.file_meta.TransferSyntaxUID = data.file_meta.TransferSyntaxUID
    single.SOPClassUID, single.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2"
    single.NumberOfFrames, single.PixelData = 1, encapsulate([frame])
    single.PhotometricInterpretation = "MONOCHROME2"
    with tempfile.TemporaryDirectory(prefix="ctatlas-") as scratch:
        single.save_as(path := Path(scratch, "frame.dcm"), enforce_file_format=True)
        with itk_name(path) as name:
            return np.asarray(
                sitk.GetArrayFromImage(sitk.ReadImage(name, imageIO="GDCMImageIO"))[0]
            )


def stored_frames(data: Dataset) -> Iterator[Array]:
    """Each frame's values as they are stored."""
    syntax, count = data.file_meta.TransferSyntaxUID, int(data.get("NumberOfFrames") or 1)
    if syntax in uid.JPEGTransferSyntaxes or not get_decoder(syntax).is_available:
        for frame in generate_frames(data.PixelData, number_of_frames=count):
            yield _through_itk(data, frame)
    elif data.BitsAllocated == 1 and not syntax.is_compressed:
        # Frames of single bits need not start on a byte.
        bits, area = np.frombuffer(data.PixelData, np.uint8), data.Rows * data.Columns
        for start in range(0, count * area, area):
            part = np.unpackbits(bits[start // 8 : (start + area + 7) // 8], bitorder="little")
            yield part[start % 8 :][:area].reshape(data.Rows, data.Columns)
    else:
        yield from itertools.islice(iter_pixels(data), count)


def _hounsfield(data: Dataset, stored: Array, rescale: tuple[float, float]) -> Array:
    values = np.rint(stored * np.float32(rescale[0]) + np.float32(rescale[1]))
    padding = data.get("PixelPaddingValue")
    # Padding below air needs no care, and some scanners name a value that tissue has too.
    if isinstance(padding, int) and padding % 2**16 * rescale[0] + rescale[1] > 3000:
        values[stored == np.array(padding).astype(stored.dtype)] = _AIR_HU
    return np.asarray(values.clip(-32768, 32767))


def _fill_between(array: Array, planes: Array) -> None:
    """Turn slices that lie at the array's start into the even planes, from the far end back."""
    slices = array[: len(planes)]
    if (planes != np.rint(planes)).any():
        slices = slices.copy()
    for k in range(round(planes[-1]), -1, -1):
        above = min(int(np.searchsorted(planes, k)), len(planes) - 1)
        below = max(above - 1, 0)
        share = np.float32((planes[above] - k) / (planes[above] - planes[below] or 1))
        # Padding must not be blended into tissue.
        upper, lower = (np.maximum(slices[n], _AIR_HU) for n in (above, below))
        array[k] = np.rint(upper * (1 - share) + lower * share) if share else slices[above]


def read_stack(stack: Stack) -> Volume:
    """The volume on `stack.grid`. Planes for which there is no slice are interpolated."""
    grid, count = stack.grid, len(stack.slices)
    array = np.empty((max(grid.size[2], count), *grid.shape[1:]), np.int16)
    places: dict[Path, dict[int, int]] = defaultdict(dict)
    for n, piece in enumerate(stack.slices):
        places[piece.path][piece.frame] = n

    def read(path: Path) -> None:
        with parsing(path):
            data, wanted = read_dataset(path), places[path]
            for frame, stored in enumerate(stored_frames(data)):
                if (n := wanted.pop(frame, None)) is not None:
                    array[n] = _hounsfield(data, stored, stack.slices[n].rescale)
            if wanted:
                raise EOFError("frames are missing")

    list(thread_map(read, places))
    if not np.array_equal(stack.planes, np.arange(count)):
        gaps = np.diff(stack.planes) * grid.spacing_mm[2]
        _LOG.warning(
            "%s has slices %.3g to %.3g mm apart. It is interpolated to even steps of %.3g mm.",
            *(stack.folder, gaps.min(), gaps.max(), grid.spacing_mm[2]),
        )
        _fill_between(array, stack.planes)
    return Volume(array[: grid.size[2]], grid)
