"""Teaches an atlas its correction and its norms from its members, each segmented by the others."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctatlas.files.checkpoints import NO_CHECKPOINTS, Checkpoints
from ctatlas.imaging.filters import blur_vectors
from ctatlas.imaging.masks import pasted
from ctatlas.imaging.resample import resample
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.atlas import WHOLE, Member, OrganAtlas, Signs
from ctatlas.model.grid import Array
from ctatlas.model.transform import Transform
from ctatlas.model.volume import SOFT_TISSUE_HU, Volume
from ctatlas.organs.bayes import classify
from ctatlas.organs.choosing import choose_voters
from ctatlas.organs.correction import decide, gather_evidence
from ctatlas.organs.features import voxel_features
from ctatlas.organs.locate import Target
from ctatlas.organs.network import train
from ctatlas.organs.prior import Prior, from_population, fuse
from ctatlas.organs.signs import read_signs, usual_signs
from ctatlas.organs.template import probability_maps
from ctatlas.organs.voting import MARGIN_MM, collect_ballots

#: More members than this for one structure teach little more, and take longer.
_MOST_PUPILS = 16
#: Maps from more members than this differ little, and each pupil needs its own.
_MOST_CLASSMATES = 50
#: Each member is shown once with each: the most voters, and whether its contrast is altered.
#: Priors from few voters are poor, which teaches the repair of larger errors.
_LESSONS = ((None, False), (None, True), (4, False), (2, True))
_VOXELS_PER_LESSON = 8000
_MOST_VOXELS = 3_000_000
_STEPS_PER_STRUCTURE = 1500
#: How far a member's own labels are pushed about, to stand in for voters that it lacks.
_PUSH_MM = 3.0


def _pupils(members: Sequence[Member]) -> list[Member]:
    """Enough members, spread through the cohort, to show every structure."""
    chosen: list[Member] = []
    for n in np.random.default_rng(0).permutation(len(members)):
        shown = (sum(name in other.masks for other in chosen) for name in members[n].masks)
        if min(shown) < _MOST_PUPILS:
            chosen.append(members[n])
    return chosen


def with_other_contrast(image: Volume, random: np.random.Generator) -> Volume:
    """The image with less or more enhancement, a slightly different calibration, and noise."""
    gain_hu = 155 * (random.uniform(*random.choice([(0.1, 0.5), (0.5, 1.8)])) - 1)
    low, high = float(image.array.min()), float(image.array.max())
    # Enhancement lies between muscle and bone, and both of those stay as they are.
    before = np.array([-2000, -125, -60, 45, 200, 275, 600, 4000])
    change = [0, 0, *random.normal(0, 5, 2), gain_hu, max(gain_hu - 30, 0), 0, 0]
    hu = np.interp(image.array, before, before + change).astype(np.float32)
    hu += random.standard_normal(hu.shape, np.float32) * random.uniform(0, 10)
    window = SOFT_TISSUE_HU if random.random() < 0.4 else (low, high)
    return Volume(hu, image.grid).clipped((low, high)).clipped(window)


def _pushed(member: Member, name: str, random: np.random.Generator) -> Prior:
    """The member's own label under a random smooth warp."""
    mask, grid = member.masks[name], member.image.grid
    box = grid.cropped(grid.window_around(mask.grid.corners_lps(), MARGIN_MM))
    coarse = box.rescaled(8)
    field = blur_vectors(random.standard_normal((*coarse.shape, 3), np.float32), 1.2)
    field *= _PUSH_MM * random.uniform(0.4, 1.4) / field.std()
    pushed = resample(mask, box, Transform(displacement=Volume(field, coarse)), 0).array / WHOLE
    return Prior(Volume(pushed, box), pushed)


def _as_target(atlas: OrganAtlas, member: Member) -> Target:
    image = Volume(member.image.array.astype(np.float32), member.image.grid)
    return Target(image, member.from_template, atlas.hu)


def _classmates(atlas: OrganAtlas, member: Member) -> OrganAtlas:
    """The atlas with just those other members that will segment this one."""
    others = [other for other in atlas.members if other is not member]
    if atlas.settings.prior == "members":
        others = choose_voters(atlas, _as_target(atlas, member), others)
    return replace(atlas, members=tuple(others[:_MOST_CLASSMATES]))


