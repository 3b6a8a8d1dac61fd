"""Finishes a fit on the bone's edge, by matching the scan along each normal to the atlas."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ctatlas.bones.quality import Angles
from ctatlas.bones.surface import along_normals, pushed
from ctatlas.bones.topology import Topology
from ctatlas.model.grid import Array
from ctatlas.model.volume import Volume

#: A profile reaches this many steps to either side of the surface.
REACH = 7
#: For each round: the steps searched to either side, and the rounds of smoothing.
_ROUNDS = ((7, 4), (5, 2), (3, 1), (2, 1))
#: What lies just outside counts most: inside, the cortex differs in thickness from bone to bone.
_WEIGHTS = np.exp(-0.5 * ((np.arange(-REACH, REACH + 1) - 2.0) / 2.7) ** 2).astype(np.float32)
_WEIGHTS /= _WEIGHTS.sum()
#: Profiles that vary by less than this show no edge.
_FLAT_HU = 150.0
#: What moving the whole way costs, in correlation.
_RELUCTANCE = 0.1


def _standardised(profiles: Array) -> Array:
    centred = profiles - (profiles @ _WEIGHTS)[..., None]
    return np.asarray(centred / np.sqrt((centred * centred) @ _WEIGHTS + _FLAT_HU**2)[..., None])


def profiles_in(
    scan: Volume, topology: Topology, points: Array, step_mm: float, reach: int = REACH
) -> Array:
    """The scan along the normal of each surface vertex, from inside to outside."""
    offsets = step_mm * np.arange(-reach, reach + 1)
    return along_normals(scan, points[topology.surface], topology.normals(points), offsets)


@dataclass(frozen=True, eq=False)
class EdgeModel:
    """How the scan should look across the surface."""

    topology: Topology
    profiles: Array
    step_mm: float

    def correlations(self, scan: Volume, points: Array, steps: int) -> Array:
        """[surface vertex, shift] for shifts of up to so many steps; zero beyond the scan."""
        found = profiles_in(scan, self.topology, points, self.step_mm, REACH + steps)
        windows = _standardised(sliding_window_view(found, 2 * REACH + 1, axis=1))
        expected = _standardised(self.topology.smoothed(self.profiles, 2)) * _WEIGHTS
        seen = scan.grid.contains(points[self.topology.surface])
        return np.asarray(np.einsum("vsp,vp->vs", windows, expected) * seen[:, None])

    def settled(self, scan: Volume, points: Array, angles: Angles) -> Array:
        """The mesh with its surface where the profiles agree best, to a fraction of a step."""
        # In a mesh finer than the scan, more neighbours see the same voxels and must be pooled.
        fineness = max(round((5 * self.step_mm / self.topology.edge_mm(points)) ** 2), 1)
        for steps, smoothing in _ROUNDS:
            shifts = np.arange(-steps, steps + 1)
            scores = self.topology.smoothed(
                self.correlations(scan, points, steps), smoothing * fineness
            )
            scores = scores - _RELUCTANCE * (shifts / REACH) ** 2
            best = scores.argmax(axis=1).clip(1, 2 * steps - 1)
            before, at, after = np.take_along_axis(scores, best[:, None] + [-1, 0, 1], axis=1).T
            finer = np.clip(
                (after - before) / np.maximum(2 * (2 * at - before - after), 1e-6), -1, 1
            )
            outwards = (shifts[best] + finer) * self.step_mm
            outwards = self.topology.smoothed(outwards, smoothing // 2 * fineness)
            points = pushed(self.topology, points, outwards, angles)
        return points
