"""SimpleITK's demons as a stand-in for the block matching."""

from __future__ import annotations

from collections.abc import Sequence

import SimpleITK as sitk

from ctatlas.files.images import to_image
from ctatlas.imaging.resample import resample
from ctatlas.model.transform import Transform
from ctatlas.model.volume import Volume
from ctatlas.registration.fields import compose, unfolded
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.rounds import Round


def register_demons(
    fixed: Pyramid, moving: Pyramid, start: Transform, rounds: Sequence[Round]
) -> Transform:
    """Improve the displacement of `start`, at each round's voxel size."""
    transform = start
    for search in rounds:
        target = fixed.level(search.spacing_mm)
        warped = resample(moving.level(search.spacing_mm), target.grid, transform)
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(10 * max(search.radius, 1))
        demons.SetStandardDeviations(1.5)
        # Its stopping rule adds up sums from all threads, in no fixed order.
        demons.SetMaximumRMSError(0)
        field = sitk.GetArrayFromImage(demons.Execute(to_image(target), to_image(warped)))
        step = Transform(displacement=Volume(field.astype("float32"), target.grid))
        blocks = fixed.blocks(search.spacing_mm, search.block)
        transform = unfolded(compose(step, transform, blocks), throughout=False)
    return transform
