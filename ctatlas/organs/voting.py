"""Registers the atlas's members to a scan, and then each structure on its own as Park does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctatlas.imaging.descriptors import describe, descriptor_distance
from ctatlas.imaging.filters import blur
from ctatlas.imaging.masks import points_in
from ctatlas.imaging.resample import field_of_view, resample
from ctatlas.jobs.progress import Progress
from ctatlas.jobs.threads import thread_map
from ctatlas.model.atlas import WHOLE, Member
from ctatlas.model.grid import affine_matrix
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume
from ctatlas.organs.fusion import Ballot, Vote, best_threshold, consensus
from ctatlas.organs.locate import Target
from ctatlas.registration.dense import COARSE_ROUNDS, register_dense
from ctatlas.registration.fields import compose, invert, unfolded
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.rounds import Round

#: The way through the template has done the work of the first rounds.
_WHOLE_BODY_ROUNDS = COARSE_ROUNDS[3:]
#: Spacings are multiples of the structure's finest.
_STRUCTURE_ROUNDS = (
    Round(2, 3, symmetric=True),
    Round(2, 2, symmetric=True),
    Round(1.5, 1),
    Round(1, 0),
)
#: A structure whose box has more voxels than this is registered in larger voxels.
_MOST_VOXELS = 400_000
MARGIN_MM = 16.0
_MEMBER_MARGIN_MM = 24.0
#: If the members overlap their consensus less than this on average, the worse half try again.
_SETTLED_DICE = 0.8
#: For matching a member's label to the consensus, as if both were tissue in fat.
_LABEL_ROUNDS = (Round(4, 2), Round(3, 2))
_FAT_HU, _CONTRAST_HU = -100.0, 300.0


@dataclass(frozen=True, eq=False)
class _Voter:
    member: Member
    from_target: Transform


def _through_template(target: Target, members: Sequence[Member]) -> list[_Voter]:
    grid = target.image.grid.rescaled(12)
    to_template = invert(target.from_template, grid)

    def linked(member: Member) -> _Voter:
        return _Voter(member, unfolded(compose(to_template, member.from_template, grid)))

    return list(thread_map(linked, members))


def _box(target: Target, name: str, voters: Sequence[_Voter]) -> Volume | None:
    """The part of the target in which more than a few voters put the structure."""
    grid = target.image.grid.rescaled(2 * target.image.grid.spacing_mm[0])
    votes = sum(resample(v.member.masks[name], grid, v.from_target, 0).array for v in voters)
    likely = Volume(np.asarray(votes > max(0.2 * np.max(votes), 1)), grid).trimmed()
    return likely and target.image.around(likely.grid.corners_lps(), MARGIN_MM)


def _scaled(rounds: Sequence[Round], finest_mm: float) -> list[Round]:
    return [replace(search, spacing_mm=search.spacing_mm * finest_mm) for search in rounds]


def _as_tissue(mask: Volume, whole: float) -> Pyramid:
    return Pyramid(Volume(blur(mask.array, 1) * (_CONTRAST_HU / whole) + _FAT_HU, mask.grid))


def _onto(found: Volume, voter: _Voter, name: str, finest_mm: float) -> Transform:
    """The transform that takes a mask of the target to the member's own label."""
    mask, linear = voter.member.masks[name].bordered(10), voter.from_target.affine[:3, :3]
    shift = points_in(mask).mean(axis=0) - linear @ points_in(found).mean(axis=0)
    start, rounds = Transform(affine_matrix(linear, shift)), _scaled(_LABEL_ROUNDS, finest_mm)
    return register_dense(_as_tissue(found, 1), _as_tissue(mask, WHOLE), start, rounds)


def _ballot(target: Target, name: str, voters: Sequence[_Voter]) -> Ballot | None:
    box = _box(target, name, voters)
    if box is None:
        return None
    finest = float(
        box.grid.spacing_mm[0] * np.clip((box.array.size / _MOST_VOXELS) ** (1 / 3), 1, 1.6)
    )
    rounds, fixed = _scaled(_STRUCTURE_ROUNDS, finest), Pyramid(box)
    described = fixed.described(finest, 2)
    grid = described.grid

    def vote(member: Member, start: Transform, searches: Sequence[Round]) -> Vote:
        image, mask = member.image, member.masks[name]
        moving = Pyramid(
            image.around(mask.grid.corners_lps(), _MEMBER_MARGIN_MM).clipped(target.hu)
        )
        transform = register_dense(fixed, moving, start, searches)
        warped = describe(resample(moving.level(finest), grid, transform).array)
        return Vote.weighed(
            resample(mask, grid, transform, outside=0).array,
            descriptor_distance(described.array, warped),
            field_of_view(image.grid, grid, transform) > 0,
        )

    votes = tuple(thread_map(lambda voter: vote(voter.member, voter.from_target, rounds), voters))
    probability = consensus(votes)
    found = Volume(probability > best_threshold(probability), grid)
    overlaps = [one.overlap(probability) for one in votes]
    # Where the scan cuts the structure, the consensus is no guide to a whole label.
    whole = found.array.any() and not (found.array[0].any() or found.array[-1].any())
    if len(votes) < 3 or not whole or np.mean(overlaps) >= _SETTLED_DICE:
        return Ballot(grid, box.grid, votes)
    worse = [voters[n] for n in np.argsort(overlaps, kind="stable")[: len(votes) // 2]]
    again = thread_map(lambda v: vote(v.member, _onto(found, v, name, finest), rounds[1:]), worse)
    return Ballot(grid, box.grid, votes, tuple(again))


def collect_ballots(
    target: Target, members: Sequence[Member], most_voters: int, progress: Progress
) -> dict[str, Ballot]:
    """The votes of the first members that have it, on each structure in the target's view."""
    names = list(dict.fromkeys(name for member in members for name in member.masks))
    whole_body, structures = progress.split(1.5, len(names))
    scan = Pyramid.of_body(target.image)

    def registered(voter: _Voter) -> _Voter:
        moving = Pyramid.of_body(voter.member.image.clipped(target.hu))
        return _Voter(
            voter.member, register_dense(scan, moving, voter.from_target, _WHOLE_BODY_ROUNDS)
        )

    voters = whole_body.map(registered, _through_template(target, members), "Registering members")
    ballots = structures.map(
        lambda name: _ballot(
            target, name, [v for v in voters if name in v.member.masks][:most_voters]
        ),
        names,
        "Registering structures",
    )
    return {name: ballot for name, ballot in zip(names, ballots, strict=True) if ballot}
