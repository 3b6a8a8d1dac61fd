"""Means over the stretch of even tissue that a voxel lies in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ctatlas.imaging.compiled import kernel
from ctatlas.model.grid import Array

#: Three arrays and their weight, which the processor moves as one.
_CHANNELS = 4
#: These two keep what has crossed many edges from decaying into slow denormal numbers.
_MOST_TOLL, _TRACE = 10.0, 1e-6


@kernel
def _spread(sums: Array, passing: Array) -> None:
    """Both are [outer, along, inner]. Each voxel receives from all others along its line."""
    outers, length, inners = passing.shape
    behind = np.zeros((length, inners, _CHANNELS), np.float32)
    for outer in range(outers):
        own, through = sums[outer], passing[outer]
        for at in range(1, length):
            for inner in range(inners):
                share = through[at, inner] * through[at - 1, inner]
                for c in range(_CHANNELS):
                    arriving = behind[at - 1, inner, c] + own[at - 1, inner, c]
                    behind[at, inner, c] = share * arriving
        for at in range(length - 1, 0, -1):
            for inner in range(inners):
                share = through[at, inner] * through[at - 1, inner]
                for c in range(_CHANNELS):
                    own[at - 1, inner, c] += share * own[at, inner, c]
                    own[at, inner, c] += behind[at, inner, c]


def pooled(three: Sequence[Array], toll: Array, at: Array) -> Array:
    """The weighted means [array, voxel] of three arrays around the given flat indices.

    A voxel's weight falls by a factor of e for each unit of `toll` on the way from it.
    """
    sums = np.stack([*three, np.ones_like(toll)], axis=-1, dtype=np.float32)
    sums += _TRACE
    passing = np.exp(-0.5 * np.minimum(toll, _MOST_TOLL, dtype=np.float32))
    depth, rows, columns = toll.shape
    for lines in 2 * ((1, depth, rows * columns), toll.shape, (depth * rows, columns, 1)):
        _spread(sums.reshape(*lines, _CHANNELS), passing.reshape(lines))
    picked = sums.reshape(-1, _CHANNELS).take(at, axis=0).T
    return np.asarray(picked[:-1] / picked[-1])
