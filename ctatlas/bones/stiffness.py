"""From Hounsfield units to each element's density and Young's modulus."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctatlas.bones.density import bernstein, degree_of, density_at, quadrature
from ctatlas.bones.distance import Surface
from ctatlas.bones.inside import NOWHERE, barycentric
from ctatlas.imaging.compiled import kernel
from ctatlas.imaging.vectors import point_at
from ctatlas.jobs.threads import thread_map
from ctatlas.model.bone_settings import ASH_SHARE, LAWS, ExportSettings
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array
from ctatlas.model.mesh import TetMesh, face_pairs, outer_faces

#: Typical of clinical scanners: 800 mg/cm3 of mineral reads about 1070 HU.
_NOMINAL_SLOPE = 0.75
_CHUNK = 10_000
_MOST_STEPS = 30
#: Marrow is about as heavy as water, but is no part of the apparent density; this avoids zero mass.
_LEAST_G_CM3 = 0.01


@dataclass(frozen=True)
class Calibration:
    """Mineral density in mg/cm3 is `slope * HU + intercept`. It is taken as that of the ash."""

    slope: float = _NOMINAL_SLOPE
    intercept: float = 0.0

    def __post_init__(self) -> None:
        if not (0.1 <= self.slope <= 5 and abs(self.intercept) <= 500):
            raise InputError(
                f"A calibration of {self.slope:g} * HU + {self.intercept:g} is not one for mg/cm3, "
                "where the slope is near 0.75. If it is in g/cm3, multiply both by 1000."
            )

    def ash_g_cm3(self, hu: Array) -> Array:
        return np.asarray(np.maximum(self.slope * hu + self.intercept, 0) / 1000)


@kernel
def _walk(
    points: Array, elements: Array, neighbours: Array, starts: Array, targets: Array
) -> tuple[Array, Array]:
    """From element to element towards each target. `NOWHERE` if the way leads out of the bone."""
    owners, weights = starts.copy(), np.zeros((len(starts), 4))
    for n in range(len(starts)):
        here, owners[n] = starts[n], NOWHERE
        for _ in range(_MOST_STEPS):
            found = barycentric(points, elements[here], point_at(targets, n))
            way, least = NOWHERE, -1e-9
            for corner in range(4):
                weights[n, corner] = found[corner]
                if found[corner] < least and neighbours[here, corner] != NOWHERE:
                    way, least = neighbours[here, corner], found[corner]
            if way == NOWHERE:
                owners[n] = here if min(found) >= -1e-9 else NOWHERE
                break
            here = way
    return owners, weights


class _Deblurring:
    """A scan blurs bone with the tissue around it, so its outermost layer reads too low.

    Within `depth_mm` of the surface, a point takes the value at that depth if that is higher.
    """

    def __init__(self, mesh: TetMesh, density: Array, depth_mm: float) -> None:
        self._mesh, self._density, self._depth_mm = mesh, density, depth_mm
        pairs, self._neighbours = face_pairs(mesh.elements), np.full(mesh.elements.shape, NOWHERE)
        self._neighbours.flat[pairs] = pairs[:, ::-1] // 4
        triangles, owners = outer_faces(mesh.elements)
        self._surfaces = {
            s.value: Surface(mesh.points_lps, triangles[mesh.bones[owners] == s.value])
            for s in mesh.structures
        }

    def corrected(self, part: Array, places: Array, hu: Array) -> Array:
        """`hu` is [element, place] for a `part` of one bone and barycentric `places`."""
        mesh, surface = self._mesh, self._surfaces[self._mesh.bones[part[0]]]
        points = places @ mesh.points_lps[mesh.elements[part]]
        depths_mm, normals = surface.nearest_to_clusters(points)
        near = np.flatnonzero(depths_mm < self._depth_mm)
        steps = normals.reshape(-1, 3)[near] * (self._depth_mm - depths_mm.flat[near])[:, None]
        starts, targets = part[near // len(places)], points.reshape(-1, 3)[near] - steps
        owners, weights = _walk(mesh.points_lps, mesh.elements, self._neighbours, starts, targets)
        inside, hu = owners != NOWHERE, hu.copy()
        deeper = density_at(self._density, owners[inside], weights[inside])
        hu.flat[near[inside]] = np.maximum(hu.flat[near[inside]], deeper)
        return hu


def _parts(mesh: TetMesh) -> Iterator[Array]:
    for structure in mesh.structures:
        own = np.flatnonzero(mesh.bones == structure.value)
        yield from np.array_split(own, math.ceil(len(own) / _CHUNK))


def element_properties(
    mesh: TetMesh,
    density: Array,
    voxel_mm: float,
    calibration: Calibration,
    settings: ExportSettings,
) -> tuple[Array, Array]:
    """Each element's mean modulus in MPa and apparent density in g/cm3.

    The law is applied at each point and then integrated: it is convex, so applying it to the mean
    density would make elements with a thin cortex too soft.
    """
    law, (places, weights) = LAWS[settings.law], quadrature(3)
    basis, depth_mm = bernstein(places, degree_of(density)).T, settings.partial_volume * voxel_mm
    deblurring = _Deblurring(mesh, density, depth_mm) if depth_mm else None
    # Metal is no denser than the stiffest bone that is allowed.
    densest = (settings.most_modulus_mpa / law.factor) ** (1 / law.power)
    moduli, apparent, share = *np.empty((2, len(density))), 1 if law.of_ash else ASH_SHARE

    def integrate(part: Array) -> None:
        hu = density[part] @ basis
        hu = deblurring.corrected(part, places, hu) if deblurring else hu
        measure = np.minimum(calibration.ash_g_cm3(hu) / share, densest)
        moduli[part] = (law.factor * measure**law.power) @ weights
        apparent[part] = measure @ weights * share / ASH_SHARE

    list(thread_map(integrate, _parts(mesh)))
    return np.maximum(moduli, settings.least_modulus_mpa), np.maximum(apparent, _LEAST_G_CM3)


def binned(moduli_mpa: Array, settings: ExportSettings) -> Array:
    """Each element's material. The bins are of equal ratio, and empty ones are left out."""
    bounds = np.geomspace(
        settings.least_modulus_mpa, settings.most_modulus_mpa, settings.materials + 1
    )
    return np.unique(np.digitize(moduli_mpa, bounds[1:-1]), return_inverse=True)[1]
