"""Lists the scans of a batch in the order in which to check them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ctatlas.files.atomic import staged
from ctatlas.files.images import stem
from ctatlas.files.privacy import public_names, scrubbed
from ctatlas.files.tables import write_table
from ctatlas.model.verdict import GOOD, STATES, Verdict
from ctatlas.studies.batches import Outcome
from ctatlas.studies.pages import render_page

FAILED = "failed"
_MOST_PICTURES = 20

VerdictsOf = Callable[[Any], Mapping[str, Verdict]]


class Check(NamedTuple):
    """One scan, with its worst verdict."""

    name: str
    state: str
    notes: tuple[str, ...]
    outcome: Outcome[Any]


def notes_on(verdicts: Mapping[str, Verdict]) -> tuple[str, tuple[str, ...]]:
    """The worst state, and a line for each structure that is not good, the worst first."""
    ranked = sorted(verdicts.items(), key=lambda item: -item[1].urgency)
    notes = tuple(f"{name}: {one.reason}" for name, one in ranked if one.state != GOOD)
    return (ranked[0][1].state if ranked else GOOD), notes


def check_first(outcomes: Sequence[Outcome[Any]], verdicts_of: VerdictsOf) -> list[Check]:
    """Failed scans, then the others by their worst verdict and by how many structures have one."""
    checks = []
    for outcome in outcomes:
        found = (
            (FAILED, (outcome.error,)) if outcome.error else notes_on(verdicts_of(outcome.result))
        )
        checks.append(Check(stem(outcome.output).removesuffix(".vtu"), *found, outcome))
    return sorted(checks, key=lambda c: (-(*STATES, FAILED).index(c.state), -len(c.notes)))


def write_review(folder: Path, outcomes: Sequence[Outcome[Any]], verdicts_of: VerdictsOf) -> None:
    """Write `review.csv`, and `review.html` with the overlays of the first scans to check.

    The page holds no DICOM identifier. The table says which name there stands for which scan.
    """
    checks = check_first(outcomes, verdicts_of)
    names = public_names([check.name for check in checks], [c.outcome.scan for c in checks])
    shown: list[Check] = []
    pictures: list[tuple[str, bytes]] = []
    for check, name in zip(checks, names, strict=True):
        notes = tuple(scrubbed(note, [check.outcome.scan]) for note in check.notes)
        shown.append(check._replace(name=name, notes=notes))
        if check.state not in (GOOD, FAILED) and len(pictures) < _MOST_PICTURES:
            pictures.append((name, (folder / f"{check.name}.overlay.png").read_bytes()))
    page = render_page("review.html", checks=shown, pictures=pictures, settings={})
    with staged(folder) as out:
        rows = (
            (c.name, c.state, ". ".join(c.notes), n) for c, n in zip(checks, names, strict=True)
        )
        write_table(out / "review.csv", ("scan", "verdict", "note", "name_in_report"), rows)
        (out / "review.html").write_text(page, encoding="utf-8")
