"""Builds an organ atlas from a labelled cohort."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ctatlas.imaging.algebra import serial_algebra
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.jobs.threads import thread_map
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.cohort import Cohort
from ctatlas.model.settings import DEFAULTS, OrganSettings
from ctatlas.model.structure import Structure
from ctatlas.model.volume import common_range
from ctatlas.organs.checks import check_labels
from ctatlas.organs.members import Candidate, read_candidates
from ctatlas.organs.template import build_template, choose_reference, probability_map
from ctatlas.organs.training import train_corrector


@serial_algebra()
def assemble(
    candidates: Sequence[Candidate],
    structures: Sequence[Structure],
    settings: OrganSettings,
    progress: Progress,
) -> OrganAtlas:
    """The atlas of subjects that have been read. Structures that none of them has are left out."""
    learns = settings.classifier == "learned"
    choosing, averaging, training = progress.split(1, 6, 40 if learns else 0)
    hu = common_range(*(candidate.hu for candidate in candidates))
    members = [
        c.member if c.hu == hu else replace(c.member, image=c.member.image.clipped(hu))
        for c in candidates
    ]
    reference = choose_reference(members, choosing)
    template, members = build_template(members, reference, settings, averaging)
    check_labels([candidate.subject for candidate in candidates], members)
    present = tuple(s for s in structures if any(s.name in member.masks for member in members))
    maps = thread_map(lambda s: (s.name, probability_map(members, s.name, template.grid)), present)
    atlas = OrganAtlas(settings, present, hu, template, dict(maps), tuple(members), reference.key)
    return replace(atlas, corrector=train_corrector(atlas, training)) if learns else atlas


def build_organ_atlas(
    cohort: Cohort, settings: OrganSettings = DEFAULTS, progress: Progress = SILENT
) -> OrganAtlas:
    """Build an atlas from one or more labelled scans."""
    reading, assembling = progress.split(1, 25)
    candidates = read_candidates(cohort, settings.spacing_mm, reading)
    return assemble(candidates, cohort.structures, settings, assembling)
