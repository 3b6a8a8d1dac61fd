"""Builds a bone atlas by fitting it to the cohort again and again (steps 2 to 8)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctatlas.bones.appearance import Appearance, appearance, template_atlas, with_mean_appearance
from ctatlas.bones.compare import agree, compare
from ctatlas.bones.edges import EdgeModel
from ctatlas.bones.fit import MARGIN_MM, Fitter
from ctatlas.bones.quality import Angles, untangled
from ctatlas.bones.subjects import BoneSubject, as_fitted, fault_of
from ctatlas.bones.surface import separated
from ctatlas.bones.topology import Topology
from ctatlas.imaging.algebra import serial_algebra
from ctatlas.imaging.resample import resample
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.bone_atlas import BoneAtlas, Iteration
from ctatlas.model.cohort import member_key
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array
from ctatlas.model.mesh import Landmarks
from ctatlas.model.settings import BONE_DEFAULTS, BoneSettings
from ctatlas.model.shapes import ShapeModel, alignment
from ctatlas.model.structure import Structure
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume
from ctatlas.registration.scattered import following

TEMPLATE_KEY = "template"

#: The mean keeps better angles than a fit must, which leaves the fits room to deform it.
_MEAN_ANGLES = Angles(least=9, good=15, drag=0.05)
#: A shape with more than this share of its surface beyond the scan is partly a guess.
_MOST_UNSEEN = 0.05
#: A fit whose edge agreement is this far below the cohort's median has gone astray.
_LEAST_SHORTFALL, _SHORTFALL_DEVIATIONS = 0.15, 6
#: So many subjects make the mean surroundings. More would only take memory.
_MOST_WARPED = 24
#: Among more members, one's own quirks lie beyond the three deviations that a fit may use.
_SMALL_COHORT = 30


@dataclass(frozen=True, eq=False)
class _Fitted:
    points_lps: Array | None
    fault: str
    #: None for a fit to labels.
    edge_agreement: float | None = None
    appearance: Appearance | None = None


def _fitted(
    fitter: Fitter,
    scan: Volume,
    masks: Mapping[int, Volume],
    start_lps: Array | None,
    *,
    held_out: bool,
    warp: bool,
) -> _Fitted:
    placement = fitter.place(scan, masks, start_lps)
    fault = fault_of(fitter, placement, masks)
    if placement and not fault and placement.unseen > _MOST_UNSEEN:
        fault = f"{placement.unseen:.0%} of the surface is beyond the scan"
    if fault or placement is None:
        return _Fitted(None, fault)
    points, agreement = placement.points_lps, None if masks else placement.edge_agreement
    if held_out:
        return _Fitted(points, "", agreement)
    transform = placement.from_atlas if warp else None
    return _Fitted(
        points, "", agreement, appearance(fitter.atlas, fitter.topology, scan, points, transform)
    )


def _without_own_modes(fitter: Fitter, last: Iteration, key: str) -> Fitter:
    """In a small cohort a member's wrong fit becomes a mode, which would hold it there for good."""
    others = [shape for other, shape in last.members.items() if other != key]
    if key not in last.members or not others or len(others) > _SMALL_COHORT:
        return fitter
    return fitter.with_modes(ShapeModel.of(fitter.atlas.placed(others)))


def _without_outliers(fits: dict[str, _Fitted]) -> dict[str, _Fitted]:
    usual = [
        f.edge_agreement for f in fits.values() if f.appearance and f.edge_agreement is not None
    ]
    if len(usual) < 5:
        return fits
    median = float(np.median(usual))
    spread = 1.5 * float(np.median(np.abs(np.subtract(usual, median))))
    least = median - max(_LEAST_SHORTFALL, _SHORTFALL_DEVIATIONS * spread)
    return {
        key: _Fitted(
            None,
            f"its edge agreement of {fit.edge_agreement:.2f} is far below the usual {median:.2f}",
        )
        if fit.edge_agreement is not None and fit.edge_agreement < least
        else fit
        for key, fit in fits.items()
    }


