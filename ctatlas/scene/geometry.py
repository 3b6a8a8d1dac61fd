"""Nodes as the library's volumes and points: RAS becomes LPS, and parent transforms are applied."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import slicer
import vtk
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from ctatlas.model.grid import Array, Grid, affine_matrix, apply_affine
from ctatlas.model.volume import Volume

#: Slicer's classes have no types.
Node: TypeAlias = Any

#: From RAS to LPS, and back.
FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])
#: A transform that departs from an affine one by fewer voxels needs no resampling.
_NEGLIGIBLE = 0.05
_SAMPLES = 49
#: A transform can be slow, above all in reverse. Between points so near it is taken as linear.
_LATTICE_MM = 3


def flipped(points: Array) -> Array:
    return np.asarray(points * FLIP.diagonal()[:3])


def vtk_matrix(matrix: Array) -> Any:
    return slicer.util.vtkMatrixFromArray(np.ascontiguousarray(matrix))


def vtk_points(points: Array) -> Any:
    result = vtk.vtkPoints()
    result.SetData(numpy_to_vtk(np.ascontiguousarray(points, float), deep=True))
    return result


def to_frame(node: Node, frame: Node = None) -> Any:
    """The RAS transform from a node to the children of the transform `frame`, or to the world."""
    transform = vtk.vtkGeneralTransform()
    between = slicer.vtkMRMLTransformNode.GetTransformBetweenNodes
    between(node.GetParentTransformNode(), frame, transform)
    return transform


def carried(points_lps: Array, transform: Any) -> Array:
    result = vtk.vtkPoints()
    result.SetDataTypeToDouble()
    transform.TransformPoints(vtk_points(flipped(points_lps)), result)
    return flipped(vtk_to_numpy(result.GetData()))


def from_image(image: Any, index_to_ras: Any) -> Volume:
    """The voxels are shared with the image, not copied."""
    array = vtk_to_numpy(image.GetPointData().GetScalars())
    matrix = FLIP @ slicer.util.arrayFromVTKMatrix(index_to_ras)
    grid = Grid(image.GetDimensions(), matrix @ affine_matrix(np.eye(3), image.GetExtent()[::2]))
    return Volume(array.reshape(grid.shape), grid)


def to_image(volume: Volume, image: Any = None, *, copy: bool = True) -> Any:
    """The voxels alone, without their place."""
    image = image or vtk.vtkImageData()
    image.SetDimensions(volume.grid.size)
    image.GetPointData().SetScalars(numpy_to_vtk(volume.array.ravel(), deep=copy))
    return image


def own_volume(node: Node) -> Volume:
    """A volume node's voxels before any parent transform."""
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    return from_image(node.GetImageData(), matrix)


def _resliced(volume: Volume, transform: Any, grid: Grid, *, labels: bool) -> Volume:
    to_source = vtk.vtkGeneralTransform()
    to_source.PostMultiply()
    to_source.Concatenate(vtk_matrix(FLIP @ grid.index_to_lps))
    to_source.Concatenate(transform.GetInverse())
    to_source.Concatenate(vtk_matrix(volume.grid.lps_to_index @ FLIP))
    steps = np.maximum(_LATTICE_MM // grid.spacing_mm, 1)
    lattice = vtk.vtkTransformToGrid()
    lattice.SetInput(to_source)
    lattice.SetGridScalarTypeToFloat()
    lattice.SetGridSpacing(steps)
    lattice.SetGridExtent([end for n in np.array(grid.size) // steps for end in (0, int(n) + 1)])
    lattice.Update()
    sampled = vtk.vtkGridTransform()
    sampled.SetDisplacementGridData(lattice.GetOutput())
    reslice = vtk.vtkImageReslice()
    reslice.SetInputData(to_image(volume, copy=False))
    reslice.SetResliceTransform(sampled)
    reslice.SetInterpolationMode(0 if labels else 1)
    reslice.SetMirror(not labels)
    reslice.SetOutputOrigin(0, 0, 0)
    reslice.SetOutputSpacing(1, 1, 1)
    reslice.SetOutputExtent([end for count in grid.size for end in (0, count - 1)])
    reslice.Update()
    return from_image(reslice.GetOutput(), vtk_matrix(FLIP @ grid.index_to_lps))


def transformed(volume: Volume, transform: Any, *, labels: bool = False) -> Volume:
    """The volume where a RAS transform puts it. Its voxels are kept if the transform is affine.

    Otherwise it is resampled on the nearest affine grid. That holds all of `labels`, but of a scan
    only a box full of data: padding would hide that the field of view cuts an organ.
    """
    lines = (np.linspace(-0.5, count - 0.5, _SAMPLES) for count in volume.grid.size)
    indices = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, 3)
    if not labels:
        indices = np.clip(indices, 0, np.array(volume.grid.size) - 1)
    points = carried(volume.grid.to_lps(indices), transform)
    fit = np.linalg.lstsq(np.column_stack([indices, np.ones(len(indices))]), points)[0].T
    grid = Grid(volume.grid.size, affine_matrix(fit[:, :3], fit[:, 3]))
    reached = apply_affine(grid.lps_to_index, points)
    if np.abs(reached - indices).max() < _NEGLIGIBLE:
        return Volume(volume.array, grid)
    if labels:
        low, high = np.floor(reached.min(axis=0)) - 1, np.ceil(reached.max(axis=0)) + 1
    else:
        box = reached.reshape(_SAMPLES, _SAMPLES, _SAMPLES, 3)
        low = np.rint([box.take(0, axis)[..., axis].max() for axis in range(3)])
        high = np.rint([box.take(-1, axis)[..., axis].min() for axis in range(3)])
    window = tuple(slice(int(a), int(max(a, b)) + 1) for a, b in zip(low, high, strict=True))
    return _resliced(volume, transform, grid.cropped(window[::-1]), labels=labels)
