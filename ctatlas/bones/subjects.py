"""One scan against the atlas: from its files to a judged and finished fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ctatlas.bones.appearance import density_in
from ctatlas.bones.fit import Fitter, Placement
from ctatlas.bones.inside import mesh_labels
from ctatlas.bones.quality import least_angle_degrees
from ctatlas.bones.surface import intruding_faces
from ctatlas.files.bone_labels import read_subject_bones
from ctatlas.files.scans import read_scan
from ctatlas.imaging.algebra import serial_algebra
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.bone_atlas import BoneAtlas, BoneFit
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array, Grid, apply_affine
from ctatlas.model.mesh import Landmarks, TetMesh
from ctatlas.model.shapes import aligned
from ctatlas.model.structure import other_side
from ctatlas.model.volume import Volume

MIRROR = np.diag([-1.0, 1, 1, 1])

#: Good fits reach 0.7 or more, and fits to another part of the body about 0.4.
_LEAST_AGREEMENT = 0.6
#: Phantoms match each other far better than they match a patient.
_LEAST_PHANTOM_AGREEMENT = 0.8
_LEAST_LABEL_OVERLAP = 0.7
_MOST_UNSEEN = 0.4


@dataclass(frozen=True)
class BoneSubject:
    """A scan for a bone atlas."""

    name: str
    scan: Path
    #: Its own labels, to fit to in place of the image.
    labels: Path | None = None
    #: Whether to swap left and right, which makes a left bone a right one.
    mirrored: bool = False
    #: Whether it is fitted at each iteration but kept out of all statistics.
    held_out: bool = False

    def read(self, atlas: BoneAtlas) -> tuple[Volume, dict[int, Volume]]:
        """The scan and its masks by bone value, as they are in the files."""
        structures = atlas.mesh.structures
        masks = (
            read_subject_bones(self.labels, structures, mirrored=self.mirrored)
            if self.labels
            else {}
        )
        return read_scan(self.scan), masks


def as_fitted(
    scan: Volume, masks: Mapping[int, Volume], *, mirrored: bool
) -> tuple[Volume, dict[int, Volume]]:
    """The scan and masks in the frame in which the atlas is fitted."""

    def turned(volume: Volume) -> Volume:
        grid = volume.grid
        return (
            Volume(volume.array, Grid(grid.size, MIRROR @ grid.index_to_lps))
            if mirrored
            else volume
        )

    return turned(scan), {value: turned(mask) for value, mask in masks.items()}


def _label_overlap(mesh: TetMesh, value: int, mask: Volume) -> float:
    """Dice, within the mask's own grid."""
    found = mesh_labels(mesh, mask.grid).array == value
    return float(2 * np.sum(found & mask.array) / max(found.sum() + mask.array.sum(), 1))


def fault_of(fitter: Fitter, placement: Placement | None, masks: Mapping[int, Volume]) -> str:
    """Why a fit cannot be trusted, or an empty string."""
    if placement is None or placement.unseen > _MOST_UNSEEN:
        return "the bones are not in the scan, or too little of them is"
    least = _LEAST_PHANTOM_AGREEMENT if fitter.atlas.simulated else _LEAST_AGREEMENT
    if placement.edge_agreement < least and len(masks) < len(fitter.atlas.mesh.structures):
        return f"the mesh does not lie on a bone's edge (agreement {placement.edge_agreement:.2f})"
    mesh = fitter.atlas.mesh.at(placement.points_lps)
    for structure in (s for s in mesh.structures if s.value in masks):
        if _label_overlap(mesh, structure.value, masks[structure.value]) < _LEAST_LABEL_OVERLAP:
            return f"the mesh cannot be brought onto the labels of {structure.name}"
    if least_angle_degrees(mesh) <= 0 or len(intruding_faces(fitter.topology, mesh)):
        return "the mesh cannot follow the bones without overlapping itself"
    return ""


def finished(atlas: BoneAtlas, scan: Volume, points: Array, *, mirrored: bool) -> BoneFit:
    """The fit in the scan's own frame, from vertices in the frame in which it was made."""
    scale = atlas.settings.alignment == "similarity"
    weights = atlas.model.weights(aligned(points, atlas.model.mean_lps, scale=scale))
    mesh, landmarks = atlas.mesh.at(points), atlas.anchors.on(points)
    if mirrored:
        # Swapping two corners turns the mirrored elements the right way out again.
        mesh = replace(
            mesh.at(apply_affine(MIRROR, points)),
            elements=np.ascontiguousarray(mesh.elements[:, [1, 0, 2, 3]]),
            structures=tuple(
                s if other_side(s.key) == s.key else replace(s, name=other_side(s.key))
                for s in mesh.structures
            ),
        )
        landmarks = Landmarks(landmarks.names, apply_affine(MIRROR, landmarks.points_lps))
    unseen = float(1 - scan.grid.contains(mesh.points_lps).mean())
    return BoneFit(mesh, density_in(mesh, scan, atlas.settings.degree), weights, landmarks, unseen)


@serial_algebra()
def fit_bones(
    atlas: BoneAtlas | Fitter,
    scan: Volume,
    masks: Mapping[int, Volume] | None = None,
    *,
    mirrored: bool = False,
    progress: Progress = SILENT,
) -> BoneFit:
    """The atlas's mesh in the scan, with density. A fit that cannot be trusted is refused.

    `masks`, by bone value, are fitted to in place of the image. `mirrored` fits the other side.
    A `Fitter` saves preparing the atlas for each scan, and can be given another registration.
    """
    fitter = atlas if isinstance(atlas, Fitter) else Fitter(atlas)
    seen, own = as_fitted(scan, masks or {}, mirrored=mirrored)
    placement = fitter.place(seen, own, progress=progress)
    fault = fault_of(fitter, placement, own)
    if fault and fitter.atlas.simulated:
        raise InputError(
            "The atlas was built from the demo's phantoms and cannot fit a real scan. Label one "
            "scan and build an atlas with `ctatlas bones build`."
        )
    if fault or placement is None:
        raise InputError(
            f"The fit failed: {fault}. Check that the scan shows these bones, or label them in it "
            "and fit to the labels."
        )
    return finished(fitter.atlas, scan, placement.points_lps, mirrored=mirrored)
