"""Copies nodes to files for the command, in world space. The nodes are never changed."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import slicer
import vtk
from vtkmodules.util.numpy_support import vtk_to_numpy

from ctatlas.files.landmarks import write_landmarks
from ctatlas.model.errors import InputError
from ctatlas.model.mesh import Landmarks
from ctatlas.scene import geometry
from ctatlas.scene.geometry import FLIP, Node
from ctatlas.scene.scratch import file_name

LABELMAP = "Binary labelmap"


def in_scene(node: Node) -> bool:
    return node is not None and bool(slicer.mrmlScene.IsNodePresent(node))


def _path(node: Node, folder: Path, ending: str, name: str = "") -> Path:
    if not in_scene(node):
        raise InputError("An input is not in the scene. Choose it again.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (file_name(name or node.GetName()) + ending)


def _full(path: Path) -> InputError:
    return InputError(f"Cannot write in {path.parent}. Check the free space there.")


def check_scan(node: Node) -> None:
    image = node.GetImageData()
    if not image or min(image.GetDimensions()) < 2 or image.GetNumberOfScalarComponents() != 1:
        raise InputError(f"{node.GetName()} is not a 3D scan. Choose a CT volume.")


def scan_file(node: Node, folder: Path, name: str = "") -> Path:
    path = _path(node, folder, ".nrrd", name)
    check_scan(node)
    scan = geometry.own_volume(node)
    if node.GetParentTransformNode():
        scan = geometry.transformed(scan, geometry.to_frame(node))
    writer = slicer.vtkTeemNRRDWriter()
    writer.SetFileName(str(path))
    writer.SetInputData(geometry.to_image(scan, copy=False))
    writer.SetIJKToRASMatrix(geometry.vtk_matrix(FLIP @ scan.grid.index_to_lps))
    writer.SetUseCompression(False)
    writer.Write()
    if writer.GetWriteError() or path.stat().st_size < scan.array.nbytes:
        raise _full(path)
    return path


def is_drawn(segment: Node) -> bool:
    labels = segment.GetRepresentation(LABELMAP)
    if labels is None:
        return True
    scalars = None if labels.IsEmpty() else labels.GetPointData().GetScalars()
    return scalars is not None and bool((vtk_to_numpy(scalars) == segment.GetLabelValue()).any())


def _as_labelmaps(node: Node, scan: Node) -> Node:
    """A copy outside the scene, with label maps even if the original has surfaces or contours."""
    copy = slicer.vtkMRMLSegmentationNode()
    segmentation = copy.GetSegmentation()
    segmentation.DeepCopy(node.GetSegmentation())
    if segmentation.GetSourceRepresentationName() != LABELMAP:
        if in_scene(scan):
            copy.SetReferenceImageGeometryParameterFromVolumeNode(scan)
        segmentation.CreateRepresentation(LABELMAP, True)
        segmentation.SetSourceRepresentationName(LABELMAP)
    return copy


def labels_file(
    node: Node, folder: Path, name: str = "", *, scan: Node = None, frame: Node = None
) -> Path:
    """A segmentation, with all its layers. `frame` is a transform node to write it under."""
    path = _path(node, folder, ".seg.nrrd", name)
    copy = _as_labelmaps(node, scan)
    segmentation = copy.GetSegmentation()
    layers = [segmentation.GetLayerDataObject(n) for n in range(segmentation.GetNumberOfLayers())]
    layers = [layer for layer in layers if layer and not layer.IsEmpty()]
    if not any(vtk_to_numpy(layer.GetPointData().GetScalars()).any() for layer in layers):
        raise InputError(f"{node.GetName()} is empty. Draw its segments in the Segment Editor.")
    if node.GetParentTransformNode() is not frame:
        segmentation.SetConversionParameter("Reference image geometry", "")
        for layer in layers:
            matrix = vtk.vtkMatrix4x4()
            layer.GetImageToWorldMatrix(matrix)
            labels = geometry.from_image(layer, matrix).bordered(1)
            labels = geometry.transformed(labels, geometry.to_frame(node, frame), labels=True)
            geometry.to_image(labels, layer)
            layer.SetImageToWorldMatrix(geometry.vtk_matrix(FLIP @ labels.grid.index_to_lps))
    storage = slicer.vtkMRMLSegmentationStorageNode()
    storage.SetFileName(str(path))
    storage.SetUseCompression(False)
    if not storage.WriteData(copy):
        raise _full(path)
    return path


def placed(node: Node) -> list[int]:
    """The control points that have a position. The others read as the origin."""
    status = node.GetNthControlPointPositionStatus
    return [n for n in range(node.GetNumberOfControlPoints()) if status(n) == node.PositionDefined]


def points_file(node: Node, folder: Path, name: str = "", *, some: bool = False) -> Path:
    """With `some`, points that are not placed are left out; otherwise they are refused."""
    path, kept = _path(node, folder, ".mrk.json", name), placed(node)
    labels = [node.GetNthControlPointLabel(n) for n in range(node.GetNumberOfControlPoints())]
    if not kept or (len(kept) < len(labels) and not some):
        lacking = ", ".join(label for n, label in enumerate(labels) if n not in kept)
        raise InputError(f"Place the points of {node.GetName()} first. {lacking}".strip())
    points = np.array([node.GetNthControlPointPositionWorld(n) for n in kept])
    write_landmarks(Landmarks(tuple(labels[n] for n in kept), geometry.flipped(points)), path)
    return path


def mesh_file(node: Node, folder: Path, name: str = "") -> Path:
    """A tetrahedral model with all its arrays."""
    path = _path(node, folder, ".vtu", name)
    if not node.GetUnstructuredGrid():
        raise InputError(f"{node.GetName()} is only a surface. Choose a tetrahedral mesh.")
    mesh = vtk.vtkUnstructuredGrid()
    mesh.ShallowCopy(node.GetMesh())
    points = geometry.flipped(slicer.util.arrayFromModelPoints(node))
    mesh.SetPoints(geometry.vtk_points(geometry.carried(points, geometry.to_frame(node))))
    space = vtk.vtkStringArray()
    space.SetName("SPACE")
    space.InsertNextValue("LPS")
    mesh.GetFieldData().AddArray(space)
    writer = vtk.vtkXMLUnstructuredGridWriter()
    writer.SetFileName(str(path))
    writer.SetInputData(mesh)
    writer.SetCompressorTypeToNone()
    if not writer.Write():
        raise _full(path)
    return path
