"""Judges each structure of a result without any ground truth."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from ctatlas.imaging.masks import window_of
from ctatlas.model.atlas import Signs
from ctatlas.model.verdict import ABSENT, CUT, REVIEW, Verdict
from ctatlas.model.volume import Volume
from ctatlas.organs.signs import doubt, oddities

#: About one sound result in six has more doubt than this, and most poor ones do.
_MOST_DOUBT = 0.9
#: Below this accord a result is doubtful even if the atlas's members do no better.
_LEAST_ACCORD = 0.35
#: A solid organ's place holds less fat and gas than the first, and once it is gone so much more.
_SOLID_FAT, _GONE_FAT = 0.2, 0.25
#: A structure that is usually this certain is gone if so little of it is found.
_RELIABLE, _GONE_FILL = 0.85, 0.4
_BLANK_HU = -1000
_LEAST_CONTACT_MM2 = 100.0

OUT_OF_VIEW = Verdict(CUT, "it lies outside the field of view")


def is_absent(signs: Signs, usual: Signs) -> bool:
    """Whether other tissue has taken the structure's place, so that any contour would be wrong."""
    replaced = usual.fat < _SOLID_FAT and signs.fat > usual.fat + _GONE_FAT
    shrunk = usual.certainty > _RELIABLE and signs.fill < _GONE_FILL * usual.fill
    return replaced or shrunk


def _touches(found: Volume, whole: Volume, *, at_its_edge: bool) -> bool:
    """Whether a mask reaches a face of its crop that is, or is not, a face of the whole too."""
    return any(
        edge == at_its_edge and bool(found.array.take(end, axis).any())
        for axis, part in enumerate(window_of(found, whole.grid))
        for end, edge in ((0, part.start == 0), (-1, part.stop == whole.grid.shape[axis]))
    )


def is_cut(found: Volume, scan: Volume) -> bool:
    """Whether a mask on a crop of the scan reaches its edge, or padding where nothing was seen."""
    if _touches(found, scan, at_its_edge=True):
        return True
    hu = scan.array[window_of(found, scan.grid)]
    if (least := hu.min()) > _BLANK_HU:
        return False
    # Gas is noisy, but padding has one value.
    blank = ndimage.minimum_filter(hu == least, (1, 3, 3))
    contact = np.count_nonzero(ndimage.maximum_filter(blank, (3, 5, 5)) & found.array)
    return bool(contact * (1000 * scan.grid.voxel_ml) ** (2 / 3) > _LEAST_CONTACT_MM2)


def judge(signs: Signs, usual: Signs, odds: Volume | None, image: Volume, *, cut: bool) -> Verdict:
    """The verdict on a structure that was looked for in `image`, with the `odds` that were kept."""
    if odds is None:
        return Verdict(ABSENT, "it was not found where the atlas expects it")
    reasons = []
    if doubt(signs, usual, whole=not cut) > _MOST_DOUBT or signs.accord < _LEAST_ACCORD:
        odd = oddities(signs, usual, whole=not cut)
        reasons = sorted(odd, key=lambda reason: -odd[reason])[:2]
        reasons = reasons[:1] + [reason for reason in reasons[1:] if odd[reason] > 1]
    if is_absent(signs, usual):
        reasons.append("it may be absent")
    if _touches(Volume(odds.array > 0, odds.grid), image, at_its_edge=False):
        reasons.append("it goes on beyond where the atlas looks for it")
    if cut:
        state = REVIEW if reasons else CUT
        return Verdict(state, "; ".join([*reasons, "the field of view cuts it"]))
    return Verdict(REVIEW, "; ".join(reasons)) if reasons else Verdict()
