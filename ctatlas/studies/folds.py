"""Applies atlases to the subjects that were kept out of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ctatlas.files.checkpoints import Checkpoints, fingerprint
from ctatlas.files.labels import subject_masks
from ctatlas.jobs.progress import Progress
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.cohort import Cohort, Subject
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Grid
from ctatlas.model.settings import OrganSettings
from ctatlas.model.structure import Structure
from ctatlas.model.volume import Volume
from ctatlas.organs.build import assemble, registered
from ctatlas.organs.members import Candidate, LeaveOut, read_candidates
from ctatlas.studies.scores import mask_on

Result = TypeVar("Result")


def split_folds(
    count: int, folds: int, atlas_size: int | None
) -> Sequence[tuple[list[int], list[int]]]:
    """For each fold, the subjects to build from and those to score. Each is scored once."""
    splits = []
    for fold in range(folds):
        others = [n for n in range(count) if n % folds != fold]
        drawn = np.random.default_rng(fold).permutation(others)[:atlas_size]
        splits.append((sorted(drawn.tolist()), list(range(fold, count, folds))))
    return splits


def sound_candidates(
    cohort: Cohort,
    settings: OrganSettings,
    folds: int,
    progress: Progress,
    leave_out: LeaveOut,
    checkpoints: Checkpoints,
) -> list[Candidate]:
    """The subjects that a build from the whole cohort would keep. Wrong labels are no truth."""
    if folds < 2:
        raise InputError("Cross-validation needs at least 2 folds.")
    reading, checking = progress.split(1, 2)
    candidates = read_candidates(cohort, settings.spacing_mm, reading, leave_out)
    quick = replace(settings, template_iterations=0)
    kept = registered(candidates, quick, checking, leave_out=leave_out, checkpoints=checkpoints)
    keys = {member.key for member in kept.members}
    candidates = [candidate for candidate in candidates if candidate.member.key in keys]
    if len(candidates) < 2:
        raise InputError(
            f"{candidates[0].subject.scan} is the only labelled scan, and cross-validation needs "
            "two or more. Add another."
        )
    return candidates


def true_masks(
    subject: Subject, structures: Sequence[Structure], grid: Grid
) -> dict[Structure, Volume]:
    """Those of the structures that the subject is labelled for, on crops of its scan's grid."""
    masks = subject_masks(subject)
    placed = {s: mask_on(masks[s.name], grid) for s in structures if s.name in masks}
    return {structure: mask for structure, mask in placed.items() if mask}


def _kept(
    checkpoints: Checkpoints,
    work: Callable[[Subject, int, Progress], Result],
    fold: int,
    inputs: str,
    task: tuple[Subject, str],
    progress: Progress,
) -> Result:
    subject, digest = task
    return checkpoints.kept(lambda: work(subject, fold, progress), inputs, digest)


def over_folds(
    work: Callable[[OrganAtlas, Subject, int, Progress], Result],
    candidates: Sequence[Candidate],
    structures: Sequence[Structure],
    settings: OrganSettings,
    folds: int,
    atlas_size: int | None,
    progress: Progress,
    checkpoints: Checkpoints,
    depends_on: object = None,
) -> list[Result]:
    """`work(atlas, subject, fold, progress)` for each subject, with an atlas of other folds."""
    splits = split_folds(len(candidates), min(folds, len(candidates)), atlas_size)
    results: dict[int, Result] = {}
    digests = [fingerprint(candidate) for candidate in candidates]
    for fold, ((built, scored), part) in enumerate(
        zip(splits, progress.split(*[1] * len(splits)), strict=True), 1
    ):
        building, scoring = part.split(min(len(built), 16), len(scored))
        members = [candidates[n] for n in built]
        # The labels have been checked against the whole cohort, which a fold cannot better.
        atlas = assemble(
            members, structures, settings, building, leave_out=None, checkpoints=checkpoints
        )
        inputs = [digests[n] for n in built], structures, settings, fold, depends_on
        job = partial(_kept, checkpoints, partial(work, atlas), fold, fingerprint(inputs))
        found = scoring.each(job, [(candidates[n].subject, digests[n]) for n in scored], "Scoring")
        results |= dict(zip(scored, found, strict=True))
    return [results[n] for n in sorted(results)]
