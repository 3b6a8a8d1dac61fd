"""Cohort statistics, from an atlas, meshes and a table to tables, maps and a page."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctatlas.bones.fit import MIRROR
from ctatlas.files.atlases import subjects_table
from ctatlas.files.atomic import check_output, staged
from ctatlas.files.bone_atlas import load_bone_atlas, load_history
from ctatlas.files.covariates import Covariate, read_covariates
from ctatlas.files.meshes import find_meshes, read_mesh
from ctatlas.files.tables import write_table
from ctatlas.imaging.algebra import serial_algebra
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.bone_atlas import MODE_KINDS, BoneAtlas, Iteration
from ctatlas.model.bone_settings import StatsSettings
from ctatlas.model.cohort import distinct_names
from ctatlas.model.errors import InputError
from ctatlas.model.grid import apply_affine
from ctatlas.model.verdict import REVIEW
from ctatlas.studies.bone_cohort import CohortStudy, Finding, Remoteness, Specimen
from ctatlas.studies.bone_files import read_subjects
from ctatlas.studies.bone_stats_page import stats_page
from ctatlas.studies.review import notes_on

STATS_DEFAULTS = StatsSettings()

#: A mesh with more of its vertices predicted would draw every effect towards the atlas.
_MOST_PREDICTED = 0.05
_TABLES = ("scores.csv", "distances.csv", "tests.csv", "report.html")


class EffectRow(NamedTuple):
    """One covariate's effect on one measure."""

    test: str
    measure: str
    subjects: int
    p_overall: float
    #: Corrected for all places.
    least_p: float
    #: Of the surface's vertices, or of the elements.
    significant_share: float
    map: str


@dataclass(frozen=True)
class CohortFacts:
    """What the statistics found."""

    subjects: int
    effects: list[EffectRow]
    distances: list[Remoteness]
    #: Who was left out of tests or needs a look, and why.
    notes: list[str]


def _own_subjects(atlas: BoneAtlas, last: Iteration, path: Path) -> dict[str, Specimen]:
    """Without the table beside the atlas, they go by their keys."""
    listed = read_subjects(path) if subjects_table(path).exists() else {}
    bones = [structure.name for structure in atlas.mesh.structures]
    return {
        key: Specimen(
            listed[key][0].name if key in listed else key,
            atlas.posed(points),
            last.densities.get(key),
            key if key in last.members else "",
            verdict=notes_on(dict(zip(bones, last.verdicts.get(key, ()), strict=False)))[0],
        )
        for key, points in {**last.members, **last.held_out}.items()
    }


def _specimen(atlas: BoneAtlas, last: Iteration, path: Path, name: str) -> Specimen:
    content = read_mesh(path)
    if not content.mesh.corresponds_to(atlas.mesh):
        raise InputError(f"{path} has other elements than the atlas. Fit this atlas to its scan.")
    mirrored = not np.array_equal(content.mesh.elements, atlas.mesh.elements)
    points = apply_affine(MIRROR, content.mesh.points_lps) if mirrored else content.mesh.points_lps
    same = (key for key, own in last.members.items() if np.abs(own[:99] - points[:99]).max() < 0.01)
    predicted = float(np.mean(content.on_points.get("predicted", 0)))
    return Specimen(
        name,
        atlas.posed(points),
        None if content.density is None else content.density.mean(axis=1),
        next(same, ""),
        f"{predicted:.0%} of it is predicted" * (predicted > _MOST_PREDICTED),
        notes_on(content.verdicts)[0] if content.verdicts else "",
    )


def _notes(subjects: Sequence[Specimen], covariates: Sequence[Covariate]) -> list[str]:
    groups = {"Their fits are marked for review": [s for s in subjects if s.verdict == REVIEW]}
    for covariate in covariates:
        unknown = [s for s, x in zip(subjects, covariate.values, strict=True) if np.isnan(x)]
        groups[f"Left out of tests with {covariate.name}, for which they have no value"] = unknown
    notes = [f"{why}: {', '.join(s.name for s in who)}." for why, who in groups.items() if who]
    return notes + [f"{s.name} is left out of tests: {s.unfit}." for s in subjects if s.unfit]


def _write_scores(path: Path, study: CohortStudy, covariates: Sequence[Covariate]) -> None:
    counts = {kind: len(study.atlas.mode_shares(kind)) for kind in MODE_KINDS}
    modes = [f"{kind}_{n}" for kind, count in counts.items() for n in range(1, count + 1)]
    rows = []
    for n, one in enumerate(study.subjects):
        scores = study.atlas.scores(one.points_lps, one.mean_hu)
        weights = np.concatenate([scores.get(k, np.full(c, np.nan)) for k, c in counts.items()])
        rows.append([one.name, *weights.tolist(), *(c.cell(n) for c in covariates), n + 1])
    write_table(path, ["subject", *modes, *(c.name for c in covariates), "number"], rows)


