"""Runs one job on each of several scans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ctatlas.files.checkpoints import NO_CHECKPOINTS, Checkpoints, fingerprint
from ctatlas.files.control_points import points_files
from ctatlas.files.images import image_ending, stem
from ctatlas.files.results import result_ending
from ctatlas.files.scans import read_scan, scan_files
from ctatlas.jobs.progress import Progress
from ctatlas.model.cohort import distinct_names
from ctatlas.model.errors import InputError
from ctatlas.model.volume import Volume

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


def points_for(scans: Sequence[Path], given: str | Path | None) -> dict[Path, Path]:
    """By scan, its markups in the folder `given`. For a single scan that may be the file itself."""
    if given is None:
        return {}
    if len(scans) == 1 and not Path(given).is_dir():
        return {scans[0]: Path(given)}
    named = dict(zip(scan_names(scans), scans, strict=True))
    return {named[name]: path for name, path in points_files(Path(given), list(named)).items()}


def output_paths(scans: Sequence[Path], out: Path, ending: str) -> list[Path]:
    """`out` itself if it names a file for a single scan, or else a file in it for each scan."""
    typed = image_ending(out) or result_ending(out) or out.name.endswith(ending)
    if out.is_dir() or not (typed or (len(scans) == 1 and out.suffix)):
        return [out / (name + ending) for name in scan_names(scans)]
    if len(scans) > 1:
        raise InputError(f"{out} names one file, but there are {len(scans)} scans. Give a folder.")
    return [out]


def run_each(
    job: Callable[[Path, Path, Progress], Result],
    inputs: Sequence[Path],
    outputs: Sequence[Path],
    progress: Progress,
) -> list[Outcome[Result]]:
    """An input that is refused does not stop the others. If all are, the batch is refused."""

    def attempt(task: tuple[Path, Path], part: Progress) -> tuple[Result | None, str]:
        try:
            return job(*task, part), ""
        except InputError as error:
            return None, str(error) if str(task[0]) in str(error) else f"{task[0]}: {error}"

    tasks = list(zip(inputs, outputs, strict=True))
    ends = progress.each(attempt, tasks, "Working through the batch")
    outcomes = [Outcome(*task, *end) for task, end in zip(tasks, ends, strict=True)]
    if all(outcome.error for outcome in outcomes):
        raise InputError("\n".join(outcome.error for outcome in outcomes))
    return outcomes


def _written(output: Path) -> dict[str, Path]:
    """The output and the files named after it."""
    name = stem(output).partition(".")[0] + "."
    return {p.name: p for p in sorted(output.parent.iterdir()) if p.name.startswith(name)}


def run_scans(
    job: Callable[[Path, Volume, Path, Progress], Result],
    scans: Sequence[Path],
    outputs: Sequence[Path],
    depends_on: object,
    progress: Progress,
) -> list[Outcome[Result]]:
    """Read each scan and call `job(path, scan, output, progress)`.

    A scan that is refused does not stop the others. If all are, the batch is refused. Until a
    batch has ended without an error, running it again skips each scan whose outputs are as they
    were written, from the same voxels and the same `depends_on`.
    """
    checkpoints, shared = NO_CHECKPOINTS, ""
    if len(scans) > 1:
        checkpoints, shared = (
            Checkpoints(outputs[0].parent / ".ctatlas-resume"),
            fingerprint(depends_on),
        )

    def run(path: Path, output: Path, part: Progress) -> Result:
        reading, working = part.split(1, 10)
        reading.report(0, "Reading the scan")
        scan = read_scan(path)
        inputs = shared, scan_files(path) if checkpoints.folder else (), scan, output.name
        return checkpoints.kept(
            lambda: job(path, scan, output, working), *inputs, still=lambda: _written(output)
        )

    outcomes = run_each(run, scans, outputs, progress)
    if not any(outcome.error for outcome in outcomes):
        checkpoints.clear()
    return outcomes
