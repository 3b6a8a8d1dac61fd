"""Operations on transforms: composing, inverting and removing folds."""

from __future__ import annotations

import numpy as np

from ctatlas.imaging.compiled import inlined, kernel
from ctatlas.imaging.interpolate import vector_at
from ctatlas.imaging.resample import map_points
from ctatlas.imaging.vectors import Point, determinant, square
from ctatlas.jobs.threads import run_split
from ctatlas.model.grid import Array, Grid, apply_affine, turn_vectors
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume

#: No corner of a cell of the displacement grid is squeezed below this share of its volume.
LEAST_JACOBIAN = 0.1
#: Nor below this share of the product of its edges. Tools that resample the field or take finite
#: differences see folds in flatter cells.
_LEAST_SQUARENESS = 0.12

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
            size = square(miss)
            if size < _CLOSE_CELLS**2:
                break
            # Each miss is measured from where the point lands now, which gives the derivatives.
            here = goal[0] + miss[0], goal[1] + miss[1], goal[2] + miss[2]
            a = _miss(shift, x + _PROBE_CELLS, y, z, here)
            b = _miss(shift, x, y + _PROBE_CELLS, z, here)
            c = _miss(shift, x, y, z + _PROBE_CELLS, here)
            volume = max(determinant(a, b, c), LEAST_JACOBIAN * _PROBE_CELLS**3)
            scale = stride * _PROBE_CELLS / volume
            i = x - scale * determinant(miss, b, c)
            j = y - scale * determinant(a, miss, c)
            k = z - scale * determinant(a, b, miss)
            trial = _miss(shift, i, j, k, goal)
            # A very short step is taken even uphill, to get across the kink between two cells.
            if square(trial) < size or stride < 0.03:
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
def _edge(cell: Array, start: int, axis: int) -> Point:
    """`cell` holds its moved corners as [4 k + 2 j + i, xyz]. `axis` counts i, j, k."""
    end = start + (1 << axis)
    return (
        cell[end, 0] - cell[start, 0],
        cell[end, 1] - cell[start, 1],
        cell[end, 2] - cell[start, 2],
    )


@inlined
def _squeezed_at_corner(cell: Array) -> bool:
    """Whether any corner of a cell is too small or too flat."""
    squeezed = False
    for n in range(8):
        a, b, c = _edge(cell, n & 6, 0), _edge(cell, n & 5, 1), _edge(cell, n & 3, 2)
        volume, box = determinant(a, b, c), square(a) * square(b) * square(c)
        squeezed |= (volume < LEAST_JACOBIAN) | (volume**2 < _LEAST_SQUARENESS**2 * box)
    return squeezed


@kernel
def _may_fold_inside(cell: Array, sums: Array) -> bool:
    """In a cell the determinant is quadratic along each axis. It is positive throughout if its 27
    Bernstein coefficients are, and each of those is a mean of determinants of three edges."""
    for n in range(27):
        sums[n] = 0
    for first in range(4):
        az, ay = first >> 1, first & 1
        a = _edge(cell, 4 * az + 2 * ay, 0)
        for second in range(4):
            bz, bx = second >> 1, second & 1
            b = _edge(cell, 4 * bz + bx, 1)
            for third in range(4):
                cy, cx = third >> 1, third & 1
                c = _edge(cell, 2 * cy + cx, 2)
                sums[9 * (az + bz) + 3 * (ay + cy) + bx + cx] += determinant(a, b, c)
    least = sums[0]
    for n in range(27):
        least = min(least, sums[n])
    return bool(least <= 0)


@inlined
def _corner(shift: Array, k: int, j: int, i: int, n: int) -> tuple[np.uint64, ...]:
    """The grid point at corner `n` of the cell that ends at [k, j, i]."""
    depth, rows, columns, _ = shift.shape
    return (
        np.uint64(min(max(k - 1 + (n >> 2), 0), depth - 1)),
        np.uint64(min(max(j - 1 + (n >> 1 & 1), 0), rows - 1)),
        np.uint64(min(max(i - 1 + (n & 1), 0), columns - 1)),
    )


@kernel
def _soften(shift: Array, k: int, j: int, i: int) -> None:
    """Pull the shifts at a cell's corners towards their mean."""
    for axis in range(3):
        mean = 0.0
        for n in range(8):
            z, y, x = _corner(shift, k, j, i, n)
            mean += shift[z, y, x, axis] / 8
        for n in range(8):
            z, y, x = _corner(shift, k, j, i, n)
            shift[z, y, x, axis] += 0.15 * (mean - shift[z, y, x, axis])


@kernel
def _relax_folds(shift: Array, sweeps: int, throughout: bool) -> bool:
    """Soften squeezed cells; True once none is left. `shift` is in cells.

    There is one more layer of cells all round, for the space in which the edge values repeat.
    """
    depth, rows, columns, _ = shift.shape
    # Offset by one, so that marking a cell's neighbours needs no test for the edge.
    suspect = np.ones((depth + 3, rows + 3, columns + 3), np.bool_)
    cell, sums = np.empty((8, 3), np.float32), np.empty(27, np.float32)
    for _ in range(sweeps):
        clean = True
        for k in range(depth + 1):
            for j in range(rows + 1):
                for i in range(columns + 1):
                    if not suspect[k + 1, j + 1, i + 1]:
                        continue
                    suspect[k + 1, j + 1, i + 1] = False
                    for n in range(8):
                        z, y, x = _corner(shift, k, j, i, n)
                        for axis in range(3):
                            cell[n, axis] = shift[z, y, x, axis] + np.float32(n >> axis & 1)
                    if _squeezed_at_corner(cell) or (throughout and _may_fold_inside(cell, sums)):
                        clean = False
                        _soften(shift, k, j, i)
                        for n in range(27):
                            suspect[k + n // 9, j + n // 3 % 3, i + n % 3] = True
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
    while not _relax_folds(shift, 500, throughout):
        shift *= np.float32(0.95)
    shift_mm = turn_vectors(field.grid.axes_mm.astype(np.float32), shift)
    return Transform(transform.affine, Volume(shift_mm, field.grid))
