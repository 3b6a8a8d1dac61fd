"""Park's registration: a thin-plate spline fitted by mutual information, organ by organ (II-C)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, optimize
from scipy.spatial.distance import cdist

from ctatlas.imaging.masks import points_in
from ctatlas.imaging.resample import map_points, resample, sample
from ctatlas.jobs.threads import thread_map
from ctatlas.model.control_points import STARTING, Guide
from ctatlas.model.grid import Array, Grid, affine_matrix, apply_affine
from ctatlas.model.shapes import alignment
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume
from ctatlas.registration.information import in_bins, mutual_information, with_gradient
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.thin_plate import spline_transform, spline_weights

_ITERATIONS = 30
_MOST_SAMPLES = 16_000
_FEWEST_SAMPLES = 200
#: Control points with less say than this over the samples are moved more cautiously.
_LEAST_SAY = 0.01

#: From points in the moving scan to their mutual information and its gradient.
_Measure = Callable[[Array], tuple[float, Array]]


def _maximised(measure: _Measure, count: int) -> Array:
    """The best of `count` parameters, which start at zero and are about millimetres."""

    def cost(parameters: Array) -> tuple[float, Array]:
        value, gradient = measure(parameters)
        return -value, -gradient.ravel()

    options = {"maxiter": _ITERATIONS, "maxfun": 2 * _ITERATIONS, "ftol": 1e-5, "maxls": 5}
    found = optimize.minimize(cost, np.zeros(count), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(found.x)


def _best_similarity(measure: _Measure, points_lps: Array) -> Array:
    """The matrix that improves the moving points most, among rotations with scale and shift.

    An unnormalised quaternion (w, v) gives the linear part, whose derivatives are then simple.
    """
    centre = points_lps.mean(axis=0)
    arms = points_lps - centre
    unit = 0.5 / np.sqrt((arms**2).sum(axis=1).mean())

    def matrix(parameters: Array) -> Array:
        w, v = 1 + unit * parameters[0], unit * parameters[1:4]
        linear = (w * w - v @ v) * np.eye(3) + 2 * np.outer(v, v) + 2 * w * np.cross(np.eye(3), v)
        return affine_matrix(linear, centre + parameters[4:] - linear @ centre)

    def of_parameters(parameters: Array) -> tuple[float, Array]:
        value, pulls = measure(apply_affine(matrix(parameters), points_lps))
        w, v, moments = 1 + unit * parameters[0], unit * parameters[1:4], pulls.T @ arms
        torque, swell = (moments - moments.T)[[2, 0, 1], [1, 2, 0]], np.trace(moments)
        by_v = (moments + moments.T) @ v - swell * v + w * torque
        return value, np.r_[2 * unit * (w * swell + v @ torque), 2 * unit * by_v, pulls.sum(axis=0)]

    return matrix(_maximised(of_parameters, 7))


def _best_shifts(measure: _Measure, points_lps: Array, weights: Array) -> Array:
    """The shifts of the control points that improve the moving points most."""
    says, directions = np.linalg.eigh(weights.T @ weights / len(weights))
    whitening = directions / np.sqrt(says + _LEAST_SAY)
    basis = weights @ whitening

    def of_parameters(parameters: Array) -> tuple[float, Array]:
        value, pulls = measure(points_lps + basis @ parameters.reshape(-1, 3))
        return value, basis.T @ pulls

    return np.asarray(whitening @ _maximised(of_parameters, 3 * len(says)).reshape(-1, 3))


def _samples(mask: Volume, margin_mm: float, within: Grid) -> Array:
    """Points scattered through a mask and its margin. On a lattice they would favour its voxels."""
    grid = Grid.spanning(mask.grid.corners_lps(), 3, margin_mm)
    inside = resample(mask, grid, outside=0).array
    near = ndimage.distance_transform_edt(inside < 0.5 * inside.max(), 3) <= margin_mm
    random, voxels = np.random.default_rng(0), np.argwhere(near)[:, ::-1]
    picked = voxels[np.sort(random.integers(len(voxels), size=min(2 * len(voxels), _MOST_SAMPLES)))]
    points = grid.to_lps(picked + random.uniform(-0.5, 0.5, picked.shape))
    return points[within.contains(points)]


@dataclass(frozen=True, eq=False)
class _Organ:
    samples_lps: Array
    #: The numbers of its own control points.
    own: Array


class Splines:
    """Finds where the fixed scan's control points lie in moving scans.

    Only the outlined structures and a margin around them are compared. Each control point belongs
    to the nearest structure. There are no coarse levels: a kidney has so few coarse voxels that
    chance gives them more mutual information elsewhere.
    """

    def __init__(
        self, fixed: Pyramid, outlines: Mapping[str, Volume], control_lps: Array, margin_mm: float
    ) -> None:
        self.control_lps = control_lps
        self._fixed = in_bins(fixed.scan)
        masks = list(outlines.values())
        owners = np.argmin([cdist(control_lps, points_in(m)).min(axis=1) for m in masks], axis=0)
        self._organs = [
            _Organ(_samples(mask, margin_mm, fixed.grid), np.flatnonzero(owners == n))
            for n, mask in enumerate(masks)
        ]
        self._all_lps = np.concatenate([organ.samples_lps for organ in self._organs])
        self._all_lps = self._all_lps[:: len(self._all_lps) // (3 * _MOST_SAMPLES) + 1]

    def _measure(self, moving: Volume, samples_lps: Array) -> _Measure:
        bins = np.rint(sample(self._fixed, samples_lps)).astype(np.intp)
        return lambda points_lps: mutual_information(bins, moving, points_lps)

    def _bent(self, moving: Volume, samples_lps: Array, held_lps: Array, moved_lps: Array) -> Array:
        """Improve the moved places of some control points."""
        weights = spline_weights(held_lps, samples_lps)
        points = weights @ moved_lps
        seen = moving.grid.contains(points)
        if seen.sum() < _FEWEST_SAMPLES:
            return moved_lps
        measure = self._measure(moving, samples_lps[seen])
        return np.asarray(moved_lps + _best_shifts(measure, points[seen], weights[seen]))

    def _organ_fit(self, moving: Volume, organ: _Organ, start_lps: Array) -> Array:
        """Its own points, after a similarity and then a spline with the starting points too."""
        fixed, samples = self.control_lps[:STARTING], organ.samples_lps
        matrix = alignment(fixed, start_lps, scale=True)
        if len(own_starts := organ.own[organ.own < STARTING]):
            matrix[:3, 3] += (start_lps - apply_affine(matrix, fixed))[own_starts].mean(axis=0)
        seen = samples[moving.grid.contains(apply_affine(matrix, samples))]
        if len(seen) >= _FEWEST_SAMPLES:
            measure = self._measure(moving, seen)
            matrix = _best_similarity(measure, apply_affine(matrix, seen)) @ matrix
        used = np.union1d(organ.own, range(STARTING))
        held = self.control_lps[used]
        moved = self._bent(moving, samples, held, apply_affine(matrix, held))
        return np.asarray(moved[np.isin(used, organ.own)])

    def _spline(self, moving: Volume, start_lps: Array) -> Array:
        """From the starting points, or from all points, which skips the organs' own fits."""
        moved = start_lps
        if len(start_lps) < len(self.control_lps):
            moved, organs = np.empty(self.control_lps.shape), self._organs
            fits = thread_map(lambda organ: self._organ_fit(moving, organ, start_lps), organs)
            for organ, fit in zip(organs, fits, strict=True):
                moved[organ.own] = fit
        return self._bent(moving, self._all_lps, self.control_lps, moved)

    def _affine(self, moving: Volume, start_lps: Array) -> Array:
        """The paper's comparison: a spline on four points, which is affine."""
        start = alignment(self.control_lps[: len(start_lps)], start_lps, scale=True)
        corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
        four = self._all_lps.mean(axis=0) + corners * self._all_lps.std(axis=0)
        moved = self._bent(moving, self._all_lps, four, apply_affine(start, four))
        return np.asarray(spline_weights(four, self.control_lps) @ moved)

    def register(
        self,
        moving: Pyramid,
        rough: Transform,
        guide: Guide | None,
        cover: Grid,
        *,
        affine: bool = False,
    ) -> Transform:
        """The transform over `cover`. Without a guide, `rough` places the four starting points."""
        start = guide.moving_lps if guide else map_points(rough, self.control_lps[:STARTING])
        moved = (self._affine if affine else self._spline)(
            with_gradient(in_bins(moving.scan)), start
        )
        return spline_transform(self.control_lps, moved, cover)
