"""A table with a row for each subject and a column for each covariate."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctatlas.files.images import stem
from ctatlas.files.tables import read_table
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array

_SUBJECT_HEADINGS = ("subject", "subject id", "id", "name", "case", "patient", "patient id", "scan")
_UNKNOWN = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-", ".", "unknown"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MOST_GROUPS = 8


@dataclass(frozen=True, eq=False)
class Covariate:
    """One column, in the order of the subjects. A value that is not known is NaN."""

    name: str
    #: Numbers, or for groups each one's place in `groups`.
    values: Array
    groups: tuple[str, ...] = ()

    def columns(self) -> dict[str, Array]:
        """For a linear model: the numbers, or an indicator for each group but the first."""
        if not self.groups:
            return {self.name: self.values}
        first, *others = self.groups
        return {
            f"{self.name}: {group} against {first}": (self.values == n) + 0 * self.values
            for n, group in enumerate(others, 1)
        }

    def cell(self, subject: int) -> str | float:
        value = float(self.values[subject])
        return self.groups[int(value)] if self.groups and not math.isnan(value) else value


def _covariate(path: Path, name: str, cells: Sequence[str]) -> Covariate:
    cells = ["" if cell.casefold() in _UNKNOWN else cell for cell in cells]
    words = [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]
    if not any(cells):
        raise InputError(f"{path} has no value of {name} for any subject. Fill in that column.")
    if not words:
        return Covariate(name, np.array([float(c.replace(",", ".") or "nan") for c in cells]))
    spellings = {cell.casefold(): cell for cell in reversed(cells) if cell}
    if len(words) < sum(map(bool, cells)):
        raise InputError(
            f"{path} mixes numbers with text such as {words[0]!r} under {name}. Use numbers alone, "
            "or names of groups, and leave unknown values empty."
        )
    if not 1 < len(spellings) <= _MOST_GROUPS:
        raise InputError(
            f"{path} has {len(spellings)} different groups under {name}, such as {words[0]!r}. Use "
            f"2 to {_MOST_GROUPS} groups, or numbers without units."
        )
    keys = sorted(spellings)
    values = [keys.index(cell.casefold()) if cell else math.nan for cell in cells]
    return Covariate(name, np.array(values), tuple(spellings[key] for key in keys))


def _key(name: str) -> str:
    return stem(Path(name.replace("\\", "/"))).removesuffix(".vtu").casefold()


def read_covariates(
    path: Path, names: Sequence[str], subjects: Sequence[str]
) -> dict[str, Covariate]:
    """The named columns for the subjects, whom the table may also list by their file names."""
    columns = {name: (" ".join(name.casefold().replace("_", " ").split()),) for name in names}
    rows: dict[str, dict[str, str]] = {}
    table = read_table(path, {"subject": _SUBJECT_HEADINGS, **columns}, ["subject", *names])
    for line, row in table.items():
        if "subject" in row and rows.setdefault(_key(row["subject"]), row) != row:
            raise InputError(f"{path} lists {row['subject']} again in line {line}. Keep one row.")
    own = [rows.get(_key(subject), {}) for subject in subjects]
    if not any(own):
        raise InputError(
            f"{path} lists none of the subjects, such as {subjects[0]}. Use those names in its "
            "subject column."
        )
    return {name: _covariate(path, name, [row.get(name, "") for row in own]) for name in names}
