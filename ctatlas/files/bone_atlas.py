"""The bone atlas file. `docs/formats.md` describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ctatlas.files.archive import Reader, Writer, reading_archive, writing_archive
from ctatlas.model.bone_atlas import BoneAtlas, Change, Iteration
from ctatlas.model.grid import Array
from ctatlas.model.mesh import Anchors, TetMesh
from ctatlas.model.settings import BoneSettings
from ctatlas.model.shapes import ShapeModel
from ctatlas.model.structure import Structure

KIND = "ctatlas bone atlas"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class BoneSummary:
    """What a bone atlas file says about itself."""

    format_version: int
    settings: BoneSettings
    structures: tuple[Structure, ...]
    vertices: int
    elements: int
    members: int
    held_out: int
    #: Why each failed fit of the last iteration was kept out.
    failures: Mapping[str, str]
    #: Between successive iterations.
    changes: tuple[Change, ...]
    mode_deviations_mm: tuple[float, ...]
    landmarks: tuple[str, ...]
    has_density: bool
    simulated: bool


def _shapes_entry(writer: Writer, name: str, shapes: Mapping[str, Array]) -> dict[str, Any]:
    return {
        "keys": list(shapes),
        "points": writer.array(name, np.array(list(shapes.values()), np.float32)),
    }


def save_bone_atlas(atlas: BoneAtlas, path: str | Path, history: Sequence[Iteration] = ()) -> None:
    """Write the atlas, and the bootstrap's history that validation needs, as one file."""
    from ctatlas.files.meshes import mesh_vtu  # noqa: PLC0415 - VTK is slow to import

    mesh, model = atlas.mesh, atlas.model
    arrays = {
        "points": mesh.points_lps,
        "elements": mesh.elements,
        "bones": mesh.bones.astype(np.int32),
        "mean": model.mean_lps,
        "modes": model.modes,
        "density": atlas.density,
        "profiles": atlas.profiles,
        "anchor_vertices": atlas.anchors.vertices.astype(np.int32),
        "anchor_weights": atlas.anchors.weights,
    }
    with writing_archive(Path(path)) as writer:
        writer.add("mean.vtu", mesh_vtu(mesh, atlas.density))
        iterations = [
            {
                "members": _shapes_entry(writer, f"history/{n}-members", one.members),
                "held_out": _shapes_entry(writer, f"history/{n}-held-out", one.held_out),
                "failures": dict(one.failures),
                "change": one.change and asdict(one.change),
            }
            for n, one in enumerate(history)
        ]
        writer.manifest(
            {
                "kind": KIND,
                "format_version": FORMAT_VERSION,
                "settings": asdict(atlas.settings),
                "simulated": atlas.simulated,
                "structures": [asdict(structure) for structure in mesh.structures],
                "vertices": len(mesh.points_lps),
                "elements": len(mesh.elements),
                "members": atlas.members,
                "hu": atlas.hu,
                "mode_deviations_mm": model.deviations_mm.tolist(),
                "profile_step_mm": atlas.profile_step_mm,
                "landmarks": atlas.anchors.names,
                "surroundings": writer.volume("surroundings", atlas.surroundings),
                "arrays": {k: writer.array(k, v) for k, v in arrays.items() if v is not None},
                "history": iterations,
            }
        )


def bone_summary(reader: Reader) -> BoneSummary:
    manifest = reader.checked(KIND, FORMAT_VERSION, "ctatlas bones build")
    history = manifest["history"]
    return BoneSummary(
        manifest["format_version"],
        BoneSettings(**manifest["settings"]),
        tuple(Structure(s["name"], int(s["value"])) for s in manifest["structures"]),
        manifest["vertices"],
        manifest["elements"],
        manifest["members"],
        len(history[-1]["held_out"]["keys"]) if history else 0,
        history[-1]["failures"] if history else {},
        tuple(Change(**one["change"]) for one in history if one["change"]),
        tuple(manifest["mode_deviations_mm"]),
        tuple(manifest["landmarks"]),
        "density" in manifest["arrays"],
        bool(manifest["simulated"]),
    )


def load_bone_atlas(path: str | Path) -> BoneAtlas:
    """Read an atlas that `save_bone_atlas` wrote, without its history."""
    with reading_archive(Path(path)) as reader:
        summary, manifest = bone_summary(reader), reader.manifest
        arrays = {name: reader.array(file) for name, file in manifest["arrays"].items()}
        points = arrays["points"].reshape(-1, 3).astype(np.float64)
        elements = arrays["elements"].reshape(-1, 4).astype(np.int32)
        # Kernels do not check their indices.
        if not np.array_equal(np.unique(elements), np.arange(len(points))):
            raise ValueError("its elements do not fit its vertices")
        deviations = np.array(summary.mode_deviations_mm)
        modes = arrays["modes"].reshape(len(deviations), *points.shape)
        low, high = manifest["hu"]
        return BoneAtlas(
            summary.settings,
            TetMesh(points, elements, arrays["bones"].reshape(len(elements)), summary.structures),
            ShapeModel(arrays["mean"].reshape(points.shape), modes, deviations),
            arrays.get("density"),
            (float(low), float(high)),
            reader.volume(manifest["surroundings"]),
            arrays["profiles"],
            float(manifest["profile_step_mm"]),
            Anchors(summary.landmarks, arrays["anchor_vertices"], arrays["anchor_weights"]),
            summary.members,
            summary.simulated,
        )


def load_history(path: str | Path) -> list[Iteration]:
    """Every subject's shape at every iteration of the bootstrap."""
    with reading_archive(Path(path)) as reader:
        bone_summary(reader)

        def shapes(entry: dict[str, Any]) -> dict[str, Array]:
            return dict(
                zip(entry["keys"], reader.array(entry["points"]).astype(float), strict=True)
            )

        return [
            Iteration(
                shapes(one["members"]),
                shapes(one["held_out"]),
                one["failures"],
                one["change"] and Change(**one["change"]),
            )
            for one in reader.manifest["history"]
        ]
