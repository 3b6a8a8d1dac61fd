"""Tetrahedral meshes, and points that are tied to them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ctatlas.model.grid import Array
from ctatlas.model.structure import Structure

#: The corners of a tetrahedron's faces, anticlockwise from outside.
FACES = np.array([[1, 2, 3], [0, 3, 2], [0, 1, 3], [0, 2, 1]])
EDGES = np.array([[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]])


@dataclass(frozen=True, eq=False)
class TetMesh:
    """Four-node tetrahedra of positive volume. Bones share no vertex."""

    points_lps: Array
    #: Vertex numbers as int32 [element, 4].
    elements: Array
    #: The `value` of each element's structure.
    bones: Array
    structures: tuple[Structure, ...]

    def at(self, points_lps: Array) -> TetMesh:
        """The same elements with the vertices elsewhere."""
        return replace(self, points_lps=np.asarray(points_lps, np.float64))

    def volumes_ml(self) -> Array:
        """Of each element; negative if it is inverted."""
        a, b, c = (self.points_lps[self.elements[:, n]] for n in (1, 2, 3))
        origin = self.points_lps[self.elements[:, 0]]
        return np.asarray((np.cross(a - origin, b - origin) * (c - origin)).sum(axis=1) / 6000)


def face_pairs(elements: Array) -> Array:
    """[pair, 2] of the faces that two elements share. Face f of element e is number 4 e + f."""
    corners = np.sort(elements[:, FACES].reshape(-1, 3), axis=1).astype(np.int64)
    count = int(elements.max()) + 1
    keys = (corners[:, 0] * count + corners[:, 1]) * count + corners[:, 2]
    order = np.argsort(keys)
    same = np.flatnonzero(np.diff(keys[order]) == 0)
    return np.column_stack([order[same], order[same + 1]])


def outer_faces(elements: Array) -> tuple[Array, Array]:
    """The surface's triangles, anticlockwise from outside, and the element of each."""
    outer = np.ones(4 * len(elements), bool)
    outer[face_pairs(elements)] = False
    owners, faces = np.divmod(np.flatnonzero(outer), 4)
    return elements[owners[:, None], FACES[faces]], owners


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Named points."""

    names: tuple[str, ...]
    points_lps: Array


@dataclass(frozen=True, eq=False)
class Anchors:
    """Named points that move with a mesh, each a weighted sum of vertices."""

    names: tuple[str, ...]
    vertices: Array
    weights: Array

    def on(self, points_lps: Array) -> Landmarks:
        return Landmarks(
            self.names, np.einsum("lv,lvx->lx", self.weights, points_lps[self.vertices])
        )