def _averaged(
    old: BoneAtlas, topology: Topology, shapes: list[Array], seen: list[Appearance]
) -> BoneAtlas:
    """The atlas of the members' shapes and appearances (steps 4, 5 and 7)."""
    frame = old.mesh.points_lps
    model = ShapeModel.of(old.placed(shapes))
    mean = EdgeModel(topology, old.profiles, old.profile_step_mm).without_ripples(
        model.mean_lps, frame
    )
    mesh = old.mesh.at(untangled(topology, mean, frame, _MEAN_ANGLES))
    mesh = separated(topology, mesh, _MEAN_ANGLES)
    atlas = with_mean_appearance(old, seen)
    grid, resized = old.surroundings.grid, Transform(alignment(mesh.points_lps, frame, scale=True))
    to_old = following(resized, mesh.points_lps, frame, grid.rescaled(4 * grid.spacing_mm[0]))
    around = np.rint(resample(atlas.surroundings, grid, to_old).array).astype(np.int16)
    return replace(
        atlas, mesh=mesh, model=model, surroundings=Volume(around, grid), members=len(shapes)
    )


def _recentred(atlas: BoneAtlas, topology: Topology, template: Volume, points: Array) -> BoneAtlas:
    edges = EdgeModel(topology, atlas.profiles, atlas.profile_step_mm)
    near = template.around(points, MARGIN_MM).clipped(atlas.hu)
    return replace(atlas, profiles=edges.recentred(near, points))


@serial_algebra()
def build_bone_atlas(
    template: Volume,
    masks: Mapping[Structure, Volume],
    subjects: Sequence[BoneSubject] = (),
    settings: BoneSettings = BONE_DEFAULTS,
    *,
    landmarks: Landmarks | None = None,
    progress: Progress = SILENT,
) -> tuple[BoneAtlas, list[Iteration]]:
    """The atlas from one labelled scan and unlabelled ones, and the history of its bootstrap.

    In the history the template has the key "template", and the subjects "m001", "m002" and so on.
    """
    meshing, *passes = progress.split(1, *[len(subjects) + 1] * (settings.iterations + 1))
    atlas = template_atlas(template, masks, landmarks, settings, meshing)
    topology, own = Topology(atlas.mesh), {s.value: mask for s, mask in masks.items()}
    keyed = {member_key(n): subject for n, subject in enumerate(subjects)}
    members = [key for key, subject in keyed.items() if not subject.held_out]
    latest: dict[str, Array] = {}
    history: list[Iteration] = []

    def fit(fitter: Fitter, key: str) -> _Fitted:
        if key in keyed:
            subject, warp = keyed[key], key in members[:_MOST_WARPED]
            fitter = _without_own_modes(fitter, history[-1], key) if history else fitter
            scan, labels = as_fitted(*subject.read(fitter.atlas), mirrored=subject.mirrored)
            return _fitted(
                fitter, scan, labels, latest.get(key), held_out=subject.held_out, warp=warp
            )
        if history:
            return _fitted(fitter, template, own, latest.get(key), held_out=False, warp=True)
        points = fitter.atlas.mesh.points_lps
        return _Fitted(
            points, "", None, appearance(fitter.atlas, topology, template, points, Transform())
        )

    for number, stage in enumerate(passes):
        waiting = members[settings.seeds :] if number == 0 and settings.seeds else []
        keys = [TEMPLATE_KEY, *(key for key in keyed if key not in waiting)]
        found = stage.map(
            partial(fit, Fitter(atlas, topology=topology)), keys, f"Iteration {number}"
        )
        fits = _without_outliers(dict(zip(keys, found, strict=True)))
        latest = {key: one.points_lps for key, one in fits.items() if one.points_lps is not None}
        seen = {key: one.appearance for key, one in fits.items() if one.appearance}
        if not seen:
            raise InputError(
                f"No fit could be used; for the template, {fits[TEMPLATE_KEY].fault}. "
                "Check its labels."
            )
        old, atlas = (
            atlas,
            _averaged(atlas, topology, [latest[key] for key in seen], list(seen.values())),
        )
        if TEMPLATE_KEY in latest:
            atlas = _recentred(atlas, topology, template, latest[TEMPLATE_KEY])
        change = compare(old, atlas, topology.triangles) if history else None
        history.append(
            Iteration(
                {key: latest[key] for key in seen},
                {key: points for key, points in latest.items() if key not in seen},
                {key: one.fault for key, one in fits.items() if one.fault},
                change,
            )
        )
        if not subjects or (change and agree(change, settings.tolerance_mm)):
            break
    return atlas, history
