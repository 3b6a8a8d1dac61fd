"""Dense, fold-free registration: rounds of block matching, composed from coarse to fine."""

from __future__ import annotations

from collections.abc import Sequence

from ctatlas.imaging.resample import map_points, sample
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.grid import Grid
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume
from ctatlas.registration.fields import invert, through_points, unfolded, unmap_points
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.rounds import Round, match_blocks

#: Enough to bring whole organs together.
COARSE_ROUNDS = (
    Round(12, 3, symmetric=True),
    Round(8, 3, symmetric=True),
    Round(8, 3, symmetric=True),
    Round(8, 2, symmetric=True),
    Round(6, 2, symmetric=True),
    Round(6, 2, symmetric=True),
)
DENSE_ROUNDS = (
    *COARSE_ROUNDS,
    Round(5, 2, symmetric=True),
    Round(4, 2),
    Round(3, 1),
    Round(3, 0),
    Round(3, 0),
)

#: The two directions are only averaged, so a rough inverse is enough.
_INVERSE_ROUNDS = 5


def _advanced(fixed: Pyramid, moving: Pyramid, transform: Transform, search: Round) -> Transform:
    matches = match_blocks(fixed, moving, transform, search)
    shift = matches.steps_mm
    if transform.displacement:
        shift = shift + sample(transform.displacement, matches.centres_lps + shift)
    return unfolded(Transform(transform.affine, Volume(shift, matches.grid)), throughout=False)


def _reconciled(forward: Transform, backward: Transform, grid: Grid) -> Transform:
    """The mean of one direction and the inverse of the other."""
    points = grid.points_lps()
    middle = (map_points(forward, points) + unmap_points(backward, points, _INVERSE_ROUNDS)) / 2
    return unfolded(through_points(grid, middle, forward.affine), throughout=False)


def register_dense(
    fixed: Pyramid,
    moving: Pyramid,
    start: Transform,
    rounds: Sequence[Round] = DENSE_ROUNDS,
    progress: Progress = SILENT,
) -> Transform:
    """Improve the displacement of `start`. Symmetric rounds must come first."""
    forward, backward = start, None
    for search in progress.over(rounds, len(rounds), "Registering"):
        if not search.symmetric:
            forward = _advanced(fixed, moving, forward, search)
            continue
        fixed_blocks = fixed.blocks(search.spacing_mm, search.block)
        moving_blocks = moving.blocks(search.spacing_mm, search.block)
        backward = backward or invert(forward, moving_blocks)
        there = _advanced(fixed, moving, forward, search)
        back = _advanced(moving, fixed, backward, search)
        forward = _reconciled(there, back, fixed_blocks)
        backward = _reconciled(back, there, moving_blocks)
    return unfolded(forward)
