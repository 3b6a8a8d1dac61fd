"""The one type that every registration returns."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ctatlas.model.grid import Array
from ctatlas.model.volume import Volume


@dataclass(frozen=True, eq=False)
class Transform:
    """Maps fixed points to moving points, in LPS millimetres: `x -> affine(x + u(x))`.

    `displacement` holds u as float32 [k, j, i, xyz]. It is interpolated linearly, and keeps its
    edge values outside its grid.
    """

    affine: Array = field(default_factory=lambda: np.eye(4))
    displacement: Volume | None = None
