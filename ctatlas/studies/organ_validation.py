"""Cross-validation of an organ atlas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctatlas.files.labels import read_masks
from ctatlas.files.scans import read_scan
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.jobs.threads import thread_map
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.cohort import Cohort, Subject
from ctatlas.model.errors import InputError
from ctatlas.model.segmentation import Segmentation
from ctatlas.model.settings import DEFAULTS, OrganSettings
from ctatlas.model.structure import Structure
from ctatlas.model.volume import Volume
from ctatlas.organs.build import assemble
from ctatlas.organs.members import read_candidates
from ctatlas.organs.segment import segment
from ctatlas.studies.overlay import overlay_png
from ctatlas.studies.scores import Score, mask_on, mean_score, score


@dataclass(frozen=True)
class Case:
    """One scan, segmented by an atlas that it took no part in."""

    subject: str
    fold: int
    atlas_size: int
    #: For the structures that both its labels and the atlas have.
    scores: dict[Structure, Score]
    overlay_png: bytes
    #: Why the atlas refused the scan, if it did. It then scores as if nothing were found.
    refusal: str = ""


@dataclass(frozen=True)
class Validation:
    """Every scored scan, and how they were scored."""

    description: str
    settings: OrganSettings
    cases: tuple[Case, ...]

    def by_structure(self) -> dict[Structure, list[Score]]:
        structures = sorted({s for case in self.cases for s in case.scores}, key=lambda s: s.value)
        return {s: [case.scores[s] for case in self.cases if s in case.scores] for s in structures}

    def means(self) -> dict[Structure, Score]:
        return {structure: mean_score(scores) for structure, scores in self.by_structure().items()}


def scored_case(
    atlas: OrganAtlas,
    subject: Subject,
    scan: Volume,
    result: Segmentation | InputError,
    fold: int = 1,
) -> Case:
    """Compare the result for a subject's scan with its labels."""
    refused = isinstance(result, InputError)
    blank = Volume(np.zeros(scan.grid.shape, np.uint8), scan.grid)
    labels = blank if isinstance(result, InputError) else result.labels
    masks = read_masks(subject.outlines)
    truth = {
        structure: mask
        for structure in atlas.structures
        if structure.name in masks and (mask := mask_on(masks[structure.name], scan.grid))
    }
    scores = dict(thread_map(lambda s: (s, score(labels, s.value, truth[s])), truth))
    picture = overlay_png(scan, labels, atlas.structures, list(truth.values()))
    return Case(subject.name, fold, len(atlas.members), scores, picture, str(result) * refused)


def _held_out_case(atlas: OrganAtlas, subject: Subject, fold: int, progress: Progress) -> Case:
    scan = read_scan(subject.scan)
    try:
        result = segment(atlas, scan, progress)
    except InputError as refusal:
        return scored_case(atlas, subject, scan, refusal, fold)
    return scored_case(atlas, subject, scan, result, fold)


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


def cross_validate(
    cohort: Cohort,
    settings: OrganSettings = DEFAULTS,
    *,
    folds: int = 4,
    atlas_size: int | None = None,
    progress: Progress = SILENT,
) -> Validation:
    """Segment each whole scan with an atlas built without its fold, and score it on its own grid.

    `atlas_size` builds each atlas from at most that many of the other subjects, drawn at random.
    """
    if folds < 2 or (atlas_size is not None and atlas_size < 1):
        raise InputError("Cross-validation needs at least 2 folds and an atlas size of at least 1.")
    reading, working = progress.split(1, 25 * folds)
    candidates = read_candidates(cohort, settings.spacing_mm, reading)
    if len(candidates) < 2:
        raise InputError(
            f"{candidates[0].subject.scan} is the only labelled scan, and cross-validation needs "
            "two or more. Add another."
        )
    splits, cases = split_folds(len(candidates), min(folds, len(candidates)), atlas_size), {}
    for fold, ((built, scored), part) in enumerate(
        zip(splits, working.split(*[1] * len(splits)), strict=True), 1
    ):
        building, *scoring = part.split(min(len(built), 16), *[1] * len(scored))
        atlas = assemble([candidates[n] for n in built], cohort.structures, settings, building)
        for n, step in zip(scored, scoring, strict=True):
            cases[n] = _held_out_case(atlas, candidates[n].subject, fold, step)
    if not any(case.scores for case in cases.values()):
        raise InputError(
            f"{cohort.subjects[0].scan} and the other scans share no labelled structure across "
            "folds, so nothing can be scored. Label the same structures in at least two."
        )
    description = (
        f"{len(splits)}-fold cross-validation of {len(cases)} scans. "
        "No scan took part in the atlas that segmented it."
    )
    return Validation(description, settings, tuple(cases[n] for n in sorted(cases)))
