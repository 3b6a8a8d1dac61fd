"""Fits a bone atlas to scan files and writes the results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ctatlas.bones.appearance import voxel_mm
from ctatlas.bones.fit import Fitter
from ctatlas.bones.inside import mesh_labels
from ctatlas.bones.quality import least_angle_degrees
from ctatlas.bones.subjects import BoneSubject, fit_bones
from ctatlas.files.atomic import check_ending, check_output, staged
from ctatlas.files.bone_atlas import load_bone_atlas
from ctatlas.files.bone_labels import read_regions
from ctatlas.files.images import check_writable
from ctatlas.files.labels import write_labels
from ctatlas.files.landmarks import read_landmarks, write_landmarks
from ctatlas.files.meshes import MeshFile, write_surface
from ctatlas.files.scans import find_scans
from ctatlas.files.tables import write_table
from ctatlas.imaging.algebra import serial_algebra
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.bone_atlas import Assessment, BoneFit
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array
from ctatlas.model.mesh import TetMesh
from ctatlas.model.structure import Structure
from ctatlas.model.verdict import Verdict
from ctatlas.model.volume import Volume
from ctatlas.studies.batches import Outcome, output_paths, points_for, run_scans
from ctatlas.studies.bone_inputs import named_like
from ctatlas.studies.overlay import overlay_png
from ctatlas.studies.review import write_review
from ctatlas.studies.volumes import write_volumes


@dataclass(frozen=True)
class Extras:
    """More files to write for a fit. In an output folder, each name follows the scan's."""

    labels: Path | None = None
    surface: Path | None = None
    weights: Path | None = None
    landmarks: Path | None = None

    def beside(self, mesh: Path) -> Extras:
        named = {
            key: path and mesh.with_suffix(f".{path.name}") for key, path in asdict(self).items()
        }
        return Extras(**named)


@dataclass(frozen=True)
class BoneFacts:
    """One bone of a mesh."""

    structure: Structure
    volume_ml: float
    #: NaN without density.
    mean_hu: float
    #: Only a fit has one.
    verdict: Verdict | None
    #: Of its volume.
    predicted_share: float


@dataclass(frozen=True)
class MeshFacts:
    """What is worth knowing about a mesh that was written."""

    vertices: int
    elements: int
    least_angle_degrees: float
    bones: tuple[BoneFacts, ...]

    @classmethod
    def of(
        cls, mesh: TetMesh, density: Array | None = None, assessment: Assessment | None = None
    ) -> MeshFacts:
        volumes = mesh.volumes_ml()
        hu = np.full(len(volumes), math.nan) if density is None else density.mean(axis=1)
        predicted = assessment.predicted[mesh.elements].mean(axis=1) if assessment else 0 * volumes
        bones = []
        for n, structure in enumerate(mesh.structures):
            own = volumes * (mesh.bones == structure.value)
            mean_hu, share = (float(np.average(part, weights=own)) for part in (hu, predicted))
            verdict = assessment.verdicts[n] if assessment else None
            bones.append(BoneFacts(structure, float(own.sum()), mean_hu, verdict, share))
        return cls(len(mesh.points_lps), len(volumes), least_angle_degrees(mesh), tuple(bones))

    def verdicts(self) -> Mapping[str, Verdict]:
        return {bone.structure.name: bone.verdict for bone in self.bones if bone.verdict}


def _write_volumes(path: Path, outcomes: Sequence[Outcome[MeshFacts]]) -> None:
    write_volumes(path, outcomes, lambda facts: facts.bones, ["predicted_share"])


def _overlay(fit: BoneFit, scan: Volume, labels: Volume) -> bytes:
    """Places to review are drawn as one more structure, which also brings a slice through them."""
    mesh, shown, top = fit.mesh, fit.mesh.structures, int(fit.mesh.bones.max())
    doubted = (fit.assessment.doubt > 1)[mesh.elements].any(axis=1)
    hidden = fit.assessment.predicted[mesh.elements].any(axis=1)
    if doubted.any() or hidden.any():
        marks = {Structure("predicted", top + 1): hidden, Structure("to review", top + 2): doubted}
        values = np.select(list(marks.values()), [mark.value for mark in marks], mesh.bones)
        shown = (*shown, *(mark for mark, where in marks.items() if where.any()))
        labels = mesh_labels(TetMesh(mesh.points_lps, mesh.elements, values, shown), scan.grid)
    return overlay_png(scan, labels, shown, window_hu=(-150, min(scan.array.max(), 900)))


