"""The statistics of shapes whose vertices correspond (Chintalapani et al. 2007, step 4)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctatlas.model.grid import Array, affine_matrix, apply_affine, nearest_rotation


def alignment(source: Array, target: Array, *, scale: bool) -> Array:
    """The rigid or similarity matrix that takes source to target points with least squares."""
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    centred = source - source_mean
    shared = (target - target_mean).T @ centred
    linear = nearest_rotation(shared)
    if scale:
        linear = linear * (linear * shared).sum() / (centred * centred).sum()
    return affine_matrix(linear, target_mean - linear @ source_mean)


def aligned(source: Array, target: Array, *, scale: bool) -> Array:
    return apply_affine(alignment(source, target, scale=scale), source)


def aligned_together(shapes: Sequence[Array], frame: Array, *, scale: bool) -> Array:
    """Generalised Procrustes alignment, posed like `frame`. Their mean size is kept."""
    placed = np.array([aligned(shape, frame, scale=False) for shape in shapes])
    size = np.mean([np.linalg.norm(shape - shape.mean(axis=0)) for shape in placed])
    for _ in range(3):
        mean = aligned(placed.mean(axis=0), frame, scale=False)
        placed = np.array([aligned(shape, mean, scale=scale) for shape in placed])
    if scale:
        centre = frame.mean(axis=0)
        placed = centre + (placed - centre) * size / np.linalg.norm(placed.mean(axis=0) - centre)
    return placed


def principal_components(offsets: Array) -> tuple[Array, Array]:
    """Orthonormal modes of centred [subject, value], the largest first, and their deviations."""
    squares, mixes = (part[..., ::-1] for part in np.linalg.eigh(offsets @ offsets.T))
    real = squares > max(1e-9 * squares[0], 1e-6)
    modes = mixes[:, real].T @ offsets / np.sqrt(squares[real])[:, None]
    # A mode's sign is arbitrary; fix it, so that it does not hang on the LAPACK build.
    modes *= np.sign(modes[range(len(modes)), np.abs(modes).argmax(axis=1)])[:, None]
    return modes, np.sqrt(squares[real] / max(len(offsets) - 1, 1))


def radius_mm(points: Array) -> float:
    """The root mean square distance from the centre."""
    return float(np.sqrt(points.var(axis=0).sum()))


@dataclass(frozen=True, eq=False)
class ShapeModel:
    """A mean shape and its modes of variation (equation 1)."""

    mean_lps: Array
    #: Orthonormal, as float32 [mode, vertex, xyz], the largest first.
    modes: Array
    #: The standard deviation along each mode, over all vertices together.
    deviations_mm: Array

    @classmethod
    def of(cls, placed: Array) -> ShapeModel:
        """The principal components of aligned shapes [shape, vertex, xyz]."""
        mean = placed.mean(axis=0)
        modes, deviations = principal_components((placed - mean).reshape(len(placed), -1))
        return cls(mean, modes.reshape(-1, *mean.shape).astype(np.float32), deviations)

    def instance(self, weights: Array) -> Array:
        """The shape with the first modes at the given numbers of standard deviations (eq. 3)."""
        amounts = (weights * self.deviations_mm[: len(weights)]).astype(np.float32)
        return np.asarray(self.mean_lps + np.tensordot(amounts, self.modes[: len(weights)], 1))

    def weights(self, placed: Array) -> Array:
        """In standard deviations, for a shape that is aligned with the mean (equation 2)."""
        offsets = (placed - self.mean_lps).astype(np.float32)
        return np.asarray(np.tensordot(self.modes, offsets, 2) / self.deviations_mm)

    def nearest(self, points_lps: Array, most_deviations: float = 3) -> Array:
        """The plausible shape that, under a similarity, lies closest to the points."""
        shape = self.mean_lps
        for _ in range(2):
            weights = self.weights(aligned(points_lps, shape, scale=True))
            shape = self.instance(np.clip(weights, -most_deviations, most_deviations))
        return aligned(shape, points_lps, scale=True)
