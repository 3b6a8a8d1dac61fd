"""Finds the atlas's region in a scan."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ctatlas.imaging.body import body
from ctatlas.imaging.masks import points_in
from ctatlas.imaging.resample import map_points
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.errors import InputError
from ctatlas.model.transform import Transform
from ctatlas.model.volume import HuRange, Volume, common_range, hu_range
from ctatlas.organs.members import region
from ctatlas.organs.template import register_template
from ctatlas.registration.pyramid import Pyramid
from ctatlas.registration.similarity import similarity
from ctatlas.registration.start import find_start

#: The template correlates at 0.65 or more with scans of its region, and below this with others.
_LEAST_CORRELATION = 0.57
#: Phantoms match each other far better than they match a patient.
_LEAST_PHANTOM_CORRELATION = 0.78

OTHER_REGION = (
    "The scan does not show the atlas's region. Check that it is a CT of the same part of the "
    "body, in Hounsfield units."
)
_NOT_A_PHANTOM = (
    "The atlas was built from the demo's phantoms and cannot segment a real scan. Build one from "
    "a few labelled scans with `ctatlas organs build`; the README shows three quick ways."
)


@dataclass(frozen=True, eq=False)
class Target:
    """The part of a scan that is to be segmented, at the atlas's voxel size."""

    image: Volume
    from_template: Transform
    #: The Hounsfield units that both it and the atlas show. The image is clipped to them.
    hu: HuRange


def locate(atlas: OrganAtlas, scan: Volume) -> Target:
    """Register the template to the scan, and crop the scan to where the structures can be."""
    hu = common_range(atlas.hu, hu_range(scan))
    image = body(scan, atlas.settings.spacing_mm, hu)
    template, whole = Pyramid(atlas.template.clipped(hu)), Pyramid.of_body(image)
    start = find_start(template, whole).transform
    expected = np.concatenate([points_in(p) for p in atlas.probabilities.values()])
    placed = map_points(start, expected)
    in_view = placed[image.grid.contains(placed)]
    if len(in_view):
        kept = region(image, in_view)
        part = Pyramid.of_body(kept)
        transform = register_template(template, part, start)
        least = _LEAST_PHANTOM_CORRELATION if atlas.simulated else _LEAST_CORRELATION
        if similarity(template, part, transform, 6).correlation >= least:
            return Target(kept, transform, hu)
    raise InputError(_NOT_A_PHANTOM if atlas.simulated else OTHER_REGION)
