"""The choices that a user can make, declared once for the library and the command."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from ctatlas.model.errors import InputError

REGISTRATION_METHODS = ("dense", "affine")


def _number(default: float, low: float, high: float, about: str) -> Any:
    return field(default=default, metadata={"range": (low, high), "about": about})


def _choice(*choices: str, about: str) -> Any:
    return field(default=choices[0], metadata={"choices": choices, "about": about})


@dataclass(frozen=True)
class OrganSettings:
    """How an organ atlas is built and how it segments. The atlas keeps them."""

    spacing_mm: float = _number(2.0, 0.5, 6, "voxel size at which the atlas works")
    template_iterations: int = _number(
        3, 0, 10, "rounds of averaging the template; with 0 the reference scan is the template"
    )
    prior: str = _choice(
        "members",
        "population",
        about="register the atlas's members to each scan, or only its probability maps",
    )
    voters: int = _number(11, 1, 50, "the most members that vote on one structure")
    classifier: str = _choice(
        "learned", "tissue", about="tissue models with a learned correction, or without it"
    )
    core_probability: float = _number(
        0.96, 0.5, 1, "tissue models are trained where the prior is at least this"
    )
    beta: float = _number(1.5, 0, 10, "how strongly neighbouring voxels share a label")
    icm_tolerance: float = _number(
        0.005, 0, 1, "smoothing stops when a smaller share of the labelled voxels changes"
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, about = getattr(self, setting.name), setting.metadata
            if "choices" in about and value not in about["choices"]:
                raise InputError(f"{setting.name} is {value!r}. Use one of {about['choices']}.")
            if "range" in about and not about["range"][0] <= value <= about["range"][1]:
                low, high = about["range"]
                raise InputError(f"{setting.name} is {value}. Use a value from {low} to {high}.")


DEFAULTS = OrganSettings()