def write_fit(
    fit: BoneFit,
    scan: Volume,
    path: str | Path,
    extras: Extras | None = None,
    *,
    like: Path | None = None,
) -> MeshFacts:
    """Write the mesh to `path`, beside it an overlay and a table of verdicts, and any extras.

    `like` is the scan's file, whose header a label map follows.
    """
    path, extras, judged = Path(path), extras or Extras(), fit.assessment
    labels, facts = mesh_labels(fit.mesh, scan.grid), MeshFacts.of(fit.mesh, fit.density, judged)
    on_points = {
        "predicted": judged.predicted,
        "uncertainty_mm": judged.uncertainty_mm,
        "doubt": judged.doubt,
    }
    with staged(path.parent) as out:
        content = MeshFile(fit.mesh, fit.density, voxel_mm(scan), facts.verdicts(), on_points)
        content.write(out / path.name)
        (out / f"{path.stem}.overlay.png").write_bytes(_overlay(fit, scan, labels))
        _write_volumes(out / f"{path.stem}.volumes.csv", [Outcome(path, path, facts)])
        if extras.labels:
            write_labels(labels, fit.mesh.structures, extras.labels, like)
        if extras.surface:
            write_surface(fit.mesh, extras.surface)
        if extras.weights:
            write_table(
                extras.weights, ["mode", "deviations"], enumerate(fit.mode_weights.tolist(), 1)
            )
        if extras.landmarks:
            write_landmarks(fit.landmarks, extras.landmarks)
    return facts


def _check_outputs(mesh: Path, extras: Extras, inputs: list[Path]) -> None:
    endings = {
        ".vtu": mesh,
        ".vtp": extras.surface,
        ".csv": extras.weights,
        ".mrk.json": extras.landmarks,
    }
    for ending, path in endings.items():
        if path:
            check_ending(path, ending)
            check_output(path, inputs)
    if extras.labels:
        check_writable(extras.labels)
        check_output(extras.labels, inputs)


@serial_algebra()
def fit_files(
    atlas: str | Path,
    scans: Sequence[str | Path],
    out: str | Path,
    extras: Extras | None = None,
    *,
    labels: str | Path | None = None,
    start: str | Path | None = None,
    defect: str | Path | None = None,
    mirrored: bool = False,
    progress: Progress = SILENT,
) -> list[Outcome[MeshFacts]]:
    """Fit the atlas file to files, DICOM folders or folders of them.

    For one scan `out` may be a `.vtu` file; otherwise it is a folder. `labels` to fit to, markups
    to `start` from and the labels of a `defect` are each the scan's own, or a folder of them named
    like the scans. A scan that is refused does not stop the others.
    """
    paths, asked, out = find_scans(scans), extras or Extras(), Path(out)
    targets, own = output_paths(paths, out, ".vtu"), named_like(paths, labels, "labels")
    starts = points_for(paths, start)
    defects = named_like(paths, defect, "defects")
    wanted = {target: asked if target == out else asked.beside(target) for target in targets}
    guides = [Path(atlas), *own.values(), *starts.values(), *defects.values()]
    for target in targets:
        _check_outputs(target, wanted[target], [*paths, *guides])
    progress.report(0, "Reading the atlas")
    fitter = Fitter(load_bone_atlas(atlas))
    if asked.landmarks and not fitter.atlas.anchors.names:
        raise InputError(f"{atlas} has no landmarks. Build it again with --landmarks.")

    def job(path: Path, scan: Volume, target: Path, part: Progress) -> MeshFacts:
        fit = fit_bones(
            fitter,
            scan,
            BoneSubject("", path, own.get(path), mirrored).masks(fitter.atlas),
            mirrored=mirrored,
            start=read_landmarks(starts[path]) if path in starts else None,
            defects=list(read_regions(defects[path], path).values()) if path in defects else (),
            progress=part,
        )
        return write_fit(fit, scan, target, wanted[target], like=path)

    pairing = repr((asked, own, starts, defects))
    outcomes = run_scans(job, paths, targets, (guides, pairing, mirrored), progress)
    if targets != [out]:
        _write_volumes(out / "volumes.csv", outcomes)
        write_review(out, outcomes, MeshFacts.verdicts)
    return outcomes
