"""The prior for one scan: where each structure is expected, before any voxel is classified."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ctatlas.imaging.filters import rescale
from ctatlas.jobs.progress import Progress
from ctatlas.jobs.threads import thread_map
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.grid import Array
from ctatlas.model.volume import Volume
from ctatlas.organs.atlas_space import carried_to
from ctatlas.organs.choosing import choose_voters
from ctatlas.organs.fusion import Ballot, agreement, consensus
from ctatlas.organs.locate import Target
from ctatlas.organs.voting import collect_ballots


@dataclass(frozen=True, eq=False)
class Prior:
    """One structure, on a crop of the target's grid."""

    probability: Volume
    #: The share of votes, before they are weighted.
    agreement: Array


def fuse(ballot: Ballot, voters: Sequence[int] | None = None) -> Prior:
    """The prior from all votes, or from the first votes of some members."""
    first = ballot.votes if voters is None else tuple(ballot.votes[n] for n in voters)
    shares = consensus(first + ballot.second_votes * (voters is None)), agreement(first)
    probability, plain = (rescale(Volume(s, ballot.grid), ballot.box, (0, 1)) for s in shares)
    return Prior(probability, plain.array)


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
