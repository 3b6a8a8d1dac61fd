"""Operations on transforms: composing, inverting and removing folds."""

from __future__ import annotations

import numpy as np

from ctatlas.imaging.compiled import inlined, kernel
from ctatlas.imaging.resample import map_points, sample
from ctatlas.model.grid import Array, Grid, apply_affine
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume

#: No corner of a cell of the displacement grid is squeezed below this share of its volume.
LEAST_JACOBIAN = 0.1


def through_points(grid: Grid, moving_lps: Array, affine: Array) -> Transform:
    """The transform with the given affine part that takes the grid's voxels to `moving_lps`."""
    displacement = apply_affine(np.linalg.inv(affine), moving_lps) - grid.points_lps()
    return Transform(affine, Volume(displacement.astype(np.float32), grid))


def compose(first: Transform, second: Transform, grid: Grid) -> Transform:
    """`x -> second(first(x))`, exact at the voxels of `grid`."""
    moving = map_points(second, map_points(first, grid.points_lps()))
    return through_points(grid, moving, second.affine @ first.affine)


def unmap_points(transform: Transform, moving_lps: Array, rounds: int = 40) -> Array:
    """The fixed points that `transform` takes to the given moving points, by Newton's method."""
    goal = apply_affine(np.linalg.inv(transform.affine), moving_lps)
    field = transform.displacement
    if field is None:
        return goal
    goals = goal.reshape(-1, 3)
    points = goals - sample(field, goals)
    miss = points + sample(field, points) - goals
    stride = np.ones((len(points), 1))
    for _ in range(rounds):
        active = np.flatnonzero(np.einsum("ij,ij->i", miss, miss) > 0.02**2)
        if not len(active):
            break
        here, probe = points[active], 0.1 * field.grid.spacing_mm.min()
        around = sample(field, here[:, None] + probe * np.vstack([np.eye(3), -np.eye(3)]))
        a, b, c = (np.eye(3) + (around[:, :3] - around[:, 3:]) / (2 * probe)).swapaxes(0, 1)
        adjugate = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)], axis=1)
        volume = np.maximum(np.einsum("ij,ij->i", a, adjugate[:, 0]), LEAST_JACOBIAN)
        step = np.einsum("nij,nj->ni", adjugate, miss[active]) / volume[:, None]
        trial = here - stride[active] * step
        trial_miss = trial + sample(field, trial) - goals[active]
        better = (trial_miss**2).sum(axis=1) < (miss[active] ** 2).sum(axis=1)
        points[active[better]], miss[active[better]] = trial[better], trial_miss[better]
        stride[active, 0] = np.where(better, np.minimum(2 * stride[active, 0], 1), stride[active, 0] / 3)
    return points.reshape(goal.shape)


def invert(transform: Transform, moving_grid: Grid) -> Transform:
    """The transform from moving to fixed points, exact at the voxels of `moving_grid`."""
    affine = np.linalg.inv(transform.affine)
    if transform.displacement is None:
        return Transform(affine)
    return through_points(moving_grid, unmap_points(transform, moving_grid.points_lps()), affine)


@inlined
def _least_jacobian(shift: Array, k: int, j: int, i: int) -> float:
    """The least determinant among the eight corners of a cell. `shift` is in cells."""
    least = np.inf
    for z in range(k, k + 2):
        for y in range(j, j + 2):
            for x in range(i, i + 2):
                a0 = shift[z, y, i + 1, 0] - shift[z, y, i, 0] + 1
                a1 = shift[z, y, i + 1, 1] - shift[z, y, i, 1]
                a2 = shift[z, y, i + 1, 2] - shift[z, y, i, 2]
                b0 = shift[z, j + 1, x, 0] - shift[z, j, x, 0]
                b1 = shift[z, j + 1, x, 1] - shift[z, j, x, 1] + 1
                b2 = shift[z, j + 1, x, 2] - shift[z, j, x, 2]
                c0 = shift[k + 1, y, x, 0] - shift[k, y, x, 0]
                c1 = shift[k + 1, y, x, 1] - shift[k, y, x, 1]
                c2 = shift[k + 1, y, x, 2] - shift[k, y, x, 2] + 1
                volume = a0 * (b1 * c2 - b2 * c1) + a1 * (b2 * c0 - b0 * c2)
                least = min(least, volume + a2 * (b0 * c1 - b1 * c0))
    return least


@kernel
def _relax_folds(shift: Array, sweeps: int) -> bool:
    """Pull the corners of squeezed cells towards their mean; True once none is left."""
    depth, rows, columns, _ = shift.shape
    # Offset by one, so that marking a cell's neighbours needs no test for the edge.
    suspect = np.ones((depth + 1, rows + 1, columns + 1), np.bool_)
    for _ in range(sweeps):
        clean = True
        for k in range(depth - 1):
            for j in range(rows - 1):
                for i in range(columns - 1):
                    if not suspect[k + 1, j + 1, i + 1]:
                        continue
                    suspect[k + 1, j + 1, i + 1] = False
                    if _least_jacobian(shift, k, j, i) >= LEAST_JACOBIAN:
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


def unfolded(transform: Transform) -> Transform:
    """The transform, smoothed just where it would squeeze space below `LEAST_JACOBIAN`."""
    field = transform.displacement
    if field is None:
        return transform
    axes = field.grid.axes_mm
    shift = (field.array @ np.linalg.inv(axes).T).astype(np.float32)
    while not _relax_folds(shift, 200):
        shift *= np.float32(0.95)
    return Transform(transform.affine, Volume((shift @ axes.T).astype(np.float32), field.grid))
