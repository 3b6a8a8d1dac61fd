"""Fits a bone atlas to scan files and writes the results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ctatlas.bones.fit import Fitter
from ctatlas.bones.inside import mesh_labels
from ctatlas.bones.quality import least_angle_degrees
from ctatlas.bones.subjects import BoneSubject, fit_bones
from ctatlas.files.atomic import check_ending, check_output, staged
from ctatlas.files.bone_atlas import load_bone_atlas
from ctatlas.files.bone_labels import labels_by_name
from ctatlas.files.images import check_writable, stem
from ctatlas.files.labels import write_labels
from ctatlas.files.landmarks import write_landmarks
from ctatlas.files.meshes import write_mesh, write_surface
from ctatlas.files.scans import find_scans
from ctatlas.files.tables import write_table
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.bone_atlas import BoneFit
from ctatlas.model.errors import InputError
from ctatlas.model.mesh import TetMesh
from ctatlas.model.volume import Volume
from ctatlas.studies.batches import Outcome, output_paths, run_batch
from ctatlas.studies.overlay import overlay_png

#: So little beyond the scan is only a mesh that touches its edge.
_NOTABLY_UNSEEN = 0.002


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
class MeshFacts:
    """What is worth knowing about a mesh that was written."""

    vertices: int
    elements: int
    least_angle_degrees: float
    volumes_ml: dict[str, float]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, mesh: TetMesh, *notes: str) -> MeshFacts:
        volumes = mesh.volumes_ml()
        by_bone = {s.name: float(volumes[mesh.bones == s.value].sum()) for s in mesh.structures}
        return cls(len(mesh.points_lps), len(volumes), least_angle_degrees(mesh), by_bone, notes)


def write_fit(fit: BoneFit, scan: Volume, path: str | Path, extras: Extras | None = None) -> None:
    """Write the mesh with its density to `path`, an overlay beside it, and any extras."""
    path, extras = Path(path), extras or Extras()
    labels = mesh_labels(fit.mesh, scan.grid)
    with staged(path.parent) as out:
        write_mesh(fit.mesh, out / path.name, fit.density)
        picture = overlay_png(
            scan, labels, fit.mesh.structures, window_hu=(-150, min(scan.array.max(), 900))
        )
        (out / f"{path.stem}.overlay.png").write_bytes(picture)
        if extras.labels:
            write_labels(labels, fit.mesh.structures, extras.labels)
        if extras.surface:
            write_surface(fit.mesh, extras.surface)
        if extras.weights:
            write_table(
                extras.weights, ["mode", "deviations"], enumerate(fit.mode_weights.tolist(), 1)
            )
        if extras.landmarks:
            write_landmarks(fit.landmarks, extras.landmarks)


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


def _own_labels(labels: str | Path | None, scans: list[Path]) -> dict[Path, Path]:
    if labels is None:
        return {}
    by_name = labels_by_name(labels) if Path(labels).is_dir() else {}
    found = {scan: by_name[stem(scan)] for scan in scans if stem(scan) in by_name}
    if not found and len(scans) > 1:
        raise InputError(f"{labels} has no labels named like the scans. Give a folder that has.")
    return found or {scans[0]: Path(labels)}


def fit_files(
    atlas: str | Path,
    scans: Sequence[str | Path],
    out: str | Path,
    extras: Extras | None = None,
    *,
    labels: str | Path | None = None,
    mirrored: bool = False,
    progress: Progress = SILENT,
) -> list[Outcome[MeshFacts]]:
    """Fit the atlas file to files, DICOM folders or folders of them.

    For one scan `out` may be a `.vtu` file; otherwise it is a folder. `labels` are the scan's own,
    or a folder of them named like the scans. A scan that is refused does not stop the others.
    """
    paths, asked = find_scans(scans), extras or Extras()
    targets, own = output_paths(paths, Path(out), ".vtu"), _own_labels(labels, paths)
    wanted = {target: asked if target == Path(out) else asked.beside(target) for target in targets}
    for target in targets:
        _check_outputs(target, wanted[target], [*paths, *own.values(), Path(atlas)])
    progress.report(0, "Reading the atlas")
    fitter = Fitter(load_bone_atlas(atlas))
    if asked.landmarks and not fitter.atlas.anchors.names:
        raise InputError(f"{atlas} has no landmarks. Build it again with --landmarks.")

    def job(path: Path, target: Path, part: Progress) -> MeshFacts:
        scan, masks = BoneSubject("", path, own.get(path), mirrored).read(fitter.atlas)
        if labels_out := wanted[target].labels:
            check_writable(labels_out, scan.grid)
        fit = fit_bones(fitter, scan, masks, mirrored=mirrored, progress=part)
        write_fit(fit, scan, target, wanted[target])
        notes = ["The scan is clipped, so the mesh has no density."] * (fit.density is None)
        if fit.unseen > _NOTABLY_UNSEEN:
            notes.append(f"{fit.unseen:.1%} of the vertices lie beyond the scan, and are a guess.")
        return MeshFacts.of(fit.mesh, *notes)

    return run_batch(job, paths, targets, progress)
