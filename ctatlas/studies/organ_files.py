"""Building, growing and exporting an organ atlas, from files to files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ctatlas.files.atlases import subjects_table
from ctatlas.files.atomic import check_output, staged
from ctatlas.files.checkpoints import resuming
from ctatlas.files.cohorts import read_cohort
from ctatlas.files.control_points import points_files, read_control_points
from ctatlas.files.landmarks import write_landmarks
from ctatlas.files.organ_atlas import load_organ_atlas, save_organ_atlas
from ctatlas.files.tables import read_table, write_table
from ctatlas.imaging.resample import map_points
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.cohort import Cohort, Subject, member_key
from ctatlas.model.errors import InputError
from ctatlas.model.mesh import Landmarks
from ctatlas.model.settings import DEFAULTS, OrganSettings
from ctatlas.organs.build import build_organ_atlas
from ctatlas.organs.growth import add_subjects
from ctatlas.organs.sharing import shareable
from ctatlas.organs.steering import Steering

_COLUMNS = ("member", "subject", "scan")


@dataclass(frozen=True)
class Built:
    """An atlas that was saved, and why any subject is not in it."""

    atlas: OrganAtlas
    left_out: Mapping[Subject, str] = field(default_factory=dict)


def cohort_inputs(cohorts: Sequence[str | Path], cohort: Cohort) -> list[Path]:
    """The files that no output may replace."""
    listed = [path for c in map(Path, cohorts) for path in (c, c / "dataset.json")]
    labels = {outline.path for subject in cohort.subjects for outline in subject.outlines}
    return [*listed, *(subject.scan for subject in cohort.subjects), *labels]


def _save(atlas: OrganAtlas, out: Path, rows: Mapping[str, tuple[str, str]]) -> None:
    with staged(out.parent) as scratch:
        save_organ_atlas(atlas, scratch / out.name)
        known = ((m.key, *rows.get(m.key, ("", ""))) for m in atlas.members)
        write_table(subjects_table(scratch / out.name), _COLUMNS, known)


def _points_name(subject: str) -> str:
    """A table may call a subject anything, but its file stays in the folder."""
    return re.sub(r'[/\\:*?"<>|]', "_", subject) + ".mrk.json"


def _rows(subjects: Mapping[str, Subject]) -> dict[str, tuple[str, str]]:
    return {
        key: (subject.local_name, str(subject.scan.absolute())) for key, subject in subjects.items()
    }


def build_files(
    cohorts: Sequence[str | Path],
    out: str | Path,
    settings: OrganSettings = DEFAULTS,
    *,
    structures: Sequence[str] = (),
    aliases: str | Path | None = None,
    reference: str = "",
    control_points: str | Path | None = None,
    points: str | Path | None = None,
    points_out: str | Path | None = None,
    progress: Progress = SILENT,
) -> Built:
    """Build an atlas from the cohorts and save it. An interrupted build resumes.

    The atlas names no patient, so `<out>.subjects.csv` says which scan each member came from.
    `control_points` is a markups file on the subject named by `reference`. `points` and
    `points_out` are folders of markups files that are named like the subjects.
    """
    cohort, out = read_cohort(*cohorts, structures=structures, aliases=aliases), Path(out)
    names = [subject.local_name for subject in cohort.subjects]
    given = points_files(Path(points), names) if points else {}
    controls = [Path(control_points)] if control_points else []
    outputs = [Path(points_out) / _points_name(name) for name in names] if points_out else []
    inputs = [*cohort_inputs(cohorts, cohort), *given.values(), *controls]
    for path in (out, subjects_table(out), *outputs):
        check_output(path, inputs)
    if reference and reference not in names:
        raise InputError(f"There is no subject {reference!r}. Choose from: {', '.join(names)}.")
    steering = Steering(
        reference,
        next(map(read_control_points, controls), None),
        {name: read_control_points(path) for name, path in given.items()},
    )
    subjects = {member_key(n): subject for n, subject in enumerate(cohort.subjects)}
    left_out: dict[Subject, str] = {}
    with resuming(out) as checkpoints:
        atlas = build_organ_atlas(
            cohort,
            settings,
            progress,
            steering=steering,
            leave_out=left_out.__setitem__,
            checkpoints=checkpoints,
        )
        _save(atlas, out, _rows(subjects))
    paths = dict(zip(subjects, outputs, strict=False))
    for member in atlas.members if points_out else ():
        found = map_points(member.from_template, atlas.control_points.points_lps)
        write_landmarks(Landmarks(atlas.control_points.names, found), paths[member.key])
    return Built(atlas, left_out)


def add_files(
    atlas: str | Path,
    cohorts: Sequence[str | Path],
    out: str | Path | None = None,
    *,
    aliases: str | Path | None = None,
    retrain: bool = False,
    progress: Progress = SILENT,
) -> Built:
    """Take the cohorts' scans into an atlas file, in place or as `out`: see `add_subjects`."""
    cohort, out, rows = read_cohort(*cohorts, aliases=aliases), Path(out or atlas), {}
    for path in (out, subjects_table(out)):
        check_output(path, cohort_inputs(cohorts, cohort))
    if (table := subjects_table(Path(atlas))).exists():
        listed = read_table(table, {column: (column,) for column in _COLUMNS}, _COLUMNS).values()
        rows = {r.get("member", ""): (r.get("subject", ""), r.get("scan", "")) for r in listed}
    left_out: dict[Subject, str] = {}
    grown, added = add_subjects(
        load_organ_atlas(atlas), cohort, progress, retrain=retrain, leave_out=left_out.__setitem__
    )
    _save(grown, out, rows | _rows(added))
    return Built(grown, left_out)


def export_file(atlas: str | Path, out: str | Path, progress: Progress = SILENT) -> OrganAtlas:
    """Write an atlas for sharing, which holds no member: see `shareable`."""
    check_output(Path(out), [Path(atlas), subjects_table(Path(atlas))])
    loaded = load_organ_atlas(atlas)
    try:
        shared = shareable(loaded, progress) if loaded.members else loaded
    except InputError as error:
        raise InputError(f"{atlas}: {error}") from error
    save_organ_atlas(shared, out)
    return shared
