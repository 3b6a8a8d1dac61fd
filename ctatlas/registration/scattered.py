"""Bends a transform so that it takes given points to given places."""

from __future__ import annotations

import numpy as np

from ctatlas.imaging.filters import blur
from ctatlas.imaging.resample import sample
from ctatlas.model.grid import Array, Grid, apply_affine
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume
from ctatlas.registration.fields import unfolded

#: The correction is made from broad to narrow, with Gaussians of so many voxels.
_WIDTHS = (4.0, 2.0, 1.0, 0.7)


def following(transform: Transform, fixed_lps: Array, moving_lps: Array, grid: Grid) -> Transform:
    """A fold-free transform on `grid` that nearly takes the fixed to the moving points.

    Far from the points it stays as it was.
    """
    field = np.zeros((*grid.shape, 3), np.float32)
    if transform.displacement:
        field = sample(transform.displacement, grid.points_lps())
    wanted = apply_affine(np.linalg.inv(transform.affine), moving_lps) - fixed_lps
    nearest = np.rint(grid.to_index(fixed_lps)).astype(int)
    cells = np.ravel_multi_index(tuple(nearest.T[::-1]), grid.shape, mode="clip")

    def spread(values: Array | None, width: float) -> Array:
        return blur(np.bincount(cells, values, field.size // 3).reshape(grid.shape), width)

    for width in _WIDTHS:
        misses, weight = wanted - sample(Volume(field, grid), fixed_lps), spread(None, width)
        weight += 0.01 * weight.max()
        for axis in range(3):
            field[..., axis] += spread(misses[:, axis], width) / weight
    return unfolded(Transform(transform.affine, Volume(field, grid)), throughout=False)
