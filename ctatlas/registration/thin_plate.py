"""Thin-plate splines in three dimensions, whose kernel is the distance itself (Bookstein 1991)."""

from __future__ import annotations

import numpy as np
from scipy.spatial.distance import cdist

from ctatlas.model.grid import Array, Grid, apply_affine
from ctatlas.model.shapes import alignment
from ctatlas.model.transform import Transform
from ctatlas.registration.fields import through_points, unfolded

_FIELD_SPACING_MM = 5.0
#: Lengths are divided by this, so that the spline's equations are well scaled.
_UNIT_MM = 100.0


def spline_weights(control_lps: Array, points_lps: Array) -> Array:
    """[point, control point]. The moved points are these times the moved control points."""
    centre = control_lps.mean(axis=0)
    controls = (control_lps - centre) / _UNIT_MM

    def terms(points: Array) -> Array:
        return np.hstack([cdist(points, controls), np.ones((len(points), 1)), points])

    count, rows = len(controls), terms(controls)
    system = np.vstack([rows, np.hstack([rows[:, count:].T, np.zeros((4, 4))])])
    return terms((points_lps - centre) / _UNIT_MM) @ np.linalg.pinv(system, 1e-10)[:, :count]


def spline_transform(control_lps: Array, moved_lps: Array, cover: Grid) -> Transform:
    """The spline as a field over `cover`, smoothed wherever it would fold.

    It bends the similarity that fits best, so points that lie in one plane do not flatten space.
    """
    grid = Grid.spanning(cover.corners_lps(), _FIELD_SPACING_MM, _FIELD_SPACING_MM)
    similar = alignment(control_lps, moved_lps, scale=True)
    rest = moved_lps - apply_affine(similar, control_lps)
    points = grid.points_lps()
    bends = [spline_weights(control_lps, plane.reshape(-1, 3)) @ rest for plane in points]
    moved = apply_affine(similar, points) + np.reshape(bends, points.shape)
    return unfolded(through_points(grid, moved, similar))
