"""The prior for one scan: where each structure is expected, before any voxel is classified."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ctatlas.imaging.filters import rescale
from ctatlas.jobs.progress import Progress
from ctatlas.jobs.threads import thread_map
from ctatlas.model.atlas import WHOLE, OrganAtlas
from ctatlas.model.grid import Array
from ctatlas.model.volume import Volume
from ctatlas.organs.atlas_space import carried_to
from ctatlas.organs.choosing import choose_voters
from ctatlas.organs.locate import Target
from ctatlas.organs.voting import Ballot, collect_ballots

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
    """Register the most alike members to the scan and fuse their labels."""
    members = choose_voters(atlas, target, atlas.members)
    ballots = collect_ballots(target, members, atlas.settings.voters, progress)
    return dict(zip(ballots, thread_map(fuse, ballots.values()), strict=True))


def from_population(atlas: OrganAtlas, target: Target, progress: Progress) -> dict[str, Prior]:
    """Carry the atlas's probability maps to the scan, as Park does."""
    progress.report(0, "Placing the atlas")
    maps = carried_to(target, atlas.probabilities)
    return {name: Prior(probability, probability.array) for name, probability in maps.items()}


PRIORS: dict[str, Callable[[OrganAtlas, Target, Progress], dict[str, Prior]]] = {
    "members": from_members,
    "population": from_population,
    # Even without a prior, the maps say where to train the tissue models.
    "none": from_population,
}
