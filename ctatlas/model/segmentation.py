"""What segmenting a scan gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ctatlas.model.structure import Structure
from ctatlas.model.volume import Volume


@dataclass(frozen=True)
class Measurement:
    """One structure in one scan."""

    structure: Structure
    volume_ml: float
    #: NaN for a structure that was not found.
    mean_hu: float
    #: Whether it reaches the edge of the scan, so that its true volume may be larger.
    cut: bool

    @property
    def note(self) -> str:
        if not self.volume_ml:
            return "not found"
        return "cut by the field of view" if self.cut else ""


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The atlas's structures in one scan."""

    #: Each structure's `value`, and 0 elsewhere, on exactly the scan's grid.
    labels: Volume
    measurements: tuple[Measurement, ...]
    #: By structure name, at the atlas's voxel size and cropped. Missing if it is not in view.
    log_odds: Mapping[str, Volume]

    @property
    def structures(self) -> tuple[Structure, ...]:
        return tuple(measurement.structure for measurement in self.measurements)
