"""Distances along paths that pay for what they cross."""

from __future__ import annotations

import numpy as np

from ctatlas.imaging.compiled import inlined, kernel
from ctatlas.model.grid import Array

_FAR = np.float32(1e6)


@inlined
def _along(count: int, step: int) -> range:
    return range(0 if step > 0 else count - 1, count if step > 0 else -1, step)


@kernel
def _sweep(distance: Array, toll: Array) -> None:
    """Carry distances forwards, then backwards, along k, j and i."""
    depth, rows, columns = distance.shape
    for step in (1, -1):
        for z in _along(depth, step):
            for y in _along(rows, step):
                row, tolls = distance[z, y], toll[z, y]
                below = distance[min(max(z - step, 0), depth - 1), y]
                beside = distance[z, min(max(y - step, 0), rows - 1)]
                for x in range(columns):
                    row[x] = min(row[x], min(below[x], beside[x]) + tolls[x])
                running = _FAR
                for x in _along(columns, step):
                    running = row[x] = min(row[x], running + tolls[x])


def geodesic_distance(seeds: Array, toll: Array) -> Array:
    """The least sum of `toll` over the voxels of a path from any seed, between face neighbours.

    Paths that double back more than about twice are missed.
    """
    distance = np.where(seeds, np.float32(0), _FAR)
    for _ in range(2):
        _sweep(distance, np.ascontiguousarray(toll, np.float32))
    return distance
