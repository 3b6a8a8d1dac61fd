"""Brings a scan into the form that registration and segmentation work on."""

from __future__ import annotations

import numpy as np

from ctatlas.imaging.filters import isotropic
from ctatlas.model.grid import Array
from ctatlas.model.volume import HuRange, Volume

#: A plane with less matter than this is empty.
_LEAST_AREA_MM2 = 400.0
_MARGIN_MM = 12.0
#: No body's cross-section shrinks by this much, and to under a third, within so short a way.
_CLIFF_MM2, _CLIFF_MM = 6000.0, 6.0


def _matter(volume: Volume) -> Array:
    return np.asarray(volume.array > max(volume.array.min() + 5, -500))


def body(scan: Volume, spacing_mm: float, hu: HuRange) -> Volume:
    """The scan clipped to `hu`, in upright cubic voxels, without the air around the patient.

    Empty slices get no margin: they are padding or blanked out, and must not be matched as air.
    """
    volume = isotropic(scan, spacing_mm, hu)
    matter = _matter(volume)
    per_row = matter.sum(axis=2, dtype=np.int32)
    counts = (
        per_row.sum(axis=1),
        per_row.sum(axis=0),
        matter.sum(axis=0, dtype=np.int32).sum(axis=0),
    )
    window = []
    for count, margin_mm in zip(counts, (0, _MARGIN_MM, _MARGIN_MM), strict=True):
        filled = np.flatnonzero(count * spacing_mm**2 >= _LEAST_AREA_MM2)
        if len(filled) < 2:
            return volume
        margin = round(margin_mm / spacing_mm)
        window.append(slice(max(filled[0] - margin, 0), min(filled[-1] + 1 + margin, len(count))))
    return volume.cropped(tuple(window))


def unblanked(image: Volume) -> Volume:
    """An upright image without the slices at either end in which the body was blanked out.

    Planning systems blank what lies outside the treated region, but for any contoured organs.
    """
    width, height, thickness = image.grid.spacing_mm
    areas = np.count_nonzero(_matter(image)[:, ::2, ::2], axis=(1, 2)) * 4 * width * height
    reach, ends = max(round(_CLIFF_MM / thickness), 1), []
    for inward in (areas, areas[::-1]):
        outer, inner = np.maximum.accumulate(inward)[:-reach], inward[reach:]
        cliffs = np.flatnonzero((inner - outer > _CLIFF_MM2) & (inner > 3 * outer))
        ends.append(int(cliffs[-1]) + 2 if len(cliffs) else 0)
    if not any(ends) or len(areas) - sum(ends) < 4:
        return image
    return image.slices(slice(ends[0], len(areas) - ends[1]))
