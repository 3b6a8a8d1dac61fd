"""The statistics of density, alone and together with shape.

They are taken over each element's mean. Finer detail is mostly noise, and ten times the size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctatlas.model.grid import Array
from ctatlas.model.shapes import ShapeModel, principal_components

#: Neighbouring elements tell much the same, so together they count as this many measurements.
_INDEPENDENT_ELEMENTS = 100


@dataclass(frozen=True, eq=False)
class DensityModel:
    """The mean HU of each element and its modes of variation. Elements count by their volume."""

    mean_hu: Array
    #: The change for one standard deviation, as float32 [mode, element], the largest first.
    modes_hu: Array
    #: Each element's share of the volume.
    shares: Array

    @classmethod
    def of(cls, densities_hu: Sequence[Array], volumes: Array) -> DensityModel:
        """The principal components of the subjects' mean HU in each element."""
        values, shares = np.array(densities_hu, np.float64), volumes / volumes.sum()
        mean = values.mean(axis=0)
        modes, deviations = principal_components((values - mean) * np.sqrt(shares))
        modes *= deviations[:, None] / np.sqrt(shares)
        return cls(mean.astype(np.float32), modes.astype(np.float32), shares.astype(np.float32))

    @cached_property
    def deviations_hu(self) -> Array:
        """The root mean square of each mode."""
        return np.asarray(np.sqrt(self.modes_hu**2 @ self.shares))

    def instance(self, weights: Array) -> Array:
        """The density with the first modes at the given numbers of standard deviations."""
        return np.asarray(self.mean_hu + weights.astype(np.float32) @ self.modes_hu[: len(weights)])

    def weights(self, hu: Array) -> Array:
        """In standard deviations."""
        return np.asarray(
            self.modes_hu @ ((hu - self.mean_hu) * self.shares) / self.deviations_hu**2
        )

    def expected(self, hu: Array, known: Array) -> Array:
        """The likeliest density of a subject of whom only the `known` elements were seen."""
        # A change in proportion to the mean is allowed besides, for an atlas with few modes.
        modes = np.vstack([self.modes_hu, 0.15 * self.mean_hu])
        seen, shares = modes[:, known].astype(float), self.shares[known] / self.shares[known].sum()
        offsets = (hu - self.mean_hu)[known]
        products, weights = (seen * shares) @ seen.T, np.zeros(len(modes))
        for _ in range(3):
            noise = ((offsets - weights @ seen) ** 2 @ shares + 1) / _INDEPENDENT_ELEMENTS
            system = products + noise * np.eye(len(modes))
            weights = np.linalg.solve(system, seen @ (offsets * shares))
        return np.asarray(self.mean_hu + weights @ modes)


@dataclass(frozen=True, eq=False)
class JointModel:
    """Modes in which shape and density vary together. Each of the two has half of the variance."""

    #: [mode, shape mode and then density mode]: their weights for one standard deviation.
    mixes: Array
    #: The deviation of each of those modes, relative to all of its kind.
    scales: Array

    @classmethod
    def of(
        cls, shapes: ShapeModel, densities: DensityModel, placed: Array, hu: Sequence[Array]
    ) -> JointModel:
        """From the aligned shapes and the densities of the same subjects."""
        sizes = shapes.deviations_mm, densities.deviations_hu
        scales = np.concatenate([size / np.linalg.norm(size) for size in sizes])
        weights = np.hstack([list(map(shapes.weights, placed)), list(map(densities.weights, hu))])
        modes, deviations = principal_components((weights - weights.mean(axis=0)) * scales)
        return cls(modes * deviations[:, None] / scales, scales)

    @property
    def deviations(self) -> Array:
        return np.asarray(np.linalg.norm(self.mixes * self.scales, axis=1))

    def parts(self, weights: Array, shape_modes: int) -> tuple[Array, Array]:
        """The weights of the shape modes and of the density modes that joint weights stand for."""
        both = weights @ self.mixes[: len(weights)]
        return both[:shape_modes], both[shape_modes:]

    def weights(self, shape_weights: Array, density_weights: Array) -> Array:
        both = np.concatenate([shape_weights, density_weights])
        return np.asarray(self.mixes @ (both * self.scales**2) / self.deviations**2)
