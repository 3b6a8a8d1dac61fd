"""Structures as small volumes that are zero beyond their own grids."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ctatlas.imaging.filters import rescale
from ctatlas.imaging.resample import resample
from ctatlas.model.grid import Array, Grid, Window
from ctatlas.model.volume import Volume


def corners_of(volumes: Iterable[Volume]) -> Array:
    """Points whose bounding box holds all the volumes."""
    return np.concatenate([volume.grid.corners_lps() for volume in volumes])


def window_of(part: Volume, grid: Grid) -> Window:
    """Where on `grid` a crop of it lies."""
    return grid.window_around(part.grid.corners_lps())


def pasted(part: Volume, grid: Grid) -> Array:
    """The part's values on another crop of the same lattice, and zero where it does not reach."""
    out = np.zeros(grid.shape, part.array.dtype)
    out[window_of(part, grid)] = part.array[part.grid.window_around(grid.corners_lps())]
    return out


def regridded(part: Volume, grid: Grid) -> Volume | None:
    """The part as float32 on the crop of any `grid` that it reaches, or None if there is none."""
    crop = grid.cropped(grid.window_around(part.grid.corners_lps()))
    if 0 in crop.size:
        return None
    steps = np.abs(np.linalg.solve(part.grid.axes_mm, crop.axes_mm))
    if ((steps > 1e-4).sum(axis=0) == 1).all():
        return rescale(part, crop)
    return resample(part, crop, outside=0)


def centroid_lps(mask: Volume) -> Array:
    weights = mask.array.astype(np.float64)
    lines = weights.sum(axis=(0, 1)), weights.sum(axis=(0, 2)), weights.sum(axis=(1, 2))
    return mask.grid.to_lps([line @ np.arange(len(line)) / line.sum() for line in lines])
