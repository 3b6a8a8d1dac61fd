"""What a bone atlas holds, and what fitting it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctatlas.model.grid import Array
from ctatlas.model.mesh import Anchors, Landmarks, TetMesh
from ctatlas.model.settings import BoneSettings
from ctatlas.model.shapes import ShapeModel, aligned_together
from ctatlas.model.volume import HuRange, Volume


@dataclass(frozen=True, eq=False)
class BoneAtlas:
    """A mean mesh with its modes, its mean density, and what fitting needs."""

    settings: BoneSettings
    #: The mean shape.
    mesh: TetMesh
    model: ShapeModel
    #: Mean Bernstein coefficients in HU, [element, coefficient]. None if all scans were clipped.
    density: Array | None
    #: The Hounsfield units that all members show. The two images below are clipped to them.
    hu: HuRange
    #: The mean of the members' scans, warped to the mean shape.
    surroundings: Volume
    #: Mean HU along each surface vertex's normal, [vertex, step].
    profiles: Array
    profile_step_mm: float
    anchors: Anchors
    members: int
    #: Whether the members are phantoms, so that it must not be used on a patient.
    simulated: bool = False

    def placed(self, shapes: Sequence[Array]) -> Array:
        """The shapes aligned with each other as the settings say, and posed like the mean."""
        scale = self.settings.alignment == "similarity"
        return aligned_together(shapes, self.mesh.points_lps, scale=scale)


@dataclass(frozen=True, eq=False)
class BoneFit:
    """The atlas's mesh in one scan."""

    mesh: TetMesh
    #: Bernstein coefficients in HU, [element, coefficient]. None if the scan is clipped.
    density: Array | None
    #: In standard deviations, after the atlas's kind of alignment.
    mode_weights: Array
    landmarks: Landmarks
    #: The share of the vertices that lie beyond the scan, where the mesh is a guess.
    unseen: float


@dataclass(frozen=True)
class Change:
    """How far two successive atlases are apart (step 8)."""

    #: Between the surfaces of the mean shapes.
    mean_mm: float
    #: Between the surfaces of the first three modes at one standard deviation either way.
    modes_mm: float
    #: Dice of the mean shapes.
    overlap: float


@dataclass(frozen=True, eq=False)
class Iteration:
    """One pass of the bootstrap. Subjects are known by opaque keys."""

    #: The vertices in each scan's own frame, mirrored if the scan was.
    members: Mapping[str, Array]
    held_out: Mapping[str, Array]
    #: Why each failed fit was kept out.
    failures: Mapping[str, str]
    #: From the atlas before. The first has none.
    change: Change | None
