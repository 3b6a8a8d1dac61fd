"""Runs one job on each of several scans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ctatlas.files.images import image_ending, stem
from ctatlas.jobs.progress import Progress
from ctatlas.model.cohort import distinct_names
from ctatlas.model.errors import InputError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    """What became of one scan: its output was written and there is a result, or an error."""

    scan: Path
    output: Path
    result: Result | None = None
    error: str = ""


def scan_names(scans: Sequence[Path]) -> list[str]:
    """The scans' own names; where these repeat, as `ct` does, with their folders' before them."""
    repeats = Counter(map(stem, scans))
    return distinct_names(
        [
            stem(s) if repeats[stem(s)] == 1 else f"{s.absolute().parent.name}_{stem(s)}"
            for s in scans
        ]
    )


def output_paths(scans: Sequence[Path], out: Path, ending: str) -> list[Path]:
    """`out` itself if it names a file for a single scan, or else a file in it for each scan."""
    typed = image_ending(out) or out.name.endswith(ending)
    if out.is_dir() or not (typed or (len(scans) == 1 and out.suffix)):
        return [out / (name + ending) for name in scan_names(scans)]
    if len(scans) > 1:
        raise InputError(f"{out} names one file, but there are {len(scans)} scans. Give a folder.")
    return [out]


def run_batch(
    job: Callable[[Path, Path, Progress], Result],
    scans: Sequence[Path],
    outputs: Sequence[Path],
    progress: Progress,
) -> list[Outcome[Result]]:
    """A scan that is refused does not stop the others. If all are, the batch is refused."""
    outcomes: list[Outcome[Result]] = []
    for scan, output, part in zip(scans, outputs, progress.split(*[1] * len(scans)), strict=True):
        try:
            outcomes.append(Outcome(scan, output, job(scan, output, part)))
        except InputError as error:
            message = str(error) if str(scan) in str(error) else f"{scan}: {error}"
            outcomes.append(Outcome(scan, output, error=message))
    if all(outcome.error for outcome in outcomes):
        raise InputError("\n".join(outcome.error for outcome in outcomes))
    return outcomes
