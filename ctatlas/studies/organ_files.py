"""Building and validating, from cohort files to output files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ctatlas.files.atlases import subjects_table
from ctatlas.files.atomic import check_output, staged
from ctatlas.files.cohorts import read_cohort
from ctatlas.files.organ_atlas import save_organ_atlas
from ctatlas.files.tables import write_table
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.cohort import Cohort, member_key
from ctatlas.model.settings import DEFAULTS, OrganSettings
from ctatlas.organs.build import build_organ_atlas
from ctatlas.studies.organ_report import write_report
from ctatlas.studies.organ_validation import Validation, cross_validate


def _inputs(cohorts: Sequence[str | Path], cohort: Cohort) -> list[Path]:
    listed = [path for c in map(Path, cohorts) for path in (c, c / "dataset.json")]
    labels = {outline.path for subject in cohort.subjects for outline in subject.outlines}
    return [*listed, *(subject.scan for subject in cohort.subjects), *labels]


def build_files(
    cohorts: Sequence[str | Path],
    out: str | Path,
    settings: OrganSettings = DEFAULTS,
    *,
    structures: Sequence[str] = (),
    progress: Progress = SILENT,
) -> OrganAtlas:
    """Build an atlas from the cohorts and save it.

    The atlas names no patient, so `<out>.subjects.csv` says which scan each member came from.
    """
    cohort, out = read_cohort(*cohorts, structures=structures), Path(out)
    table = subjects_table(out)
    for path in (out, table):
        check_output(path, _inputs(cohorts, cohort))
    atlas = build_organ_atlas(cohort, settings, progress)
    subjects = {member_key(n): subject for n, subject in enumerate(cohort.subjects)}
    rows = [(m.key, subjects[m.key].name, subjects[m.key].scan.absolute()) for m in atlas.members]
    with staged(out.parent) as scratch:
        save_organ_atlas(atlas, scratch / out.name)
        write_table(scratch / table.name, ["member", "subject", "scan"], rows)
    return atlas


def validate_files(
    cohorts: Sequence[str | Path],
    out: str | Path,
    settings: OrganSettings = DEFAULTS,
    *,
    structures: Sequence[str] = (),
    folds: int = 4,
    atlas_size: int | None = None,
    progress: Progress = SILENT,
) -> Validation:
    """Cross-validate on the cohorts, and write the tables and the report into the folder `out`."""
    cohort = read_cohort(*cohorts, structures=structures)
    for name in ("scores.csv", "summary.csv", "report.html"):
        check_output(Path(out) / name, _inputs(cohorts, cohort))
    result = cross_validate(cohort, settings, folds=folds, atlas_size=atlas_size, progress=progress)
    write_report(result, out)
    return result
