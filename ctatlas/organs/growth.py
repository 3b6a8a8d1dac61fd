"""Takes more labelled scans into an atlas, without redoing the work on its members."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctatlas.imaging.algebra import serial_algebra
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.atlas import Member, OrganAtlas
from ctatlas.model.cohort import Cohort, Subject, member_key
from ctatlas.model.errors import InputError
from ctatlas.model.volume import HuRange, Volume, common_range
from ctatlas.organs.checks import label_faults
from ctatlas.organs.choosing import with_thumbnails
from ctatlas.organs.locate import locate
from ctatlas.organs.members import Candidate, LeaveOut, read_candidates, refuse, without_faulty
from ctatlas.organs.template import probability_maps
from ctatlas.organs.training import trained

_LOG = logging.getLogger(__name__)


def _in_its_names(atlas: OrganAtlas, cohort: Cohort) -> Cohort:
    known = {structure.key: structure.name for structure in atlas.structures}
    names = {s.name: known[s.key] for s in cohort.structures if s.key in known}
    if not names:
        raise InputError(
            f"{cohort.subjects[0].scan} is labelled for none of the atlas's structures. Name its "
            f"labels {', '.join(known.values())}."
        )
    for structure in (s for s in cohort.structures if s.name not in names):
        _LOG.warning("Left out %s: a new structure needs a new build.", structure.name)
    subjects = (
        replace(s, outlines=tuple(replace(o, name=names[o.name]) for o in s.outlines))
        for s in cohort.only(list(names)).subjects
    )
    return Cohort(tuple(subjects), tuple(s for s in atlas.structures if s.name in names.values()))


def _same_scan(first: Volume, second: Volume, hu: HuRange) -> bool:
    """Two crops of one scan agree wherever they overlap, up to how they were clipped."""
    a, b = first.around(second.grid.corners_lps()), second.around(first.grid.corners_lps())
    if a.array.size < first.array.size / 4 or not a.grid.matches(b.grid):
        return False
    return bool(np.abs(a.clipped(hu).array - b.clipped(hu).array).mean() < 2)


def _placed(atlas: OrganAtlas, candidate: Candidate) -> Candidate | str:
    try:
        transform = locate(atlas, candidate.member.image).from_template
    except InputError as error:
        return f"{candidate.subject.scan}: {error}"
    return replace(candidate, member=replace(candidate.member, from_template=transform))


def _joined(
    members: Sequence[Member], new: Sequence[Candidate], hu: HuRange
) -> tuple[list[Member], dict[str, Subject]]:
    """A scan that is there already keeps its key and the structures that it does not bring."""
    joined, sources = {member.key: member for member in members}, {}
    free = (key for key in map(member_key, itertools.count(len(members))) if key not in joined)
    for candidate in new:
        member = candidate.member
        if old := next((m for m in members if _same_scan(m.image, member.image, hu)), None):
            _LOG.info(
                "%s is in the atlas already: its labels are replaced.", candidate.subject.name
            )
            longer = max(old, member, key=lambda m: m.image.array.size)
            member = replace(longer, key=old.key, masks={**old.masks, **member.masks})
        else:
            member = replace(member, key=next(free))
        joined[member.key], sources[member.key] = member, candidate.subject
    return list(joined.values()), sources


@serial_algebra()
def add_subjects(
    atlas: OrganAtlas,
    cohort: Cohort,
    progress: Progress = SILENT,
    *,
    retrain: bool = False,
    leave_out: LeaveOut = refuse,
) -> tuple[OrganAtlas, dict[str, Subject]]:
    """The atlas with the cohort's subjects as members, and those subjects by their keys.

    They vote and count in the probability maps at once. The template stays as it is, and so do the
    learned correction and the verdicts' norms unless `retrain` is set.
    """
    if not atlas.members:
        raise InputError("An atlas for sharing has no members. Add to the atlas that it came from.")
    reading, placing, training = progress.split(1, 3, 20 if retrain else 1)
    named = _in_its_names(atlas, cohort)
    read = read_candidates(named, atlas.settings.spacing_mm, reading, leave_out)
    placed = placing.map(lambda candidate: _placed(atlas, candidate), read, "Registering")
    faults = {c.subject: p for c, p in zip(read, placed, strict=True) if isinstance(p, str)}
    new = without_faulty([p for p in placed if isinstance(p, Candidate)], faults, leave_out)
    faults = label_faults([c.subject for c in new], [*(c.member for c in new), *atlas.members])
    new = without_faulty(new, faults, leave_out)
    hu = common_range(atlas.hu, *(candidate.hu for candidate in new))
    if hu != atlas.hu:
        _LOG.warning("A new scan is clipped, so the whole atlas now shows %g to %g HU.", *hu)
    members, sources = _joined(atlas.members, new, hu)
    grown = replace(
        atlas,
        hu=hu,
        template=atlas.template.clipped(hu),
        members=tuple(replace(m, image=m.image.clipped(hu)) for m in members),
        probabilities=probability_maps(members, atlas.template.grid),
    )
    grown = with_thumbnails(grown)
    return trained(grown, training) if retrain else grown, sources
