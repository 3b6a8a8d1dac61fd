"""Results as new nodes. No node is ever reused, so running again loses nobody's edits."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import slicer

from ctatlas.model.errors import InputError
from ctatlas.model.mesh import Landmarks
from ctatlas.model.structure import Structure
from ctatlas.model.volume import Volume
from ctatlas.scene import geometry
from ctatlas.scene.geometry import FLIP, Node
from ctatlas.scene.inputs import in_scene

#: Window and level in HU.
SOFT_TISSUE, BONE = (400, 40), (1400, 300)
IVORY = (0.93, 0.88, 0.76)
SOURCE = "CTAtlas.source"


def new_node(kind: str, name: str) -> Node:
    scene = slicer.mrmlScene
    return scene.AddNewNodeByClass(f"vtkMRML{kind}Node", scene.GenerateUniqueName(name))


def _read(kind: str, storage_kind: str, path: Path, name: str) -> Node:
    """The node keeps no link to the file, which may be temporary, and counts as unsaved."""
    node, storage = new_node(kind, name), new_node(f"{storage_kind}Storage", name + " storage")
    storage.SetFileName(str(path))
    read = storage.ReadData(node)
    slicer.mrmlScene.RemoveNode(storage)
    if not read:
        slicer.mrmlScene.RemoveNode(node)
        raise InputError(f"Slicer cannot load {path}. Check the file.")
    node.StorableModified()
    return node


def volume_node(volume: Volume, name: str, window: tuple[float, float] = SOFT_TISSUE) -> Node:
    node = new_node("ScalarVolume", name)
    node.SetIJKToRASMatrix(geometry.vtk_matrix(FLIP @ volume.grid.index_to_lps))
    node.SetAndObserveImageData(geometry.to_image(volume))
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().AutoWindowLevelOff()
    node.GetDisplayNode().SetWindowLevel(*window)
    return node


def segments(node: Node) -> list[Node]:
    segmentation = node.GetSegmentation()
    return [segmentation.GetNthSegment(n) for n in range(segmentation.GetNumberOfSegments())]


def source_of(node: Node) -> Node:
    """The volume that a result was made from or drawn on, or None."""
    role = slicer.vtkMRMLSegmentationNode.GetReferenceImageGeometryReferenceRole()
    return node.GetNodeReference(SOURCE) or node.GetNodeReference(role)


def belongs_to(node: Node, volume: Node) -> Node:
    """Note the source, and file the node in its study. It may have been deleted meanwhile."""
    if in_scene(volume):
        node.SetNodeReferenceID(SOURCE, volume.GetID())
        tree = slicer.mrmlScene.GetSubjectHierarchyNode()
        own, source = tree.GetItemByDataNode(node), tree.GetItemByDataNode(volume)
        if own and source:
            tree.SetItemParent(own, tree.GetItemParent(source))
        if node.IsA("vtkMRMLSegmentationNode"):
            node.SetNodeReferenceID(node.GetReferenceImageGeometryReferenceRole(), volume.GetID())
    return node


def segmentation_node(path: Path, name: str) -> Node:
    node = _read("Segmentation", "Segmentation", path, name)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetOpacity2DFill(0.2)
    return node


def blank_segmentation(volume: Node, names: Iterable[str], title: str = "labels") -> Node:
    """A segmentation on the volume's grid, with an empty standard segment for each name."""
    node = new_node("Segmentation", f"{volume.GetName()} {title}")
    node.CreateDefaultDisplayNodes()
    node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    node.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    add_missing_segments(node, names)
    return belongs_to(node, volume)


def add_missing_segments(node: Node, names: Iterable[str]) -> None:
    known = {Structure(segment.GetName(), 0).key for segment in segments(node)}
    for value, name in enumerate(names, len(known) + 1):
        structure = Structure(name, value)
        if structure.key in known:
            continue
        known.add(structure.key)
        key = node.GetSegmentation().AddEmptySegment("", name, np.divide(structure.colour, 255))
        if structure.terminology:
            segment = node.GetSegmentation().GetSegment(key)
            segment.SetTag("TerminologyEntry", structure.terminology.slicer_entry)


def _point_list(name: str) -> Node:
    node = new_node("MarkupsFiducial", name)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetGlyphScale(2)
    node.GetDisplayNode().SetTextScale(2.5)
    return node


def points_node(landmarks: Landmarks, name: str) -> Node:
    """They can be moved, but not added to or deleted, since they are matched by name."""
    node = _point_list(name)
    for label, point in zip(landmarks.names, geometry.flipped(landmarks.points_lps), strict=True):
        node.AddControlPoint(point.tolist(), label)
    node.SetFixedNumberOfControlPoints(True)
    node.GetDisplayNode().SetPointLabelsVisibility(len(landmarks.names) <= 16)
    return node


def blank_points(names: Iterable[str], name: str) -> Node:
    """Named points that wait to be placed. Without names, any number can be."""
    node = _point_list(name)
    for label in names:
        node.UnsetNthControlPointPosition(node.AddControlPoint([0, 0, 0], label))
    node.SetFixedNumberOfControlPoints(node.GetNumberOfControlPoints() > 0)
    return node


def transform_node(path: Path, name: str) -> Node:
    return _read("Transform", "Transform", path, name)


def model_node(path: Path, name: str) -> Node:
    node = _read("Model", "Model", path, name)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetColor(*IVORY)
    return node
