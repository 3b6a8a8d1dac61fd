"""Cross-validation and Park's experiments, from cohort files to a folder of results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ctatlas.files.atomic import check_output
from ctatlas.files.checkpoints import Checkpoints, resuming
from ctatlas.files.cohorts import read_cohort
from ctatlas.files.tables import write_table
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.cohort import Cohort, Subject
from ctatlas.model.settings import DEFAULTS, PARK_2003, OrganSettings
from ctatlas.studies import organ_report, park_report
from ctatlas.studies.organ_files import cohort_inputs
from ctatlas.studies.organ_validation import Validation, cross_validate
from ctatlas.studies.park_experiments import Experiments, run_experiments


@contextmanager
def _study(
    cohorts: Sequence[str | Path], cohort: Cohort, out: Path, files: Sequence[str]
) -> Iterator[Checkpoints]:
    """Check the outputs before a study, let it resume, and write the key to its names after it."""
    inputs = cohort_inputs(cohorts, cohort)
    for name in (*files, "report.html", "subjects.csv"):
        check_output(out / name, inputs)
    with resuming(out) as checkpoints:
        yield checkpoints
        # The report hides names that hold a DICOM identifier. This table says who is who.
        rows = ((s.name, s.local_name, str(s.scan.absolute())) for s in cohort.subjects)
        write_table(out / "subjects.csv", ("in report", "subject", "scan"), rows)


def validate_files(
    cohorts: Sequence[str | Path],
    out: str | Path,
    settings: OrganSettings = DEFAULTS,
    *,
    structures: Sequence[str] = (),
    aliases: str | Path | None = None,
    folds: int = 4,
    atlas_size: int | None = None,
    progress: Progress = SILENT,
) -> tuple[Validation, dict[Subject, str]]:
    """Cross-validate on the cohorts, and write the tables and the report into the folder `out`.

    Also returns why any subject was left out. An interrupted run resumes.
    """
    cohort, out = read_cohort(*cohorts, structures=structures, aliases=aliases), Path(out)
    left_out: dict[Subject, str] = {}
    with _study(cohorts, cohort, out, organ_report.FILES) as checkpoints:
        result = cross_validate(
            cohort,
            settings,
            folds=folds,
            atlas_size=atlas_size,
            progress=progress,
            leave_out=left_out.__setitem__,
            checkpoints=checkpoints,
        )
        organ_report.write_report(result, out)
    return result, left_out


def reproduce_files(
    cohorts: Sequence[str | Path],
    out: str | Path,
    settings: OrganSettings = PARK_2003,
    *,
    structures: Sequence[str] = (),
    aliases: str | Path | None = None,
    folds: int = 4,
    sample: str = "",
    progress: Progress = SILENT,
) -> tuple[Experiments, dict[Subject, str]]:
    """Write Park's Tables I to III and Figure 3 for the cohorts into the folder `out`.

    Also returns why any subject was left out. An interrupted run resumes.
    """
    cohort, out = read_cohort(*cohorts, structures=structures, aliases=aliases), Path(out)
    left_out: dict[Subject, str] = {}
    with _study(cohorts, cohort, out, park_report.FILES) as checkpoints:
        found = run_experiments(
            cohort,
            settings,
            folds=folds,
            sample=next((s.name for s in cohort.subjects if s.local_name == sample), sample),
            progress=progress,
            leave_out=left_out.__setitem__,
            checkpoints=checkpoints,
        )
        park_report.write_experiments(found, out)
    return found, left_out
