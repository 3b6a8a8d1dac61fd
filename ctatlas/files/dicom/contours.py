"""Reads an RT Structure Set."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from ctatlas.files.dicom.patches import Patch, distinct, lie_on, slabs, stacked
from ctatlas.files.dicom.polygons import enclosed, filled
from ctatlas.files.dicom.stacks import WIDEST_GAP_MM
from ctatlas.files.limits import check_size
from ctatlas.model.cohort import Outline
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array, Grid, affine_matrix
from ctatlas.model.volume import Volume

_LOG = logging.getLogger(__name__)

CONTOUR_DATA = 0x30060050
_SAME_PLANE_MM = 0.1


def _closed(roi: Dataset) -> list[Dataset]:
    contours = roi.get("ContourSequence") or []
    return [c for c in contours if c.ContourGeometricType.startswith("CLOSED")]


def list_rois(path: Path, data: Dataset) -> Iterator[Outline]:
    """The regions that enclose something. Points, lines and empty regions do not."""
    drawn = {int(roi.ReferencedROINumber): roi for roi in data.ROIContourSequence}
    roles = {
        int(observation.ReferencedROINumber): str(observation.get("RTROIInterpretedType") or "")
        for observation in data.get("RTROIObservationsSequence") or []
    }
    for roi in data.StructureSetROISequence:
        number = int(roi.ROINumber)
        if number in drawn and _closed(drawn[number]):
            colour = tuple(int(part) % 256 for part in drawn[number].get("ROIDisplayColor") or ())
            name, role = str(roi.get("ROIName") or f"ROI {number}"), roles.get(number, "")
            yield Outline(
                name, path, (number,), role=role, colour=colour if len(colour) == 3 else None
            )


def _points(contour: Dataset) -> Array:
    # From the raw text: pydicom would make an object of each number.
    text = contour.get_item(CONTOUR_DATA).value or b""
    points = np.array(text.strip(b" \0").split(b"\\"), float).reshape(-1, 3)
    if (
        len(points) != contour.get("NumberOfContourPoints", len(points))
        or not np.abs(points).max() < 1e6
    ):
        raise ValueError("points are missing or impossible")
    return points


def _lattice(polygons: Sequence[Array], scan: Grid | None, path: Path) -> Grid:
    """A grid whose k counts the polygons' planes: the scan's own, if any of its axes does that."""
    some = sorted(polygons, key=len)[-20:]
    normal = np.linalg.eigh(sum(np.cov(points.T) for points in some))[1][:, 0]
    options = [scan.index_to_lps[:, [*np.roll(range(3), n), 3]] for n in range(3)] if scan else []
    across = np.cross(normal, np.eye(3)[np.abs(normal).argmin()])
    axes = np.column_stack([across, np.cross(normal, across), normal])
    pixel_mm = min(scan.spacing_mm.min(), 1.0) if scan else 1.0
    options.append(affine_matrix(axes / np.linalg.norm(axes, axis=0) * pixel_mm, some[0][0]))
    for matrix in options:
        grid = Grid((1, 1, 1), matrix)
        if all(np.ptp(grid.to_index(points)[:, 2]) < 0.25 for points in polygons):
            return grid
    raise InputError(
        f"{path} has contours that do not lie in parallel planes. Export it with its contours "
        "on the slices of the CT."
    )


def _patch(polygons: list[Array], k: float, path: Path, *, xor: bool) -> Patch:
    flat = [points[:, :2] for points in polygons]
    every = np.concatenate(flat)
    low = np.floor(every.min(axis=0)).astype(int)
    columns, rows = (np.ceil(every.max(axis=0)).astype(int) - low + 1).tolist()
    check_size((columns, rows, 100), path)
    fill = filled if xor else enclosed
    return Patch(low[0], low[1], k, fill([points - low for points in flat], (rows, columns)))


def read_rois(
    data: Dataset, outlines: Sequence[Outline], scan: Grid | None, planes: Array | None
) -> Iterator[Volume | None]:
    """Each outline's mask. `planes` are the indices k of the scan's slices, if it is DICOM."""
    path = outlines[0].path
    rois = {
        int(roi.ReferencedROINumber): [p for p in map(_points, _closed(roi)) if len(p) > 2]
        for roi in data.ROIContourSequence
    }
    xor = {
        int(roi.ReferencedROINumber)
        for roi in data.ROIContourSequence
        if any(contour.ContourGeometricType.endswith("XOR") for contour in _closed(roi))
    }
    wanted = [points for outline in outlines for points in rois[outline.values[0]]]
    if not wanted:
        yield from [None] * len(outlines)
        return
    grid = _lattice(wanted, scan, path)
    step_mm = 1 / np.linalg.norm(grid.lps_to_index[2, :3])
    middles = [points.mean(axis=0) for polygons in rois.values() for points in polygons]
    heights = distinct(grid.to_index(middles)[:, 2], _SAME_PLANE_MM / step_mm)
    thickness = float(np.quantile(np.diff(heights), 0.5, method="lower")) if len(heights) > 1 else 1
    own = scan is not None and np.array_equal(grid.index_to_lps, scan.index_to_lps)
    on_slices = own and planes is not None and lie_on(heights, planes)
    ends = slabs(heights, thickness, planes if on_slices else None)
    for outline in outlines:
        by_plane = defaultdict(list)
        for points in map(grid.to_index, rois[outline.values[0]]):
            by_plane[int(np.abs(heights - points[:, 2].mean()).argmin())].append(points)
        used = sorted(by_plane)
        spans = ends[used]
        skipped = (spans[1:, 0] - spans[:-1, 1]) * step_mm
        if len(used) > 3 and skipped.min() > _SAME_PLANE_MM and skipped.max() < WIDEST_GAP_MM:
            _LOG.warning(
                "%s has %s on only some slices. Those between are filled.", path, outline.name
            )
            spans[1:, 0] = spans[:-1, 1] = (spans[1:, 0] + spans[:-1, 1]) / 2
        patches = [
            _patch(by_plane[n], heights[n], path, xor=outline.values[0] in xor) for n in used
        ]
        yield stacked(patches, spans, grid, path) if patches else None
