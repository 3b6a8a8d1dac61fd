"""Brings a scan into the form that registration and segmentation work on."""

from __future__ import annotations

import numpy as np

from ctatlas.imaging.filters import isotropic
from ctatlas.model.grid import Array, Window
from ctatlas.model.volume import HuRange, Volume

BLANK_HU = -1000
#: A plane with less matter than this is empty.
_LEAST_AREA_MM2 = 400.0
_MARGIN_MM = 12.0
#: No body's cross-section shrinks by this much, and to under half, within so short a way.
_CLIFF_MM2, _CLIFF_MM = 5000.0, 6.0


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
        cliffs = np.flatnonzero((inner - outer > _CLIFF_MM2) & (inner > 2 * outer))
        ends.append(int(cliffs[-1]) + 2 if len(cliffs) else 0)
    if not any(ends) or len(areas) - sum(ends) < 4:
        return image
    return image.slices(slice(ends[0], len(areas) - ends[1]))


def padding(scan: Volume, window: Window = (slice(None),) * 3) -> Array:
    """Where in a window of the scan nothing was reconstructed: empty slices, and around the circle.

    What a planning system blanks differs from slice to slice, and does not count: it keeps the
    contoured structures whole, so their edge against the blank is a true one.
    """
    axial = 2 - int(np.abs(scan.grid.axes_mm[2] / scan.grid.spacing_mm).argmax())

    def blank_along(*axes: int) -> Array:
        through = tuple(slice(None) if n in axes else part for n, part in enumerate(window))
        return np.asarray(scan.array[through].max(axis=axes, keepdims=True) <= BLANK_HU)

    return np.asarray(blank_along(axial) | blank_along(*{0, 1, 2} - {axial}))