def _file_names(names: Sequence[str], ending: str) -> list[str]:
    plain = [re.sub(r"[^\w.-]+", "_", name).strip("_.")[:80] or "column" for name in names]
    return [name + ending for name in distinct_names(plain)]


def _rows(finding: Finding, file: str, alpha: float) -> list[EffectRow]:
    return [
        EffectRow(
            finding.name,
            measure,
            finding.subjects[measure],
            effect.p_overall,
            float(effect.p.min()),
            float(np.mean(effect.p <= alpha)),
            file,
        )
        for measure, effect in finding.effects.items()
    ]


def _study(atlas: Path, meshes: Sequence[Path], progress: Progress) -> CohortStudy:
    loaded, history = load_bone_atlas(atlas), load_history(atlas)
    if not history:
        raise InputError(f"{atlas} was saved without its subjects. Build it with `bones build`.")
    own, last = _own_subjects(loaded, history[-1], atlas), history[-1]
    named = list(zip(meshes, distinct_names([path.stem for path in meshes]), strict=True))
    subjects = progress.map(lambda pair: _specimen(loaded, last, *pair), named, "Reading meshes")
    members = {key: one for key, one in own.items() if one.member}
    return CohortStudy(loaded, subjects or list(own.values()), members)


@serial_algebra()
def stats_files(
    atlas: str | Path,
    out: str | Path,
    settings: StatsSettings = STATS_DEFAULTS,
    *,
    meshes: Sequence[str | Path] = (),
    table: str | Path | None = None,
    test: Sequence[str] = (),
    adjust: Sequence[str] = (),
    subjects: Sequence[str] = (),
    progress: Progress = SILENT,
) -> CohortFacts:
    """Score the atlas's subjects, or else the `meshes`, and write the results into a folder.

    Each column `test` of the `table` is tested against shape and density, with those in `adjust`
    held constant. The named `subjects` get a map of where they differ from the population.
    """
    out, paths = Path(out), find_meshes(meshes)
    check_output(out, folder=True)
    if bool(table) != bool(test) or (adjust and not test):
        raise InputError("A test needs both --table and the columns to --test. Give both.")
    reading, testing, drawing = progress.split(1, 3 * len(test), 1)
    study = _study(Path(atlas), paths, reading)
    by_name, columns = {one.name: one for one in study.subjects}, [*dict.fromkeys([*test, *adjust])]
    if unknown := [name for name in subjects if name not in by_name]:
        raise InputError(
            f"There is no subject {unknown[0]}. Use a name like {next(iter(by_name))}."
        )
    covariates = read_covariates(Path(table), columns, list(by_name)) if table else {}
    adjusted, tested = [covariates[name] for name in adjust], [*dict.fromkeys(test)]
    found = testing.map(
        lambda name: list(study.findings(covariates[name], adjusted, settings)), tested, "Permuting"
    )
    findings = [finding for part in found for finding in part]
    files = _file_names([finding.name for finding in findings], ".effect.vtu")
    shown = dict(zip(_file_names(subjects, ".deviation.vtu"), subjects, strict=True))
    for name in (*_TABLES, *files, *shown):
        check_output(out / name, [Path(atlas), Path(table or atlas), *paths])
    drawing.report(0, "Drawing")
    rows = [
        row for pair in zip(findings, files, strict=True) for row in _rows(*pair, settings.alpha)
    ]
    notes = _notes(study.subjects, list(covariates.values()))
    facts = CohortFacts(len(by_name), rows, list(study.remoteness()), notes)
    with staged(out) as scratch:
        _write_scores(scratch / "scores.csv", study, list(covariates.values()))
        write_table(scratch / "distances.csv", Remoteness._fields, facts.distances)
        write_table(scratch / "tests.csv", EffectRow._fields, rows)
        for finding, file in zip(findings, files, strict=True):
            study.effect_map(finding).write(scratch / file)
        for file, name in shown.items():
            study.deviation_map(by_name[name]).write(scratch / file)
        colouring = [covariates[name] for name in tested]
        # File names are often patient IDs, so the page knows subjects only by number.
        numbered = [replace(one, name=f"no. {n}") for n, one in enumerate(study.subjects, 1)]
        page = stats_page(
            *(study, colouring, findings, settings),
            facts=facts,
            adjusted=adjust,
            notes=_notes(numbered, list(covariates.values())),
            numbers={name: one.name for name, one in zip(by_name, numbered, strict=True)},
        )
        (scratch / "report.html").write_text(page, encoding="utf-8")
    return facts
