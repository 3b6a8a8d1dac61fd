"""Fits the atlas to a scan: similarity, mode matching, local deformation and edge (step 6)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctatlas.bones.density import render_density
from ctatlas.bones.edges import EdgeModel
from ctatlas.bones.inside import mesh_labels
from ctatlas.bones.quality import Angles, untangled
from ctatlas.bones.surface import on_labels, separated, smooth_field
from ctatlas.bones.topology import Topology
from ctatlas.imaging.body import body
from ctatlas.imaging.filters import blur, isotropic
from ctatlas.imaging.masks import regridded, window_of
from ctatlas.imaging.resample import map_points
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.bone_atlas import BoneAtlas
from ctatlas.model.grid import Array, apply_affine
from ctatlas.model.shapes import ShapeModel, alignment
from ctatlas.model.transform import Transform
from ctatlas.model.volume import HuRange, Volume, common_range, hu_range
from ctatlas.registration.affine import register_affine
from ctatlas.registration.demons import register_demons
from ctatlas.registration.dense import register_dense
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.rounds import Round
from ctatlas.registration.scattered import following
from ctatlas.registration.start import TILTS, find_start

#: Improves a transform from the first image to the second, as finely as the rounds say.
Registration = Callable[[Pyramid, Pyramid, Transform, Sequence[Round]], Transform]
REGISTRATIONS: dict[str, Registration] = {"blocks": register_dense, "demons": register_demons}

FITTING_ANGLES = Angles(least=6, good=10, drag=0.05)
MARGIN_MM = 30.0

#: Bones differ more smoothly than soft organs, and a joint that is too narrow to see in coarse
#: voxels must not be crossed. Only the last stage is supple.
_FIRM = partial(Round, stiffness=250, memory=0.6, symmetric=True)
_SUPPLE = partial(Round, stiffness=150, memory=0.3)
#: Spacings are multiples of the voxels of the atlas's image. After each stage the shape is drawn
#: back towards the modes, wholly at first and in the end not at all.
_STAGES = (
    (_FIRM(4, 3), _FIRM(3, 3)),
    (_FIRM(3, 2),),
    (_FIRM(2, 2),),
    (_FIRM(1.5, 2),),
    (_FIRM(1.5, 2), _SUPPLE(1.5, 2, symmetric=True), _SUPPLE(1, 1), _SUPPLE(1, 0)),
)
_LABEL_ROUNDS = (_SUPPLE(2, 3, symmetric=True), _SUPPLE(1.5, 2, symmetric=True), _SUPPLE(1, 0))
#: Fat and air look like muscle, and metal like cortex.
_MUSCLE_HU, _CORTEX_HU = 30.0, 1000.0
#: Taking off this share of the local mean makes cortex stand out from evenly bright bowel.
_SHARPENING = 0.75
#: The range that is then left, and the range of the descriptors that it is spread over.
_BONE_HU, _SHOWN_AS = (50.0, 280.0), (-125.0, 400.0)
_BOWEL_HU = 500.0
_MOST_VERTICES = 10_000


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the atlas lies in one scan."""

    points_lps: Array
    from_atlas: Transform
    #: How like the atlas the scan looks across the surface of the worst bone, from -1 to 1.
    edge_agreement: float
    #: The share of the surface that lies beyond the scan.
    unseen: float


def _bone_image(volume: Volume, hu: HuRange) -> Pyramid:
    low, high = common_range(_BONE_HU, hu)
    dense = np.clip(volume.array, _MUSCLE_HU, min(_CORTEX_HU, hu[1])).astype(np.float32)
    sharp = dense - _SHARPENING * (blur(dense, 1.5) - _MUSCLE_HU)
    shares = np.clip((sharp - low) / max(high - low, 1), 0, 1)
    return Pyramid(Volume(_SHOWN_AS[0] + shares * (_SHOWN_AS[1] - _SHOWN_AS[0]), volume.grid))


def _label_image(shares: Array, like: Volume) -> Pyramid:
    return Pyramid(
        Volume(np.float32(-125) + 400 * np.minimum(shares, 1, dtype=np.float32), like.grid)
    )


