"""One pass of the bootstrap over its subjects: who is fitted how, and whose fit counts."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ctatlas.bones.appearance import Appearance, appearance, whole_density
from ctatlas.bones.fit import Fitter, Guides, Placement
from ctatlas.bones.subjects import BoneSubject, as_fitted, fault_of
from ctatlas.files.checkpoints import Checkpoints, fingerprint
from ctatlas.model.bone_atlas import Assessment, Iteration
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array
from ctatlas.model.shapes import ShapeModel
from ctatlas.model.transform import Transform
from ctatlas.model.verdict import Verdict
from ctatlas.model.volume import Volume

#: A shape with more than this share of its surface predicted would only repeat the atlas.
_MOST_UNSEEN = 0.05
#: A fit whose edge agreement is this far below the cohort's median has gone astray.
_LEAST_SHORTFALL, _SHORTFALL_DEVIATIONS = 0.15, 6
#: Among more members, one's own quirks lie beyond the three deviations that a fit may use.
_SMALL_COHORT = 30


@dataclass(frozen=True, eq=False)
class Fitted:
    """A subject whose fit was kept."""

    placement: Placement
    to_labels: bool
    #: Of each element, as float16. None if the scan is clipped or metal spoils it.
    mean_hu: Array | None
    #: None for a subject that is held out.
    appearance: Appearance | None


@dataclass(frozen=True)
class Failed:
    """A subject that is kept out."""

    #: Safe to save in the atlas.
    reason: str
    #: A reader's own message, which names files.
    error: str = ""


class Pass:
    """Fits subjects to one atlas. Only placements are kept for resuming, as they hold no image."""

    def __init__(self, fitter: Fitter, last: Iteration | None, checkpoints: Checkpoints) -> None:
        self._fitter, self._last, self._checkpoints = fitter, last, checkpoints
        self._starts = {**last.members, **last.held_out} if last else {}
        self._shared = fingerprint(fitter.atlas, self._starts) if checkpoints.folder else ""

    def _without_own_modes(self, key: str) -> Fitter:
        """In a small cohort a member's wrong fit becomes a mode, which would hold it for good."""
        members = self._last.members if self._last else {}
        others = [shape for other, shape in members.items() if other != key]
        if key not in members or not others or len(others) > _SMALL_COHORT:
            return self._fitter
        return self._fitter.with_modes(ShapeModel.of(self._fitter.atlas.placed(others)))

    def _placed(self, fitter: Fitter, scan: Volume, guides: Guides) -> Placement | str:
        placement = fitter.place(scan, guides)
        if (fault := fault_of(fitter, placement, guides.masks)) or placement is None:
            return fault
        if placement.unseen > _MOST_UNSEEN:
            return f"{placement.unseen:.0%} of the surface is beyond the scan"
        return placement

    def _seen(
        self, scan: Volume, placement: Placement, *, to_labels: bool, held_out: bool, warp: bool
    ) -> Fitted:
        fitter, points, assessment = self._fitter, placement.points_lps, placement.assessment
        atlas, density, seen = fitter.atlas, None, None
        if not assessment.metal:
            density = whole_density(atlas, atlas.mesh.at(points), scan, assessment.predicted)
        if not held_out:
            transform = fitter.following(placement.registered, points) if warp else None
            seen = appearance(atlas, fitter.topology, scan, points, density, transform)
        mean_hu = None if density is None else density.mean(axis=1).astype(np.float16)
        return Fitted(placement, to_labels, mean_hu, seen)

    def subject(self, key: str, subject: BoneSubject, *, warp: bool) -> Fitted | Failed:
        """`warp` asks for its scan in the atlas's frame too."""
        try:
            scan, masks = subject.read(self._fitter.atlas)
        except (InputError, PermissionError) as error:
            return Failed("its scan or labels could not be read", str(error))
        guides = Guides(masks, start_lps=self._starts.get(key), mirrored=subject.mirrored)
        scan, guides = as_fitted(scan, guides)
        placement = self._checkpoints.kept(
            lambda: self._placed(self._without_own_modes(key), scan, guides),
            *(self._shared, key, scan, guides),
        )
        if isinstance(placement, str):
            return Failed(placement)
        return self._seen(
            scan, placement, to_labels=bool(masks), held_out=subject.held_out, warp=warp
        )

    def template(self, key: str, scan: Volume, guides: Guides) -> Fitted | Failed:
        """In the first pass the atlas is the template's own mesh."""
        fitter = self._fitter
        if self._last:
            guides = replace(guides, start_lps=self._starts.get(key))
            placement = self._checkpoints.kept(
                lambda: self._placed(fitter, scan, guides), self._shared, key, scan, guides
            )
        else:
            mesh, whole = fitter.atlas.mesh, np.ones(len(fitter.topology.surface), np.float32)
            none = np.zeros(len(mesh.points_lps), np.float32)
            sure = Assessment((Verdict(),) * len(mesh.structures), none, none)
            placement = Placement(mesh.points_lps, Transform(), whole, 1, 0, sure)
        if isinstance(placement, str):
            return Failed(placement)
        return self._seen(scan, placement, to_labels=True, held_out=False, warp=True)


def without_outliers(fits: dict[str, Fitted | Failed]) -> dict[str, Fitted | Failed]:
    """Fails the fits that match the image far worse than the members' do."""
    to_image = {k: f for k, f in fits.items() if isinstance(f, Fitted) and not f.to_labels}
    usual = [fit.placement.edge_agreement for fit in to_image.values() if fit.appearance]
    if len(usual) < 5:
        return fits
    median = float(np.median(usual))
    spread = 1.5 * float(np.median(np.abs(np.subtract(usual, median))))
    least = median - max(_LEAST_SHORTFALL, _SHORTFALL_DEVIATIONS * spread)
    return fits | {
        key: Failed(f"its edge agreement of {own:.2f} is far below the usual {median:.2f}")
        for key, fit in to_image.items()
        if (own := fit.placement.edge_agreement) < least
    }
