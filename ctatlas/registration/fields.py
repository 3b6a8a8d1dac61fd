"""Operations on transforms: composing, inverting and removing folds."""

from __future__ import annotations

import numpy as np

from ctatlas.imaging.compiled import inlined, kernel
from ctatlas.imaging.interpolate import Point, vector_at
from ctatlas.imaging.resample import map_points
from ctatlas.jobs.threads import run_split
from ctatlas.model.grid import Array, Grid, apply_affine, turn_vectors
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume

#: No corner of a cell of the displacement grid is squeezed below this share of its volume.
LEAST_JACOBIAN = 0.1

_CLOSE_CELLS = 2e-3
_PROBE_CELLS = 5e-3


def through_points(grid: Grid, moving_lps: Array, affine: Array) -> Transform:
    """The transform with the given affine part that takes the grid's voxels to `moving_lps`."""
    displacement = apply_affine(np.linalg.inv(affine), moving_lps) - grid.points_lps()
    return Transform(affine, Volume(displacement.astype(np.float32), grid))


def compose(first: Transform, second: Transform, grid: Grid) -> Transform:
    """`x -> second(first(x))`, exact at the voxels of `grid`."""
    moving = map_points(second, map_points(first, grid.points_lps()))
    return through_points(grid, moving, second.affine @ first.affine)


@inlined
def _determinant(a: Point, b: Point, c: Point) -> float:
    return (
        a[0] * (b[1] * c[2] - b[2] * c[1])
        + a[1] * (b[2] * c[0] - b[0] * c[2])
        + a[2] * (b[0] * c[1] - b[1] * c[0])
    )


@kernel
def _miss(shift: Array, x: float, y: float, z: float, goal: Point) -> Point:
    u, v, w = vector_at(shift, (x, y, z))
    return x + u - goal[0], y + v - goal[1], z + w - goal[2]


@kernel
def _solve_points(start: int, stop: int, shift: Array, rounds: int, points: Array) -> None:
    """Replace each point by the x for which x + shift(x) equals it. All are in cells."""
    for n in range(start, stop):
        goal = points[n, 0], points[n, 1], points[n, 2]
        u, v, w = vector_at(shift, goal)
        x, y, z = goal[0] - u, goal[1] - v, goal[2] - w
        miss, stride = _miss(shift, x, y, z, goal), 1.0
        for _ in range(rounds):
            size = miss[0] ** 2 + miss[1] ** 2 + miss[2] ** 2
            if size < _CLOSE_CELLS**2:
                break
            # Each miss is measured from where the point lands now, which gives the derivatives.
            here = goal[0] + miss[0], goal[1] + miss[1], goal[2] + miss[2]
            a = _miss(shift, x + _PROBE_CELLS, y, z, here)
            b = _miss(shift, x, y + _PROBE_CELLS, z, here)
            c = _miss(shift, x, y, z + _PROBE_CELLS, here)
            volume = max(_determinant(a, b, c), LEAST_JACOBIAN * _PROBE_CELLS**3)
            scale = stride * _PROBE_CELLS / volume
            i = x - scale * _determinant(miss, b, c)
            j = y - scale * _determinant(a, miss, c)
            k = z - scale * _determinant(a, b, miss)
            trial = _miss(shift, i, j, k, goal)
            # A very short step is taken even uphill, to get across the kink between two cells.
            if trial[0] ** 2 + trial[1] ** 2 + trial[2] ** 2 < size or stride < 0.03:
                x, y, z, miss, stride = i, j, k, trial, min(2 * stride, 1.0)
            else:
                stride /= 3
        points[n, 0], points[n, 1], points[n, 2] = x, y, z


def _in_cells(field: Volume) -> Array:
    return turn_vectors(field.grid.lps_to_index[:3, :3].astype(np.float32), field.array)


