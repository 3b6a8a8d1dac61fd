"""Meshes and their surfaces, through VTK. All are in LPS millimetres, and say so."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray
from vtkmodules.vtkCommonCore import vtkPoints, vtkStringArray
from vtkmodules.vtkCommonDataModel import VTK_TETRA, vtkCellArray, vtkPolyData, vtkUnstructuredGrid
from vtkmodules.vtkIOXML import vtkXMLPolyDataWriter, vtkXMLUnstructuredGridWriter

from ctatlas.files.atomic import replacing
from ctatlas.model.grid import Array
from ctatlas.model.mesh import TetMesh, outer_faces


def _cells(corners: Array) -> Any:
    cells = vtkCellArray()
    cells.SetData(corners.shape[1], numpy_to_vtkIdTypeArray(corners.astype(np.int64).ravel(), True))
    return cells


def _fill(data: Any, mesh: TetMesh, points_lps: Array, cell_arrays: dict[str, Array]) -> None:
    data.SetPoints(vtkPoints())
    data.GetPoints().SetData(numpy_to_vtk(points_lps, True))
    for name, values in cell_arrays.items():
        array = numpy_to_vtk(values, True)
        array.SetName(name)
        data.GetCellData().AddArray(array)
    # Slicer takes the frame from the field SPACE.
    bones = json.dumps({structure.value: structure.name for structure in mesh.structures})
    for name, text in {"SPACE": "LPS", "units": "mm", "bone_names": bones}.items():
        strings = vtkStringArray()
        strings.SetName(name)
        strings.InsertNextValue(text)
        data.GetFieldData().AddArray(strings)


def _xml(writer: Any, data: Any) -> bytes:
    writer.SetInputData(data)
    writer.SetDataModeToBinary()
    writer.SetCompressionLevel(1)
    writer.WriteToOutputStringOn()
    writer.Write()
    return str(writer.GetOutputString()).encode()


def mesh_vtu(mesh: TetMesh, density: Array | None = None) -> bytes:
    """The content of a `.vtu` file."""
    arrays = {"bone": mesh.bones.astype(np.int32)}
    if density is not None:
        # The mean of a Bernstein polynomial over its element is that of its coefficients.
        arrays |= {"mean_hu": density.mean(axis=1), "bernstein_hu": density}
    grid = vtkUnstructuredGrid()
    grid.SetCells(VTK_TETRA, _cells(mesh.elements))
    _fill(grid, mesh, mesh.points_lps, arrays)
    return _xml(vtkXMLUnstructuredGridWriter(), grid)


def write_mesh(mesh: TetMesh, path: str | Path, density: Array | None = None) -> None:
    """Write a `.vtu` file in which each element has its bone and any density."""
    with replacing(Path(path)) as scratch:
        scratch.write_bytes(mesh_vtu(mesh, density))


def write_surface(mesh: TetMesh, path: str | Path) -> None:
    """Write the outer triangles, each with its bone, as a `.vtp` file."""
    triangles, owners = outer_faces(mesh.elements)
    used, renumbered = np.unique(triangles, return_inverse=True)
    surface = vtkPolyData()
    surface.SetPolys(_cells(renumbered.reshape(-1, 3)))
    _fill(surface, mesh, mesh.points_lps[used], {"bone": mesh.bones[owners].astype(np.int32)})
    with replacing(Path(path)) as scratch:
        scratch.write_bytes(_xml(vtkXMLPolyDataWriter(), surface))
