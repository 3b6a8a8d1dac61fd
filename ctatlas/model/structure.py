"""Structures are known by name, however the name is spelt."""

from __future__ import annotations

import colorsys
import re
import unicodedata
from dataclasses import dataclass

_SIDES = {"r": "right", "rt": "right", "right": "right", "l": "left", "lt": "left", "left": "left"}

#: Spellings, with their words run together, and the spelling that they stand for.
_SYNONYMS = {
    "cord": "spinalcord",
    "myelon": "spinalcord",
    "urinarybladder": "bladder",
    "oesophagus": "esophagus",
    "parotidgland": "parotid",
    "glndparotid": "parotid",
    "bonemandible": "mandible",
    "aaorta": "aorta",
    "ivc": "inferiorvenacava",
    "postcava": "inferiorvenacava",
    "adrenalgland": "adrenal",
    "glndadrenal": "adrenal",
    "hipbone": "hip",
}

#: The four of Park's Figure 2, and others that stand out beside them.
_COLOURS = {
    "liver": (221, 80, 70),
    "right kidney": (70, 190, 90),
    "left kidney": (70, 130, 240),
    "spinalcord": (240, 215, 60),
    "spleen": (180, 110, 220),
    "aorta": (255, 130, 190),
    "stomach": (245, 150, 50),
    "pancreas": (60, 210, 210),
    "gallbladder": (170, 220, 70),
}


def structure_key(name: str) -> str:
    """The same text for every spelling: "Kidney_R", "right kidney" and "kidneyRight"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    words = [word for word in re.split(r"[\s_.,()-]+", spaced.casefold()) if word]
    sides = [word for word in words if word in _SIDES]
    rest = "".join(word for word in words if word not in _SIDES)
    # "L 1" is a vertebra, not a left one.
    if len(sides) != 1 or not rest or rest.isdigit():
        return _SYNONYMS.get("".join(words), "".join(words))
    return f"{_SIDES[sides[0]]} {_SYNONYMS.get(rest, rest)}"


def other_side(key: str) -> str:
    """The key of the same structure on the other side, or the key itself if it has no side."""
    side, _, rest = key.partition(" ")
    return f"{'left' if side == 'right' else 'right'} {rest}" if rest else key


@dataclass(frozen=True)
class Structure:
    """Something that is labelled, and its value in the label maps that are written."""

    name: str
    value: int

    @property
    def key(self) -> str:
        return structure_key(self.name)

    @property
    def colour(self) -> tuple[int, ...]:
        """Red, green and blue, from 0 to 255."""
        spread = colorsys.hsv_to_rgb(self.value * 0.618 % 1, 0.55, 0.95)
        return _COLOURS.get(self.key, tuple(round(255 * part) for part in spread))
