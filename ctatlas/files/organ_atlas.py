"""The organ atlas file. `docs/formats.md` describes it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ctatlas.files.archive import Reader, Writer, reading_archive, writing_archive
from ctatlas.jobs.threads import thread_map
from ctatlas.model.atlas import Member, OrganAtlas, Signs
from ctatlas.model.mesh import Landmarks
from ctatlas.model.settings import OrganSettings
from ctatlas.model.structure import Structure
from ctatlas.model.transform import Transform
from ctatlas.model.volume import HuRange

KIND = "ctatlas organ atlas"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class OrganSummary:
    """What an organ atlas file says about itself."""

    format_version: int
    settings: OrganSettings
    hu: HuRange
    members: int
    reference_key: str
    simulated: bool
    #: The volume of each structure in each member that is labelled for it.
    volumes_ml: dict[Structure, list[float]]
    #: In the template's frame. The first four are the starting points.
    control_points: Landmarks

    @property
    def holds_images(self) -> bool:
        """Whether patients' own images are in it, as in any but an atlas for sharing."""
        return self.members > 0


def _member_entry(writer: Writer, member: Member, values: dict[str, int]) -> dict[str, Any]:
    folder, field = f"members/{member.key}", member.from_template.displacement
    return {
        "key": member.key,
        "image": writer.volume(f"{folder}/image", member.image),
        "masks": {
            name: writer.volume(f"{folder}/mask-{values[name]}", mask)
            for name, mask in member.masks.items()
        },
        "affine": member.from_template.affine.tolist(),
        "displacement": field and writer.volume(f"{folder}/displacement", field),
    }


def save_organ_atlas(atlas: OrganAtlas, path: str | Path) -> None:
    """Write the atlas as one file."""
    values = {structure.name: structure.value for structure in atlas.structures}
    with writing_archive(Path(path)) as writer:
        structures = [
            {
                **asdict(s),
                "probability": writer.volume(
                    f"probabilities/{s.value}", atlas.probabilities[s.name]
                ),
                "norms": asdict(atlas.norms[s.name]),
                "volumes_ml": [
                    round(m.volume_ml(s.name), 2) for m in atlas.members if s.name in m.masks
                ],
            }
            for s in atlas.structures
        ]
        writer.manifest(
            {
                "kind": KIND,
                "format_version": FORMAT_VERSION,
                "settings": asdict(atlas.settings),
                "simulated": atlas.simulated,
                "hu": atlas.hu,
                "structures": structures,
                "template": writer.volume("template", atlas.template),
                "reference": atlas.reference_key,
                "control_points": {
                    "names": atlas.control_points.names,
                    "points_lps": atlas.control_points.points_lps.tolist(),
                },
                "members": [_member_entry(writer, member, values) for member in atlas.members],
                "corrector": [
                    writer.array(f"corrector/{n}", layer) for n, layer in enumerate(atlas.corrector)
                ],
            }
        )


def organ_summary(reader: Reader) -> OrganSummary:
    manifest = reader.checked(KIND, FORMAT_VERSION, "ctatlas organs build")
    (low, high), points = manifest["hu"], manifest["control_points"]
    names = tuple(map(str, points["names"]))
    return OrganSummary(
        manifest["format_version"],
        OrganSettings(**manifest["settings"]),
        (float(low), float(high)),
        len(manifest["members"]),
        manifest["reference"],
        bool(manifest["simulated"]),
        {Structure(s["name"], int(s["value"])): s["volumes_ml"] for s in manifest["structures"]},
        Landmarks(names, np.array(points["points_lps"], float).reshape(len(names), 3)),
    )


def _member(reader: Reader, entry: dict[str, Any]) -> Member:
    field = entry["displacement"] and reader.volume(entry["displacement"])
    if field and field.array.shape[3:] != (3,):
        raise ValueError("a displacement needs three components")
    masks = {name: reader.volume(mask) for name, mask in entry["masks"].items()}
    transform = Transform(np.array(entry["affine"], float).reshape(4, 4), field)
    return Member(entry["key"], reader.volume(entry["image"]), masks, transform)


def load_organ_atlas(path: str | Path, *, members: bool = True) -> OrganAtlas:
    """Read an atlas that `save_organ_atlas` wrote. Without its `members` it is only for viewing."""
    with reading_archive(Path(path)) as reader:
        summary, manifest = organ_summary(reader), reader.manifest
        structures, entries = manifest["structures"], manifest["members"] if members else ()
        return OrganAtlas(
            summary.settings,
            tuple(summary.volumes_ml),
            summary.hu,
            reader.volume(manifest["template"]),
            {s["name"]: reader.volume(s["probability"]) for s in structures},
            tuple(thread_map(lambda entry: _member(reader, entry), entries)),
            summary.reference_key,
            summary.control_points,
            tuple(map(reader.array, manifest["corrector"])),
            {s["name"]: Signs(**{k: float(v) for k, v in s["norms"].items()}) for s in structures},
            summary.simulated,
        )
