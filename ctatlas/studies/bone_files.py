"""Meshing and building a bone atlas, from input files to output files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ctatlas.bones.bootstrap import TEMPLATE_KEY, build_bone_atlas
from ctatlas.bones.mesher import mesh_bones
from ctatlas.bones.subjects import BoneSubject, finished
from ctatlas.files.atlases import subjects_table
from ctatlas.files.atomic import check_ending, check_output, staged
from ctatlas.files.bone_atlas import save_bone_atlas
from ctatlas.files.bone_labels import read_bones, read_regions
from ctatlas.files.checkpoints import resuming
from ctatlas.files.landmarks import read_landmarks
from ctatlas.files.meshes import write_mesh
from ctatlas.files.scans import read_scan
from ctatlas.files.tables import read_table, write_table
from ctatlas.imaging.algebra import serial_algebra
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.bone_atlas import Assessment, BoneAtlas, Iteration
from ctatlas.model.cohort import member_key
from ctatlas.model.grid import Array
from ctatlas.model.settings import BONE_DEFAULTS, BoneSettings
from ctatlas.model.verdict import GOOD
from ctatlas.studies.bone_batch import Extras, MeshFacts, write_fit
from ctatlas.studies.bone_inputs import cohort_of
from ctatlas.studies.review import FAILED, notes_on

SUBJECT_COLUMNS = ("member", "subject", "scan", "role", "fitted to", "mirrored", "verdict", "note")


@dataclass(frozen=True)
class BuildFacts:
    """What a build has to say about its subjects, by their names."""

    #: Why each was kept out.
    failures: dict[str, str]
    #: The worst verdict of each subject that was kept but is not good, and why.
    flagged: dict[str, tuple[str, str]]


def mesh_file(
    labels: str | Path,
    out: str | Path,
    *,
    structures: Sequence[str] = (),
    elements: int = BONE_DEFAULTS.elements,
    progress: Progress = SILENT,
) -> MeshFacts:
    """Mesh the bones of a label file or a folder of masks, and write a `.vtu` file."""
    check_ending(Path(out), ".vtu")
    check_output(Path(out))
    mesh = mesh_bones(read_bones(labels, structures), elements, progress)
    write_mesh(mesh, out)
    return MeshFacts.of(mesh)


def _write_meshes(
    atlas: BoneAtlas,
    last: Iteration,
    keyed: dict[str, BoneSubject],
    folder: Path,
    progress: Progress,
) -> None:
    shapes = {**last.members, **last.held_out}

    def write(task: tuple[BoneSubject, Array, Assessment]) -> None:
        subject, points, assessment = task
        scan, path = read_scan(subject.scan), folder / f"{subject.name}.vtu"
        extras = Extras(landmarks=Path("mrk.json") if atlas.anchors.names else None).beside(path)
        fit = finished(atlas, scan, points, assessment, mirrored=subject.mirrored)
        write_fit(fit, scan, path, extras)

    tasks = [(keyed[key], points, last.assessments[key]) for key, points in shapes.items()]
    with serial_algebra():
        progress.spread(write, tasks, "Writing meshes")


def _verdict(atlas: BoneAtlas, last: Iteration, key: str) -> tuple[str, str]:
    if key in last.failures:
        return FAILED, last.errors.get(key, last.failures[key]).removesuffix(".")
    if key not in last.verdicts:
        return "", "it is not one of the seeds, and there was no further iteration"
    names = (structure.name for structure in atlas.mesh.structures)
    state, notes = notes_on(dict(zip(names, last.verdicts[key], strict=True)))
    return state, ". ".join(notes)


def _row(key: str, subject: BoneSubject, verdict: tuple[str, str]) -> tuple[object, ...]:
    return (
        key,
        subject.name,
        subject.scan.absolute(),
        "held out" if subject.held_out else "member",
        "labels" if subject.labels else "image",
        "yes" if subject.mirrored else "no",
        *verdict,
    )


def read_subjects(atlas: Path) -> dict[str, tuple[BoneSubject, bool]]:
    """By key, from the table beside an atlas: each subject, and whether it had labels."""
    columns = {column: (column,) for column in SUBJECT_COLUMNS}
    return {
        row.get("member", ""): (
            BoneSubject(
                row.get("subject", ""),
                Path(row.get("scan", "")),
                mirrored=row.get("mirrored") == "yes",
                held_out=row.get("role") == "held out",
            ),
            row.get("fitted to") != "image",
        )
        for row in read_table(subjects_table(atlas), columns, SUBJECT_COLUMNS).values()
    }


def build_bone_files(
    scans: Sequence[str | Path],
    template: str | Path,
    labels: str | Path,
    out: str | Path,
    settings: BoneSettings = BONE_DEFAULTS,
    *,
    structures: Sequence[str] = (),
    landmarks: str | Path | None = None,
    patches: str | Path | None = None,
    hold_out: int = 0,
    subject_labels: str | Path | None = None,
    mirror: Sequence[str | Path] = (),
    meshes: str | Path | None = None,
    progress: Progress = SILENT,
) -> BuildFacts:
    """Build an atlas from the labelled template and the scans, and save it.

    `hold_out` scans, drawn at random, stay out of the statistics. Scans with labels in the folder
    `subject_labels` are fitted to those. `mirror` are scans of the other side. `meshes` is a folder
    for every subject's mesh. `patches` are labels over parts of the template's surface. A build
    that was interrupted resumes.
    """
    out = Path(out)
    first, *subjects = cohort_of(Path(template), scans, mirror, subject_labels, hold_out)
    inputs = [
        *(Path(p) for p in (labels, landmarks, patches, *scans, *mirror) if p),
        *(s.scan for s in (first, *subjects)),
    ]
    for path in (out, subjects_table(out)):
        check_output(path, inputs)
    for subject in (first, *subjects):
        for ending in (".vtu", ".mrk.json") if meshes else ():
            check_output(Path(meshes or "") / (subject.name + ending), inputs)
    points, masks = (
        landmarks and read_landmarks(landmarks),
        read_bones(labels, structures, Path(template)),
    )
    building, writing = progress.split(3 * (settings.iterations + 1), 1 if meshes else 0)
    keyed = {TEMPLATE_KEY: replace(first, labels=Path(labels))}
    keyed |= {member_key(n): subject for n, subject in enumerate(subjects)}
    marked, scan = read_regions(patches, Path(template)) if patches else {}, read_scan(template)
    with resuming(out) as checkpoints:
        atlas, history = build_bone_atlas(
            scan,
            masks,
            subjects,
            settings,
            landmarks=points or None,
            patches=marked,
            checkpoints=checkpoints,
            progress=building,
        )
        verdicts = {key: _verdict(atlas, history[-1], key) for key in keyed}
        with staged(out.parent) as scratch:
            save_bone_atlas(atlas, scratch / out.name, history)
            rows = (_row(key, subject, verdicts[key]) for key, subject in keyed.items())
            write_table(subjects_table(scratch / out.name), SUBJECT_COLUMNS, rows)
        if meshes:
            _write_meshes(atlas, history[-1], keyed, Path(meshes), writing)
    return BuildFacts(
        {keyed[key].name: note for key, (state, note) in verdicts.items() if state == FAILED},
        {keyed[key].name: one for key, one in verdicts.items() if one[0] not in (GOOD, FAILED, "")},
    )
