"""Park's registration: a thin-plate spline fitted by mutual information, organ by organ (II-C)."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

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

#: Voxel sizes in millimetres for the similarity, each organ's spline and the joint spline.
_SIMILARITY_LEVELS, _ORGAN_LEVELS, _JOINT_LEVELS = (6.0, 4.0), (4.0,), (4.0, 2.0)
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
    to the nearest structure.
    """

    def __init__(
        self, fixed: Pyramid, outlines: Mapping[str, Volume], control_lps: Array, margin_mm: float
    ) -> None:
        self.control_lps = control_lps
        self._fixed = cache(lambda spacing_mm: in_bins(fixed.level(spacing_mm)))
        masks = list(outlines.values())
        owners = np.argmin([cdist(control_lps, points_in(m)).min(axis=1) for m in masks], axis=0)
        self._organs = [
            _Organ(_samples(mask, margin_mm, fixed.grid), np.flatnonzero(owners == n))
            for n, mask in enumerate(masks)
        ]
        self._all_lps = np.concatenate([organ.samples_lps for organ in self._organs])
        self._all_lps = self._all_lps[:: len(self._all_lps) // (3 * _MOST_SAMPLES) + 1]

    def _measure(self, moving: Volume, samples_lps: Array) -> _Measure:
        fixed = self._fixed(round(float(moving.grid.spacing_mm[0]), 3))
        bins = np.rint(sample(fixed, samples_lps)).astype(np.intp)
        return lambda points_lps: mutual_information(bins, moving, points_lps)

    def _bent(
        self, levels: Sequence[Volume], samples_lps: Array, weights: Array, moved_lps: Array
    ) -> Array:
        """Improve the control points, each of which moves the samples by its `weights`."""
        for moving in levels:
            points = weights @ moved_lps
            seen = moving.grid.contains(points)
            if seen.sum() >= _FEWEST_SAMPLES:
                measure = self._measure(moving, samples_lps[seen])
                moved_lps = moved_lps + _best_shifts(measure, points[seen], weights[seen])
        return moved_lps

    def _organ_fit(self, organ: _Organ, levels: Mapping[float, Volume], start_lps: Array) -> Array:
        """Its own points, after a similarity and then a spline with the starting points too."""
        fixed, samples = self.control_lps[:STARTING], organ.samples_lps
        matrix = alignment(fixed, start_lps, scale=True)
        if len(own_starts := organ.own[organ.own < STARTING]):
            matrix[:3, 3] += (start_lps - apply_affine(matrix, fixed))[own_starts].mean(axis=0)
        for moving in (levels[spacing_mm] for spacing_mm in _SIMILARITY_LEVELS):
            seen = samples[moving.grid.contains(apply_affine(matrix, samples))]
            if len(seen) >= _FEWEST_SAMPLES:
                measure = self._measure(moving, seen)
                matrix = _best_similarity(measure, apply_affine(matrix, seen)) @ matrix
        used = np.union1d(organ.own, range(STARTING))
        controls = self.control_lps[used]
        moved = self._bent(
            [levels[spacing_mm] for spacing_mm in _ORGAN_LEVELS],
            samples,
            spline_weights(controls, samples),
            apply_affine(matrix, controls),
        )
        return np.asarray(moved[np.isin(used, organ.own)])

    def spline(self, moving: Pyramid, start_lps: Array) -> Array:
        """From the starting points, or from all points, which skips the organs' own fits."""
        levels = _levels(moving, *_SIMILARITY_LEVELS, *_ORGAN_LEVELS, *_JOINT_LEVELS)
        moved = start_lps
        if len(start_lps) < len(self.control_lps):
            moved, organs = np.empty(self.control_lps.shape), self._organs
            fits = thread_map(lambda organ: self._organ_fit(organ, levels, start_lps), organs)
            for organ, fit in zip(organs, fits, strict=True):
                moved[organ.own] = fit
        weights = spline_weights(self.control_lps, self._all_lps)
        return self._bent([levels[mm] for mm in _JOINT_LEVELS], self._all_lps, weights, moved)

    def affine(self, moving: Pyramid, start_lps: Array) -> Array:
        """The paper's comparison: a spline on four points, which is affine."""
        start = alignment(self.control_lps[: len(start_lps)], start_lps, scale=True)
        corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
        four = self._all_lps.mean(axis=0) + corners * self._all_lps.std(axis=0)
        levels = list(_levels(moving, *_SIMILARITY_LEVELS).values())
        weights = spline_weights(four, self._all_lps)
        moved = self._bent(levels, self._all_lps, weights, apply_affine(start, four))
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
        moved = self.affine(moving, start) if affine else self.spline(moving, start)
        return spline_transform(self.control_lps, moved, cover)


def _levels(moving: Pyramid, *spacings_mm: float) -> dict[float, Volume]:
    return {mm: with_gradient(in_bins(moving.level(mm))) for mm in dict.fromkeys(spacings_mm)}
