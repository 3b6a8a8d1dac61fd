"""The prior for one scan: where each structure is expected, before any voxel is classified."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ctatlas.imaging.filters import rescale
from ctatlas.imaging.masks import points_in
from ctatlas.imaging.resample import map_points, resample
from ctatlas.jobs.progress import Progress
from ctatlas.jobs.threads import thread_map
from ctatlas.model.atlas import WHOLE, OrganAtlas
from ctatlas.model.grid import Array
from ctatlas.model.volume import Volume
from ctatlas.organs.locate import Target
from ctatlas.organs.voting import MARGIN_MM, Ballot, collect_ballots
from ctatlas.registration.fields import invert

#: Keeps the ratio of two small unlikenesses from deciding a vote.
_UNLIKENESS_FLOOR = 10.0
#: What a vote counts beyond the member's scan, in case no member reaches there.
_UNSEEN_WEIGHT = 1e-3


@dataclass(frozen=True, eq=False)
class Prior:
    """One structure, on a crop of the target's grid."""

    probability: Volume
    #: The share of votes, before they are weighted.
    agreement: Array


def fuse(ballot: Ballot, voters: Array | slice = slice(None)) -> Prior:
    """Weight each vote by how much the member looks like the scan around that voxel."""
    unlikeness = ballot.unlikeness[voters]
    least = unlikeness.min(axis=0) + _UNLIKENESS_FLOOR
    weighted, weights, plain, count = np.zeros((4, *ballot.grid.shape), np.float32)
    for votes, unlike, seen in zip(
        ballot.votes[voters], unlikeness, ballot.seen[voters], strict=True
    ):
        presence = seen + np.float32(_UNSEEN_WEIGHT)
        ratio = least / (unlike + _UNLIKENESS_FLOOR)
        weight = presence * ratio * np.square(np.square(ratio))
        weighted += weight * votes
        weights += weight
        plain += presence * votes
        count += presence
    probability, agreement = (
        rescale(Volume(part / (WHOLE * whole), ballot.grid), ballot.box, (0, 1))
        for part, whole in ((weighted, weights), (plain, count))
    )
    return Prior(probability, agreement.array)


def from_members(atlas: OrganAtlas, target: Target, progress: Progress) -> dict[str, Prior]:
    """Register the members to the scan and fuse their labels."""
    ballots = collect_ballots(target, atlas.members, atlas.settings.voters, progress)
    return dict(zip(ballots, thread_map(fuse, ballots.values()), strict=True))


def from_population(atlas: OrganAtlas, target: Target, progress: Progress) -> dict[str, Prior]:
    """Carry the atlas's probability maps to the scan, as Park does."""
    grid, priors = target.image.grid, {}
    to_template = invert(target.from_template, grid.rescaled(6))
    maps = atlas.probabilities
    for name, probability in progress.over(maps.items(), len(maps), "Placing the atlas"):
        points = map_points(target.from_template, points_in(probability))
        if grid.contains(points).any():
            box = grid.cropped(grid.window_around(points, MARGIN_MM))
            carried = resample(probability, box, to_template, outside=0)
            priors[name] = Prior(carried, carried.array)
    return priors


PRIORS: dict[str, Callable[[OrganAtlas, Target, Progress], dict[str, Prior]]] = {
    "members": from_members,
    "population": from_population,
}
