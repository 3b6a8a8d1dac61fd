"""The table of volumes and verdicts that comes with every result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Protocol, TypeVar

from ctatlas.files.images import stem
from ctatlas.files.tables import write_table
from ctatlas.model.structure import Structure
from ctatlas.model.verdict import Verdict
from ctatlas.studies.batches import Outcome
from ctatlas.studies.review import FAILED

Result = TypeVar("Result")

_COLUMNS = ("scan", "structure", "label", "volume_ml", "mean_hu", "verdict", "note")


class Measured(Protocol):
    """An organ or a bone."""

    @property
    def structure(self) -> Structure: ...
    @property
    def volume_ml(self) -> float: ...
    @property
    def mean_hu(self) -> float: ...
    @property
    def verdict(self) -> Verdict | None: ...


def write_volumes(
    path: Path,
    outcomes: Iterable[Outcome[Result]],
    parts: Callable[[Result], Iterable[Measured]],
    more: Sequence[str] = (),
) -> None:
    """A row for each of a result's `parts`, with any `more` of its attributes, or for its error."""
    rows: list[tuple[object, ...]] = []
    for outcome in outcomes:
        name = stem(outcome.output).removesuffix(".vtu")
        if outcome.result is None:
            rows.append((name, "", "", "", "", FAILED, outcome.error, *[""] * len(more)))
            continue
        for part in parts(outcome.result):
            found = part.volume_ml, part.mean_hu, *astuple(part.verdict or Verdict())
            rows.append((name, *astuple(part.structure), *found, *(getattr(part, m) for m in more)))
    write_table(path, (*_COLUMNS, *more), rows)