class Fitter:
    """An atlas made ready for fitting many scans."""

    def __init__(
        self,
        atlas: BoneAtlas,
        registration: Registration | None = None,
        topology: Topology | None = None,
    ) -> None:
        self.atlas = atlas
        self.topology = topology or Topology(atlas.mesh)
        self._register = registration or REGISTRATIONS[atlas.settings.registration]
        around = atlas.surroundings
        self._voxel_mm = float(around.grid.spacing_mm[0])
        if atlas.density is not None:
            around = render_density(atlas.mesh, atlas.density, around.grid, around.array)
        self._image = around
        self._some = slice(None, None, len(atlas.mesh.points_lps) // _MOST_VERTICES + 1)

    def with_modes(self, model: ShapeModel) -> Fitter:
        """The same atlas, held by other modes."""
        other = copy.copy(self)
        other.atlas = replace(self.atlas, model=model)
        return other

    def _scaled(self, rounds: Sequence[Round]) -> list[Round]:
        return [replace(r, spacing_mm=r.spacing_mm * self._voxel_mm) for r in rounds]

    def _similarity(self, scan: Volume, hu: HuRange) -> Array:
        """Where the mean shape lies in the whole scan, to begin with."""
        fixed = Pyramid(self._image.clipped(hu))
        moving = Pyramid.of_body(body(scan, 4, hu))
        affine = register_affine(fixed, moving, find_start(fixed, moving, TILTS).transform)
        return map_points(affine, self.atlas.mesh.points_lps)

    def _towards_modes(self, points: Array, image_weight: float) -> Array:
        if image_weight == 1:
            return points
        plausible = self.atlas.model.nearest(points)
        return np.asarray(plausible + image_weight * (points - plausible))

    def _following(self, transform: Transform, points: Array) -> Transform:
        grid = self._image.grid.rescaled(4 * self._voxel_mm)
        return following(
            transform, self.atlas.mesh.points_lps[self._some], points[self._some], grid
        )

    def _deformed(
        self, crop: Volume, hu: HuRange, start: Transform, progress: Progress
    ) -> Transform:
        mean = self.atlas.mesh.points_lps
        fixed = _bone_image(self._image.around(mean, MARGIN_MM / 2), hu)
        moving, transform = _bone_image(isotropic(crop, self._voxel_mm), hu), start
        # The more modes there are, the longer they hold the shape.
        holding = min(0.5 + len(self.atlas.model.modes) / 2, 3)
        # Matching backwards seeks a bone for all that is bright. In a clipped scan that includes
        # bowel with contrast, and only the modes keep the mesh off it.
        both_ways = hu[1] > _BOWEL_HU or len(self.atlas.model.modes) > 0
        stages = zip(_STAGES, np.linspace(0, 1, len(_STAGES)) ** holding, strict=True)
        for rounds, weight in progress.over(stages, len(_STAGES), "Deforming"):
            rounds = tuple(replace(r, symmetric=r.symmetric and both_ways) for r in rounds)
            transform = self._register(fixed, moving, transform, self._scaled(rounds))
            if weight < 1:
                points = self._towards_modes(map_points(transform, mean), weight)
                posed = Transform(alignment(mean, points, scale=True))
                transform = self._following(transform if weight else posed, points)
        return transform

    def _to_labels(self, crop: Volume, masks: Mapping[int, Volume], start: Transform) -> Transform:
        own = self._image.around(self.atlas.mesh.points_lps, MARGIN_MM / 2)
        shown = np.isin(mesh_labels(self.atlas.mesh, own.grid).array, list(masks))
        like = isotropic(crop, self._voxel_mm)
        shares = np.zeros(like.grid.shape, np.float32)
        for part in filter(None, (regridded(mask, like.grid) for mask in masks.values())):
            shares[window_of(part, like.grid)] += part.array
        images = _label_image(shown, own), _label_image(shares, like)
        return self._register(*images, start, self._scaled(_LABEL_ROUNDS))

    def place(
        self,
        scan: Volume,
        masks: Mapping[int, Volume] | None = None,
        start_lps: Array | None = None,
        progress: Progress = SILENT,
    ) -> Placement | None:
        """Fit the mesh, to the `masks` by bone value if there are any. None if it is not in view.

        `start_lps` are the vertices of an earlier fit, which spare the search for the pose.
        """
        atlas, topology, mean = self.atlas, self.topology, self.atlas.mesh.points_lps
        posing, deforming, finishing = progress.split(1, 2, 2)
        posing.report(0, "Finding the bones")
        hu = common_range(atlas.hu, hu_range(scan))
        points = self._similarity(scan, hu) if start_lps is None else start_lps
        start = Transform(alignment(mean, points, scale=True))
        if scan.grid.contains(points).mean() < 0.2:
            return None
        crop = scan.around(apply_affine(start.affine, mean), MARGIN_MM).upright()
        crop = Volume(crop.array.astype(np.float32), crop.grid).clipped(hu)
        transform = self._deformed(crop, hu, start, deforming)
        finishing.report(0, "Finding the edge")
        transform = self._to_labels(crop, masks, transform) if masks else transform
        points = untangled(topology, map_points(transform, mean), mean, FITTING_ANGLES)
        edges = EdgeModel(topology, atlas.profiles.clip(*hu), atlas.profile_step_mm)
        if len(masks or ()) < len(atlas.mesh.structures):
            points = edges.settled(crop, points, FITTING_ANGLES)
        if masks:
            edge_mm = topology.edge_mm(points)
            fields = {value: smooth_field(mask, edge_mm) for value, mask in masks.items()}
            points = on_labels(topology, points, fields, FITTING_ANGLES)
        judged = self._judged(edges, crop, points)
        if not masks and atlas.settings.image_weight < 1:
            blend = self._towards_modes(points, atlas.settings.image_weight)
            points = untangled(topology, blend, mean, FITTING_ANGLES)
        points = separated(topology, atlas.mesh.at(points), FITTING_ANGLES).points_lps
        finishing.report(1, "Finding the edge")
        return Placement(points, self._following(transform, points), *judged)

    def _judged(self, edges: EdgeModel, crop: Volume, points: Array) -> tuple[float, float]:
        surface = self.topology.surface
        seen, bones = crop.grid.contains(points[surface]), self.topology.bones[surface]
        agreement = edges.agreement(crop, points)
        means = [agreement[seen & (bones == bone)].mean() for bone in np.unique(bones[seen])]
        return float(min(means, default=-1)), float(1 - seen.mean())
