"""Reads a DICOM Segmentation: binary, fractional or a label map."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from ctatlas.files.dicom.headers import frame_item, frame_plane
from ctatlas.files.dicom.patches import Patch, distinct, lie_on, slabs, stacked
from ctatlas.files.dicom.pixels import stored_frames
from ctatlas.files.limits import check_size
from ctatlas.model.anatomy import Code, Terminology
from ctatlas.model.cohort import Outline
from ctatlas.model.grid import Array, Grid, affine_matrix
from ctatlas.model.volume import Volume


def _terminology(segment: Dataset) -> Terminology | None:
    kinds = segment.get("SegmentedPropertyTypeCodeSequence") or [Dataset()]
    items = [
        *(segment.get("SegmentedPropertyCategoryCodeSequence") or [Dataset()])[:1],
        kinds[0],
        *(kinds[0].get("SegmentedPropertyTypeModifierCodeSequence") or [])[:1],
    ]
    fields = ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")
    codes = [Code(*(str(item.get(field) or "") for field in fields)) for item in items]
    return Terminology(*codes) if all(map(all, codes)) else None


def _colour(segment: Dataset) -> tuple[int, ...] | None:
    from highdicom.color import CIELabColor

    lab = segment.get("RecommendedDisplayCIELabValue")
    return tuple(CIELabColor.from_dicom_value(lab).to_rgb(clip=True)) if lab else None


def list_segments(path: Path, data: Dataset) -> Iterator[Outline]:
    """A segment with no name of its own is called by its code."""
    for segment in data.SegmentSequence:
        number, terms = int(segment.SegmentNumber), _terminology(segment)
        name = str(segment.get("SegmentLabel") or f"Segment {number}")
        if (
            terms
            and terms.type.meaning != "Tissue"
            and re.fullmatch(r"(?i)(segment)?[ _]?\d+", name)
        ):
            name = " ".join(code.meaning for code in (terms.modifier, terms.type) if code)
        if number:
            yield Outline(name, path, (number,), colour=_colour(segment), terminology=terms)


def _lattice(data: Dataset, scan: Grid | None, planes: Array | None) -> tuple[Grid, Array | None]:
    """A grid with the frames' pixels: in the scan's planes if they are, which are then returned."""
    count = int(data.get("NumberOfFrames") or 1)
    positions = np.array([frame_plane(data, frame)[0] for frame in range(count)])
    axes = frame_plane(data, 0)[1]
    if scan and planes is not None:
        heights = scan.to_index(positions)[:, 2]
        parallel = np.abs(scan.lps_to_index[2, :3] @ axes) @ (data.Columns, data.Rows) < 0.1
        if parallel and lie_on(heights, planes):
            origin = positions[0] - heights[0] * scan.axes_mm[:, 2]
            matrix = affine_matrix(np.column_stack([axes, scan.axes_mm[:, 2]]), origin)
            return Grid((1, 1, 1), matrix), planes
    normal = np.cross(*axes.T) / np.linalg.norm(np.cross(*axes.T))
    heights = positions @ normal
    gaps, measures = np.diff(distinct(heights, 0.01)), frame_item(data, 0, "PixelMeasuresSequence")
    stated = abs(float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 1))
    # Empty frames are left out, so a few frames may all be far apart.
    step_mm = gaps.min() if len(gaps) > 3 else min([*gaps, stated])
    if len(gaps):
        normal = (positions[heights.argmax()] - positions[heights.argmin()]) / np.ptp(heights)
    matrix = affine_matrix(np.column_stack([axes, normal * step_mm]), positions[heights.argmin()])
    return Grid((1, 1, 1), matrix), None


def read_segments(
    data: Dataset, outlines: Sequence[Outline], scan: Grid | None, planes: Array | None
) -> Iterator[Volume | None]:
    """Each outline's mask. `planes` are the indices k of the scan's slices, if it is DICOM."""
    path, numbers = outlines[0].path, {outline.values[0] for outline in outlines}
    check_size((data.Columns, data.Rows, 100), path)
    grid, planes = _lattice(data, scan, planes)
    least = max(int(data.get("MaximumFractionalValue") or 1) / 2, 0.5)
    patches = defaultdict(list)
    for frame, stored in enumerate(stored_frames(data)):
        i, j, k = grid.to_index(frame_plane(data, frame)[0])
        if data.SegmentationType == "LABELMAP":
            found = {number: stored == number for number in numbers}
        else:
            number = frame_item(
                data, frame, "SegmentIdentificationSequence"
            ).ReferencedSegmentNumber
            found = {number: stored >= least} if number in numbers else {}
        for number, pixels in found.items():
            rows, columns = (np.flatnonzero(pixels.any(axis=axis)) for axis in (1, 0))
            if len(rows):
                part = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
                patches[number].append(Patch(round(i) + columns[0], round(j) + rows[0], k, part))
    for outline in outlines:
        own = sorted(patches[outline.values[0]], key=lambda patch: patch.k)
        ends = slabs(np.array([patch.k for patch in own]), 1, planes) if own else None
        yield None if ends is None else stacked(own, ends, grid, path)
