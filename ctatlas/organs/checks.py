"""Finds subjects whose labels contradict the rest, before they can spoil an atlas."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ctatlas.model.atlas import Member
from ctatlas.model.cohort import Subject
from ctatlas.model.grid import Array
from ctatlas.model.structure import other_side, structure_key
from ctatlas.organs.template import in_template

#: Registration never leaves the same structure of two subjects this far apart at its nearest.
_APART_MM = 25.0


def _swapped_sides(subject: Subject, places: dict[str, Array]) -> str:
    """In LPS the patient's left has the larger x."""
    by_key = {structure_key(name): points for name, points in places.items()}
    for key, left in by_key.items():
        right = by_key.get(other_side(key)) if key.startswith("left ") else None
        if right is not None and left[:, 0].mean() < right[:, 0].mean() - _APART_MM:
            return (
                f"{subject.outlines[0].path} has the {key} on the right of {subject.name}: the "
                "sides are swapped or the file is mirrored. Correct its names or orientation."
            )
    return ""


def _touch(first: Array, second: Array) -> bool:
    some, others = (points[:: len(points) // 200 + 1] for points in (first, second))
    return bool(np.linalg.norm(some[:, None] - others, axis=2).min() < _APART_MM)


def _misplaced(subject: Subject, own: dict[str, Array], rest: Sequence[dict[str, Array]]) -> str:
    for name, points in own.items():
        others = [other[name] for other in rest if other is not own and name in other][:9]
        agreed = len(others) < 2 or _touch(others[0], others[1])
        if others and agreed and not any(_touch(points, other) for other in others):
            path = next(outline.path for outline in subject.outlines if outline.name == name)
            return (
                f"{path} has {name} far from where the other subjects have it. Check that the "
                f"labels of {subject.name} fit its scan and use the cohort's label values."
            )
    return ""


def label_faults(subjects: Sequence[Subject], members: Sequence[Member]) -> dict[Subject, str]:
    """What is wrong with any subject, by where its structures land in the template.

    The members are the subjects' own, in order, and then any that are known to be sound.
    """
    places = [{name: in_template(member, name) for name in member.masks} for member in members]
    pairs = list(zip(subjects, places, strict=False))
    swapped = {subject: fault for subject, own in pairs if (fault := _swapped_sides(subject, own))}
    return swapped or {s: fault for s, own in pairs if (fault := _misplaced(s, own, places))}
