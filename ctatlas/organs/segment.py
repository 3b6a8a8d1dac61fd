"""Segments a scan with an organ atlas."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ctatlas.imaging.algebra import serial_algebra
from ctatlas.imaging.masks import regridded, window_of, winners
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.errors import InputError
from ctatlas.model.segmentation import Measurement, Segmentation
from ctatlas.model.structure import Structure
from ctatlas.model.volume import Volume
from ctatlas.organs.bayes import classify
from ctatlas.organs.correction import SURE, correct
from ctatlas.organs.locate import OTHER_REGION, locate
from ctatlas.organs.network import sigmoid
from ctatlas.organs.prior import PRIORS


@serial_algebra()
def segment(atlas: OrganAtlas, scan: Volume, progress: Progress = SILENT) -> Segmentation:
    """Label the atlas's structures in `scan`, on the scan's own grid."""
    locating, expecting, classifying, finishing = progress.split(2, 10, 3, 1)
    locating.report(0, "Finding the region")
    target = locate(atlas, scan)
    priors = PRIORS[atlas.settings.prior](atlas, target, expecting)
    log_odds = classify(target.image, priors, atlas.settings)
    if atlas.corrector:
        log_odds = correct(atlas, target.image, priors, log_odds, classifying)
    log_odds = {name: odds.clipped((-SURE, SURE)) for name, odds in log_odds.items()}
    result = _on_grid(scan, atlas.structures, log_odds)
    if not any(found.volume_ml for found in result.measurements):
        raise InputError(OTHER_REGION)
    finishing.report(1, "Measuring")
    return result


def _on_grid(
    scan: Volume, structures: tuple[Structure, ...], log_odds: Mapping[str, Volume]
) -> Segmentation:
    """Interpolate the odds, not the labels, so that edges are finer than the atlas's voxels."""
    fine = {}
    for structure in structures:
        odds = log_odds.get(structure.name)
        if odds and (found := Volume(odds.array > 0, odds.grid).trimmed(2)):
            fine[structure.value] = regridded(odds.around(found.grid.corners_lps()), scan.grid)
    placed = {value: odds for value, odds in fine.items() if odds}
    labels = Volume(winners(placed, scan.grid), scan.grid)
    measurements = (_measured(s, scan, labels, placed.get(s.value)) for s in structures)
    return Segmentation(labels, tuple(measurements), log_odds)


def _measured(
    structure: Structure, scan: Volume, labels: Volume, box: Volume | None
) -> Measurement:
    window = window_of(box, scan.grid) if box else (slice(0, 0),) * 3
    inside = labels.array[window] == structure.value
    hu = scan.array[window][inside]
    if not hu.size:
        return Measurement(structure, 0.0, float("nan"), cut=False)
    cut = any(
        (part.start == 0 and inside.take(0, axis).any())
        or (part.stop == scan.grid.shape[axis] and inside.take(-1, axis).any())
        for axis, part in enumerate(window)
    )
    return Measurement(structure, hu.size * scan.grid.voxel_ml, float(hu.mean()), cut)


def probability_percent(segmentation: Segmentation, name: str) -> Volume:
    """A structure's probability from 0 to 100, as uint8 on the scan's grid."""
    grid, odds = segmentation.labels.grid, segmentation.log_odds.get(name)
    percent = np.zeros(grid.shape, np.uint8)
    if odds and (fine := regridded(odds, grid)):
        percent[window_of(fine, grid)] = np.rint(100 * sigmoid(fine.array))
    return Volume(percent, grid)