def _lessons(
    atlas: OrganAtlas, member: Member, random: np.random.Generator
) -> Iterator[tuple[Volume, dict[str, Prior]]]:
    """The image and its priors from an atlas that it is not in, in several variations."""
    others, target = atlas.members, _as_target(atlas, member)
    image = target.image
    ballots, usual = {}, {}
    if others and atlas.settings.prior == "members":
        ballots = collect_ballots(target, others, atlas.settings.voters, SILENT)
        usual = {name: fuse(ballot) for name, ballot in ballots.items()}
    elif others:
        maps = probability_maps(others, atlas.template.grid)
        usual = from_population(replace(atlas, probabilities=maps), target, SILENT)
    for voters, altered in _LESSONS:
        priors = usual | {n: _pushed(member, n, random) for n in member.masks if n not in usual}
        for name, ballot in ballots.items():
            # One or two voters may all be far off, which alone would teach distrust of any prior.
            if voters and len(ballot.votes) <= 2 and name in member.masks:
                priors[name] = _pushed(member, name, random)
            elif voters and voters < len(ballot.votes):
                priors[name] = fuse(ballot, random.permutation(len(ballot.votes))[:voters])
        yield with_other_contrast(image, random) if altered else image, priors


def _examples(
    atlas: OrganAtlas,
    member: Member,
    lesson: tuple[Volume, dict[str, Prior]],
    count: int,
    random: np.random.Generator,
) -> Iterator[tuple[Array, Array]]:
    """Rows of features and the true share of the structure, mostly from near the prior's edge."""
    (image, priors), names = lesson, [structure.name for structure in atlas.structures]
    classified = classify(image, priors, atlas.settings)
    for name, mask in member.masks.items():
        evidence = gather_evidence(image, priors, classified, name)
        doubtful = evidence.doubtful()
        if not len(doubtful):
            continue
        expected = evidence.spread[2].take(doubtful).astype(np.float64)
        chances = 4 * expected * (1 - expected) + 0.15
        at = np.sort(random.choice(doubtful, count, p=chances / chances.sum()))
        identity = np.zeros((count, len(names)), np.float16)
        identity[:, names.index(name)] = 1
        truth = pasted(mask, evidence.prior.probability.grid).take(at) / np.float32(WHOLE)
        yield np.hstack([voxel_features(evidence, at).T, identity]), truth


@dataclass(frozen=True, eq=False)
class _Homework:
    """What one member leaves: its examples, and its priors from all others as bytes."""

    examples: list[tuple[Array, Array]]
    priors: dict[str, tuple[Volume, Array]]


def _homework(atlas: OrganAtlas, member: Member, count: int) -> _Homework:
    random = np.random.default_rng(list(member.key.encode()))
    lessons = _lessons(atlas, member, random)
    first = next(lessons)
    shown = itertools.chain([first], lessons) if count else ()
    examples = [pair for one in shown for pair in _examples(atlas, member, one, count, random)]

    def packed(shares: Array) -> Array:
        return np.asarray(np.rint(shares * WHOLE), np.uint8)

    priors = {
        name: (Volume(packed(p.probability.array), p.probability.grid), packed(p.agreement))
        for name, p in first[1].items()
    }
    return _Homework(examples, priors)


def _signs(atlas: OrganAtlas, member: Member, homework: _Homework) -> dict[str, Signs]:
    image = _as_target(atlas, member).image
    priors = {
        name: Prior(Volume(p.array / np.float32(WHOLE), p.grid), votes / np.float32(WHOLE))
        for name, (p, votes) in homework.priors.items()
    }
    signs = read_signs(atlas, image, priors, decide(atlas, image, priors))
    return {name: signs[name] for name in member.masks}


def trained(
    atlas: OrganAtlas, progress: Progress, checkpoints: Checkpoints = NO_CHECKPOINTS
) -> OrganAtlas:
    """The atlas with its learned correction, if its settings ask for one, and with its norms."""
    pupils, learns = _pupils(atlas.members), atlas.settings.classifier == "learned"
    showing, learning, judging = progress.split(2 * len(pupils), learns, len(pupils) / 4)
    lessons = len(_LESSONS) * sum(len(pupil.masks) for pupil in pupils)
    count = min(_VOXELS_PER_LESSON, _MOST_VOXELS // lessons) * learns

    homework = showing.spread(
        lambda task: checkpoints.kept(lambda: _homework(*task), task),
        [(_classmates(atlas, pupil), pupil, count) for pupil in pupils],
        "Testing on members",
    )
    done = list(zip(pupils, homework, strict=True))
    if learns:
        pairs = (pair for of_pupil in homework for pair in of_pupil.examples)
        features, truth = map(np.concatenate, zip(*pairs, strict=True))
        steps = _STEPS_PER_STRUCTURE * int(np.clip(len(atlas.structures), 2, 30))
        atlas = replace(atlas, corrector=train(features, truth, steps, learning))
    signs = judging.map(lambda pair: _signs(atlas, *pair), done, "Learning what is usual")
    norms = {
        s.name: usual_signs([of[s.name] for of in signs if s.name in of]) for s in atlas.structures
    }
    return replace(atlas, norms=norms)
