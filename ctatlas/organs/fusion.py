"""Weighs the members' votes on one structure."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ctatlas.imaging.filters import blur
from ctatlas.model.atlas import WHOLE
from ctatlas.model.grid import Array, Grid

_PATCH_SIGMA_VOXELS, _REGION_SIGMA_VOXELS = 1.5, 4.0
#: Keeps the ratio of two small unlikenesses from deciding a vote.
_UNLIKENESS_FLOOR = 10.0
_TYPICAL_UNLIKENESS = 300.0
#: What a vote counts beyond the member's scan, in case no member reaches there.
_UNSEEN_WEIGHT = 1e-3
_LEAST_THRESHOLD = 0.12


@dataclass(frozen=True, eq=False)
class Vote:
    """One registered member's say on one structure. The arrays are on its ballot's grid."""

    #: The share of each voxel that its structure fills, up to `WHOLE`.
    shares: Array
    weights: Array
    #: Where its scan reaches.
    seen: Array

    @classmethod
    def weighed(cls, shares: Array, unlikeness: Array, seen: Array) -> Vote:
        """It counts by how much it looks like the scan: in a patch, a region and the organ."""
        patch = (blur(unlikeness, _PATCH_SIGMA_VOXELS) + _UNLIKENESS_FLOOR) / _TYPICAL_UNLIKENESS
        region = np.square(blur(patch, _REGION_SIGMA_VOXELS))
        filled = shares.sum()
        organ = float(np.vdot(patch, shares) / filled) if filled > WHOLE else 3.0
        weights = (seen + np.float32(_UNSEEN_WEIGHT)) / (patch * np.square(patch * region))
        return cls(np.rint(shares).astype(np.uint8), weights / np.float32(organ**4), seen)

    def overlap(self, probability: Array) -> float:
        """Its Dice with a probability map, within its own scan."""
        total = self.shares.sum() / WHOLE + probability.sum(where=self.seen)
        return float(2 * np.vdot(probability, self.shares) / WHOLE / max(total, 1))


@dataclass(frozen=True, eq=False)
class Ballot:
    """The members' votes on one structure."""

    grid: Grid
    #: The crop of the target's grid that `grid` covers.
    box: Grid
    #: One for each member.
    votes: tuple[Vote, ...]
    #: From those that disagreed most, after they had been registered again.
    second_votes: tuple[Vote, ...] = ()


def _mean(votes: tuple[Vote, ...], weights: list[Array]) -> Array:
    total = sum(weight * vote.shares for vote, weight in zip(votes, weights, strict=True))
    return np.asarray(total / (WHOLE * sum(weights)), np.float32)


def agreement(votes: tuple[Vote, ...]) -> Array:
    """The plain share of votes."""
    return _mean(votes, [vote.seen + np.float32(_UNSEEN_WEIGHT) for vote in votes])


def consensus(votes: tuple[Vote, ...]) -> Array:
    """The weighted share of votes, in which those far from the rest count less again."""
    first = _mean(votes, [vote.weights for vote in votes])
    trust = [np.float32((vote.overlap(first) + 1e-3) ** 2) for vote in votes]
    return _mean(votes, [vote.weights * more for vote, more in zip(votes, trust, strict=True)])


def best_threshold(probabilities: Array) -> float:
    """The cut with the highest expected Dice, which is half of that Dice (Lipton et al. 2014).

    A cut at one half would shrink a structure the more, the less certain it is.
    """
    threshold, total = 0.5, float(probabilities.sum())
    for _ in range(3):
        kept = probabilities[probabilities > threshold]
        threshold = max(float(kept.sum()) / max(len(kept) + total, 1), _LEAST_THRESHOLD)
    return threshold
