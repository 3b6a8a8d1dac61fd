"""Linear interpolation of volumes, through transforms."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from ctatlas.imaging.compiled import inlined, kernel
from ctatlas.jobs.threads import run_split
from ctatlas.model.grid import Array, Grid, affine_matrix, apply_affine
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume

IDENTITY = Transform()

_STILL = Volume(np.zeros((1, 1, 1, 3), np.float32), Grid((1, 1, 1), np.eye(4)))

Point = tuple[float, float, float]


@inlined
def _mapped(matrix: Array, x: float, y: float, z: float) -> Point:
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


@inlined
def _between(position: float, length: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """The voxels on both sides of a position, and the share of the second.

    Unsigned, because numba tests signed indices for counting from the end.
    """
    clamped = min(max(np.float32(0), np.float32(position)), np.float32(length - 1))
    first = np.int32(clamped)
    return np.uint64(first), np.uint64(min(first + 1, length - 1)), clamped - np.float32(first)


@inlined
def _blend(first: float, second: float, share: np.float32) -> np.float32:
    return np.float32(first) + share * (np.float32(second) - np.float32(first))


@inlined
def _interpolated(array: Array, point: Point, component: int) -> np.float32:
    """`array` is indexed [k, j, i, component]."""
    x0, x1, x = _between(point[0], array.shape[2])
    y0, y1, y = _between(point[1], array.shape[1])
    z0, z1, z = _between(point[2], array.shape[0])
    near0 = _blend(array[z0, y0, x0, component], array[z0, y0, x1, component], x)
    near1 = _blend(array[z0, y1, x0, component], array[z0, y1, x1, component], x)
    far0 = _blend(array[z1, y0, x0, component], array[z1, y0, x1, component], x)
    far1 = _blend(array[z1, y1, x0, component], array[z1, y1, x1, component], x)
    return _blend(_blend(near0, near1, y), _blend(far0, far1, y), z)


@kernel
def _sample_points(
    start: int, stop: int, array: Array, to_index: Array, points: Array, out: Array
) -> None:
    for n in range(start, stop):
        index = _mapped(to_index, points[n, 0], points[n, 1], points[n, 2])
        for component in range(array.shape[3]):
            out[n, component] = _interpolated(array, index, component)


@kernel
def _warp_slices(
    start: int, stop: int, source: Array, field: Array, maps: Array, outside: float, out: Array
) -> None:
    """`maps`: output index to source index, output index to field index, and field value to
    source index. A row's positions are found first, so that each loop is short enough to
    vectorise."""
    to_source, to_field, shift = maps[0], maps[1], maps[2]
    depth, rows, columns, _ = source.shape
    row = np.zeros((3, out.shape[2]), np.float32)
    for z in range(start, stop):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                row[0, x], row[1, x], row[2, x] = _mapped(to_source, x, y, z)
            if field.size > 3:
                for x in range(out.shape[2]):
                    at = _mapped(to_field, x, y, z)
                    u, v = _interpolated(field, at, 0), _interpolated(field, at, 1)
                    moved = _mapped(shift, u, v, _interpolated(field, at, 2))
                    row[0, x] += moved[0]
                    row[1, x] += moved[1]
                    row[2, x] += moved[2]
            for x in range(out.shape[2]):
                out[z, y, x] = _interpolated(source, (row[0, x], row[1, x], row[2, x]), 0)
            if not np.isnan(outside):
                for x in range(out.shape[2]):
                    i, j, k = row[0, x] + 0.5, row[1, x] + 0.5, row[2, x] + 0.5
                    if min(i, j, k) < 0 or i > columns or j > rows or k > depth:
                        out[z, y, x] = outside


def _with_components(volume: Volume) -> Array:
    return np.ascontiguousarray(volume.array, np.float32).reshape(*volume.grid.shape, -1)


def resample(
    volume: Volume, grid: Grid, transform: Transform = IDENTITY, outside: float | None = None
) -> Volume:
    """The moving `volume` as float32 on the fixed `grid`.

    Beyond the volume the result is `outside`, or by default the nearest edge value.
    """
    field = transform.displacement or _STILL
    to_source = volume.grid.lps_to_index @ transform.affine
    shift = to_source * [1, 1, 1, 0]
    maps = np.stack(
        [to_source @ grid.index_to_lps, field.grid.lps_to_index @ grid.index_to_lps, shift]
    )
    out = np.empty(grid.shape, np.float32)
    fill = np.nan if outside is None else float(outside)
    arrays = _with_components(volume), _with_components(field)
    run_split(_warp_slices, len(out), *arrays, maps, fill, out)
    return Volume(out, grid)


def field_of_view(moving_grid: Grid, grid: Grid, transform: Transform) -> Array:
    """One for each voxel of the fixed `grid` that lands inside `moving_grid`, else zero."""
    whole = affine_matrix(moving_grid.axes_mm * moving_grid.size, moving_grid.centre_lps)
    one_voxel = Volume(np.ones((1, 1, 1), np.float32), Grid((1, 1, 1), whole))
    return resample(one_voxel, grid, transform, outside=0).array


def sample(volume: Volume, points_lps: ArrayLike) -> Array:
    """The volume's values at points whose last axis is (x, y, z)."""
    points = np.ascontiguousarray(points_lps, np.float64)
    array, flat = _with_components(volume), points.reshape(-1, 3)
    out = np.empty((len(flat), array.shape[3]), np.float32)
    run_split(_sample_points, len(flat), array, volume.grid.lps_to_index, flat, out)
    return out.reshape(points.shape[:-1] + volume.array.shape[3:])


def map_points(transform: Transform, fixed_lps: ArrayLike) -> Array:
    """The moving points that correspond to fixed points."""
    points = np.asarray(fixed_lps, np.float64)
    if transform.displacement:
        points = points + sample(transform.displacement, points)
    return apply_affine(transform.affine, points)
