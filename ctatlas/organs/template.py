"""The mean template and its probability maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ctatlas.imaging.body import unblanked
from ctatlas.imaging.masks import points_in
from ctatlas.imaging.resample import field_of_view, map_points, resample
from ctatlas.jobs.progress import Progress
from ctatlas.model.atlas import WHOLE, Member
from ctatlas.model.grid import Array, Grid, affine_matrix, nearest_rotation
from ctatlas.model.settings import OrganSettings
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume
from ctatlas.registration.affine import register_affine
from ctatlas.registration.dense import COARSE_ROUNDS, register_dense
from ctatlas.registration.fields import compose, invert, through_points, unfolded, unmap_points
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.rounds import Round
from ctatlas.registration.start import find_start

_ROUNDS = (*COARSE_ROUNDS, Round(4, 1))

#: The reference is chosen among, and judged against, this many members at most.
_PANEL = 7
_FIELD_SPACING_MM = 8.0


def _spread(members: Sequence[Member]) -> list[Member]:
    picks = np.linspace(0, len(members) - 1, min(_PANEL, len(members))).round()
    return [members[int(pick)] for pick in picks]


def choose_reference(members: Sequence[Member], progress: Progress) -> Member:
    """The member that the others match best, among those that span most of the region."""
    lengths = np.array([unblanked(member.image).grid.extent_mm[2] for member in members])
    long = [m for m, mm in zip(members, lengths, strict=True) if mm >= 0.9 * np.median(lengths)]
    choices, judges = _spread(long), _spread(members)
    pyramids = {member.key: Pyramid.of_body(member.image) for member in choices + judges}

    def likeness(choice: Member) -> float:
        others = (pyramids[judge.key] for judge in judges if judge is not choice)
        return float(np.mean([find_start(pyramids[choice.key], other).score for other in others]))

    if len(choices) == 1:
        return choices[0]
    return choices[int(np.argmax(progress.map(likeness, choices, "Choosing a reference")))]


def register_template(template: Pyramid, scan: Pyramid, start: Transform) -> Transform:
    """From the template to a scan. Members and new scans are both placed by this."""
    return register_dense(template, scan, register_affine(template, scan, start), _ROUNDS)


def _registered(template: Pyramid, member: Member, *, placed: bool) -> Member:
    scan = Pyramid.of_body(member.image)
    start = member.from_template if placed else find_start(template, scan).transform
    return replace(member, from_template=register_template(template, scan, start))


def _unbiased(members: Sequence[Member], grid: Grid) -> list[Member]:
    """Move the template's frame to the members' mean size and shape (Guimond et al. 2000)."""
    field_grid = grid.rescaled(_FIELD_SPACING_MM)
    points, centre = field_grid.points_lps(), grid.centre_lps
    stretches, mean = [], np.zeros(points.shape)
    for member in members:
        transform = member.from_template
        turn = nearest_rotation(transform.affine[:3, :3])
        stretches.append(turn.T @ transform.affine[:3, :3])
        origin = map_points(Transform(transform.affine), centre)
        mean += ((map_points(transform, points) - origin) @ turn + centre) / len(members)
    stretch = np.mean(stretches, axis=0)
    affine = affine_matrix(stretch, centre - stretch @ centre)
    to_mean = unfolded(through_points(field_grid, mean, affine))
    mean_grid = Grid.spanning(mean, _FIELD_SPACING_MM)
    back = invert(to_mean, mean_grid)
    return [
        replace(m, from_template=unfolded(compose(back, m.from_template, mean_grid)))
        for m in members
    ]


def in_template(member: Member, name: str) -> Array:
    """Template points spread through one of a member's structures."""
    return unmap_points(member.from_template, points_in(member.masks[name]))


def _template_grid(members: Sequence[Member], reference: Member, spacing_mm: float) -> Grid:
    """Holds the reference's region, and every structure of every member with a margin."""
    labelled = [in_template(member, name) for member in members for name in member.masks]
    around = Grid.spanning(np.concatenate(labelled), spacing_mm, margin_mm=30).corners_lps()
    affine = Transform(reference.from_template.affine)
    region = unmap_points(affine, reference.image.grid.corners_lps())
    return Grid.spanning(np.concatenate([around, region]), spacing_mm)


def _mean_image(members: Sequence[Member], grid: Grid) -> Volume:
    """The mean of the members that reach each voxel; where none does, of their nearest edges."""
    total, weights = np.zeros(grid.shape), np.zeros(grid.shape)
    for member in members:
        image = unblanked(member.image)
        weight = field_of_view(image.grid, grid, member.from_template) + 1e-3
        total += weight * resample(image, grid, member.from_template).array
        weights += weight
    return Volume(np.rint(total / weights).astype(np.int16), grid)


def build_template(
    members: Sequence[Member], reference: Member, settings: OrganSettings, progress: Progress
) -> tuple[Volume, list[Member]]:
    """The template, and the members with their transforms from it."""
    first, *later = progress.split(1.5, *[1] * max(settings.template_iterations - 1, 0))
    to_reference = partial(_registered, Pyramid.of_body(reference.image), placed=False)
    placed = first.map(to_reference, members, "Making the template")
    if settings.template_iterations == 0:
        return reference.image, placed
    index, spacing_mm = members.index(reference), 1.5 * settings.spacing_mm

    def averaged(registered: list[Member]) -> tuple[Volume, list[Member]]:
        moved = _unbiased(registered, _template_grid(registered, registered[index], spacing_mm))
        return _mean_image(moved, _template_grid(moved, moved[index], spacing_mm)), moved

    template, placed = averaged(placed)
    for stage in later:
        again = partial(_registered, Pyramid(template), placed=True)
        template, placed = averaged(stage.map(again, placed, "Making the template"))
    return template, placed


def probability_map(members: Sequence[Member], name: str, grid: Grid) -> Volume:
    """Park's atlas: in each voxel, the share of members that have the structure there.

    Only members that are labelled for it, and whose scans reach the voxel, are counted.
    """
    labelled = [member for member in members if name in member.masks]
    points = np.concatenate([in_template(member, name) for member in labelled])
    crop = grid.cropped(grid.window_around(points, margin_mm=12))
    votes, voters = np.zeros(crop.shape, np.float32), np.zeros(crop.shape, np.float32)
    for member in labelled:
        seen = field_of_view(member.image.grid, crop, member.from_template)
        votes += seen * resample(member.masks[name], crop, member.from_template, outside=0).array
        voters += seen
    return Volume(np.minimum(votes / (WHOLE * np.maximum(voters, 1)), 1), crop)
