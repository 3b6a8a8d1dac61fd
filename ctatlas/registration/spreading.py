"""Places control points evenly through structures (Park, section II-B)."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from scipy.spatial.distance import cdist

from ctatlas.imaging.masks import points_in
from ctatlas.model.control_points import STARTING
from ctatlas.model.grid import Array
from ctatlas.model.mesh import Landmarks
from ctatlas.model.structure import structure_key
from ctatlas.model.volume import Volume

_PARK_COUNTS = {"liver": 17, "right kidney": 6, "left kidney": 6, "spinalcord": 7}
#: Other structures follow the power of the volume that joins a typical kidney and liver.
_KIDNEY_ML, _LIVER_ML = 160.0, 1600.0
_FEWEST, _MOST = 4, 36
#: Points within the cord would lie on one line, so they wind around it through the vertebrae.
_AROUND_CORD_MM = 15.0
_ENDS = (("right", "left"), ("front", "back"), ("lower", "upper"))


def _count(name: str, volume_ml: float) -> int:
    power = np.log(17 / 6) / np.log(_LIVER_ML / _KIDNEY_ML)
    in_proportion = int(np.clip(round(6 * (volume_ml / _KIDNEY_ML) ** power), _FEWEST, _MOST))
    return _PARK_COUNTS.get(structure_key(name), in_proportion)


def _spread(inside: Array, count: int, held: Array) -> Array:
    """Points that share the structure evenly with those that are `held` (Lloyd's algorithm)."""
    points = held
    for _ in range(count):
        others = points if len(points) else inside.mean(axis=0, keepdims=True)
        points = np.vstack([points, inside[cdist(inside, others).min(axis=1).argmax()]])
    for _ in range(25):
        nearest = cdist(inside, points).argmin(axis=1)
        for n in np.unique(nearest[nearest >= len(held)]):
            points[n] = inside[nearest == n].mean(axis=0)
    return points[len(held) :]


def _starting(name: str, inside: Array, count: int) -> dict[str, Array]:
    """The middles of one, two or four parts of a structure, named so that a user can find them."""
    if count == 1:
        return {f"{name} centre": inside.mean(axis=0)}
    if count == 2 and structure_key(name) == "liver":
        # The left lobe is about a fifth of the liver.
        left = inside[:, 0] > np.quantile(inside[:, 0], 0.8)
        lobes = {"right": inside[~left], "left": inside[left]}
        return {f"{name} {side} lobe": lobe.mean(axis=0) for side, lobe in lobes.items()}
    parts = {"": inside}
    for axis in np.argsort(-inside.std(axis=0))[: count // 2]:
        parts = {
            f"{words} {end}": half
            for words, part in parts.items()
            for end, half in zip(
                _ENDS[axis], np.array_split(part[part[:, axis].argsort()], 2), strict=True
            )
        }
    return {f"{name}{words} part": part.mean(axis=0) for words, part in parts.items()}


def spread_points(outlines: Mapping[str, Volume]) -> Landmarks:
    """Control points for boolean masks. The starting ones are Park's, if those organs are there,
    and otherwise in the largest structures."""
    volumes_ml = {name: mask.array.sum() * mask.grid.voxel_ml for name, mask in outlines.items()}
    parks = list(_PARK_COUNTS)[:3]

    def rank(name: str) -> tuple[int, float]:
        return [*parks, structure_key(name)].index(structure_key(name)), -volumes_ml[name]

    names = sorted(outlines, key=rank)
    shares = {1: (STARTING,), 2: (2, 2)}.get(len(names), (2, 1, 1))
    first: dict[str, Array] = {}
    later: dict[str, Array] = {}
    for name, share in zip(names, shares + (0,) * len(names), strict=False):
        inside = np.tile(points_in(outlines[name]), (1 if volumes_ml[name] > 1 else 4, 1))
        held = _starting(name, inside, share) if share else {}
        count = _count(name, volumes_ml[name]) - share
        points = _spread(inside, count, np.reshape(list(held.values()), (-1, 3)))
        points = points[points[:, 2].argsort()]
        if structure_key(name) == "spinalcord":
            turns = 2.4 * np.arange(count)
            points += _AROUND_CORD_MM * np.column_stack([np.cos(turns), np.sin(turns), 0 * turns])
        first |= held
        later |= {f"{name} {n}": point for n, point in enumerate(points, share + 1)}
    return Landmarks((*first, *later), np.array([*first.values(), *later.values()]))