def unmap_points(transform: Transform, moving_lps: Array, rounds: int = 100) -> Array:
    """The fixed points that `transform` takes to the given moving points, by Newton's method."""
    undo, field = np.linalg.inv(transform.affine), transform.displacement
    if field is None:
        return apply_affine(undo, moving_lps)
    points = apply_affine(field.grid.lps_to_index @ undo, moving_lps)
    run_split(_solve_points, points.size // 3, _in_cells(field), rounds, points.reshape(-1, 3))
    return field.grid.to_lps(points)


def invert(transform: Transform, moving_grid: Grid) -> Transform:
    """The transform from moving to fixed points, exact at the voxels of `moving_grid`."""
    affine = np.linalg.inv(transform.affine)
    if transform.displacement is None:
        return Transform(affine)
    return through_points(moving_grid, unmap_points(transform, moving_grid.points_lps()), affine)


@inlined
def _edge(shift: Array, start: tuple[int, int, int], end: tuple[int, int, int]) -> Point:
    """The edge between two [k, j, i] corners of a cell, once they have moved."""
    (k0, j0, i0), (k1, j1, i1) = start, end
    near = shift[np.uint64(k0), np.uint64(j0), np.uint64(i0)]
    far = shift[np.uint64(k1), np.uint64(j1), np.uint64(i1)]
    return (
        far[0] - near[0] + np.float32(i1 - i0),
        far[1] - near[1] + np.float32(j1 - j0),
        far[2] - near[2] + np.float32(k1 - k0),
    )


@inlined
def _squeezed_at_corner(shift: Array, k: int, j: int, i: int) -> bool:
    """Whether the determinant is below `LEAST_JACOBIAN` at any of a cell's corners."""
    least = np.inf
    for z in range(k, k + 2):
        for y in range(j, j + 2):
            for x in range(i, i + 2):
                a = _edge(shift, (z, y, i), (z, y, i + 1))
                b = _edge(shift, (z, j, x), (z, j + 1, x))
                c = _edge(shift, (k, y, x), (k + 1, y, x))
                least = min(least, _determinant(a, b, c))
    return least < LEAST_JACOBIAN


@inlined
def _may_fold_inside(shift: Array, k: int, j: int, i: int, sums: Array) -> bool:
    """In a cell the determinant is quadratic along each axis. It is positive throughout if its 27
    Bernstein coefficients are, and each of those is a mean of determinants of three edges."""
    for n in range(27):
        sums[n] = 0
    for first in range(4):
        az, ay = first >> 1, first & 1
        a = _edge(shift, (k + az, j + ay, i), (k + az, j + ay, i + 1))
        for second in range(4):
            bz, bx = second >> 1, second & 1
            b = _edge(shift, (k + bz, j, i + bx), (k + bz, j + 1, i + bx))
            for third in range(4):
                cy, cx = third >> 1, third & 1
                c = _edge(shift, (k, j + cy, i + cx), (k + 1, j + cy, i + cx))
                sums[9 * (az + bz) + 3 * (ay + cy) + bx + cx] += _determinant(a, b, c)
    least = sums[0]
    for n in range(27):
        least = min(least, sums[n])
    return bool(least <= 0)


@kernel
def _relax_folds(shift: Array, sweeps: int, throughout: bool) -> bool:
    """Pull the corners of squeezed cells towards their mean; True once none is left."""
    depth, rows, columns, _ = shift.shape
    # Offset by one, so that marking a cell's neighbours needs no test for the edge.
    suspect = np.ones((depth + 1, rows + 1, columns + 1), np.bool_)
    sums = np.empty(27, np.float32)
    for _ in range(sweeps):
        clean = True
        for k in range(depth - 1):
            for j in range(rows - 1):
                for i in range(columns - 1):
                    if not suspect[k + 1, j + 1, i + 1]:
                        continue
                    suspect[k + 1, j + 1, i + 1] = False
                    if not (
                        _squeezed_at_corner(shift, k, j, i)
                        or (throughout and _may_fold_inside(shift, k, j, i, sums))
                    ):
                        continue
                    clean = False
                    for n in range(27):
                        suspect[k + n // 9, j + n // 3 % 3, i + n % 3] = True
                    for axis in range(3):
                        mean = 0.0
                        for n in range(8):
                            mean += shift[k + n // 4, j + n // 2 % 2, i + n % 2, axis] / 8
                        for n in range(8):
                            corner = k + n // 4, j + n // 2 % 2, i + n % 2, axis
                            shift[corner] += 0.25 * (mean - shift[corner])
        if clean:
            return True
    return False


def unfolded(transform: Transform, *, throughout: bool = True) -> Transform:
    """The transform, smoothed just where it would squeeze space below `LEAST_JACOBIAN`.

    `throughout` also proves that nothing folds between the points of its grid, which takes longer.
    """
    field = transform.displacement
    if field is None:
        return transform
    shift = _in_cells(field)
    while not _relax_folds(shift, 200, throughout):
        shift *= np.float32(0.95)
    shift_mm = turn_vectors(field.grid.axes_mm.astype(np.float32), shift)
    return Transform(transform.affine, Volume(shift_mm, field.grid))
