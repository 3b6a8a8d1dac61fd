"""Shows nodes, and hands over to Slicer's own tools. All but the Segment Editor need no window."""

from __future__ import annotations

import numpy as np
import slicer

from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array
from ctatlas.scene.geometry import Node
from ctatlas.scene.inputs import in_scene, is_drawn, placed
from ctatlas.scene.outputs import SOURCE, segments


def _all(kind: str) -> list[Node]:
    return list(slicer.util.getNodesByClass(f"vtkMRML{kind}Node"))


def current_volume() -> Node:
    """The background of the red slice view, or None."""
    composite = slicer.mrmlScene.GetSingletonNode("Red", "vtkMRMLSliceCompositeNode")
    return composite and slicer.mrmlScene.GetNodeByID(composite.GetBackgroundVolumeID() or "")


def show_volume(volume: Node) -> None:
    if in_scene(volume):
        changed = current_volume() is not volume
        slicer.util.setSliceViewerLayers(volume, None, None)
        if changed:
            slicer.app.applicationLogic().FitSliceToAll()


def jump_to(point_ras: object) -> None:
    for node in _all("Slice"):
        node.JumpSliceByOffsetting(*np.asarray(point_ras))


def _bounds(node: Node) -> Array:
    """Rows of bounds. Those of a segmentation's label map would be the whole scan's."""
    if node.IsA("vtkMRMLSegmentationNode") and not node.GetParentTransformNode():
        surfaces = (segment.GetRepresentation("Closed surface") for segment in segments(node))
        if found := [one.GetBounds() for one in surfaces if one and one.GetNumberOfPoints()]:
            return np.array(found)
    bounds = np.zeros((1, 6))
    node.GetRASBounds(bounds[0])
    return bounds


def look_at(node: Node) -> None:
    """Bring the slices to the middle of the node, and fill the 3D views with it."""
    bounds = _bounds(node)
    low, high = bounds[:, ::2].min(axis=0), bounds[:, 1::2].max(axis=0)
    if (low > high).any():
        return
    centre, radius = (low + high) / 2, np.linalg.norm(high - low) / 2
    jump_to(centre)
    for camera in _all("Camera"):
        distance = radius / np.tan(np.radians(camera.GetViewAngle() / 2))
        camera.SetFocalPoint(centre)
        camera.SetPosition(centre + distance * np.array([0, 0.98, 0.2]))
        camera.SetViewUp([0, 0, 1])
        camera.SetParallelScale(radius)
        camera.ResetClippingRange()


def _set_visible(node: Node, visible: bool) -> None:
    for n in range(node.GetNumberOfDisplayNodes()):
        display = node.GetNthDisplayNode(n)
        if display and not (visible and display.IsA("vtkMRMLColorLegendDisplayNode")):
            display.SetVisibility(visible)


def hide_results() -> None:
    """Earlier results stay in the scene, but would be taken for the next one."""
    for node in _all("Displayable"):
        if node.GetAttribute(SOURCE):
            _set_visible(node, False)


def show_result(node: Node, volume: Node = None, *others: Node, surfaces: bool = True) -> None:
    """Show a segmentation or a model on its volume and in 3D, in place of earlier results."""
    hide_results()
    for shown in filter(None, (node, *others)):
        shown.SetAttribute(SOURCE, "result")
        _set_visible(shown, True)
    if surfaces and node.IsA("vtkMRMLSegmentationNode"):
        node.CreateClosedSurfaceRepresentation()
    show_volume(volume)
    look_at(node)


def visible_segments(node: Node) -> list[str]:
    content, display = node.GetSegmentation(), node.GetDisplayNode()
    keys = (key for key in content.GetSegmentIDs() if display.GetSegmentVisibility(key))
    if names := [content.GetSegment(key).GetName() for key in keys]:
        return names
    raise InputError(f"Every segment of {node.GetName()} is hidden. Show those that you want.")


def jump_to_segment(node: Node, name: str) -> None:
    key = node.GetSegmentation().GetSegmentIdBySegmentName(name)
    if key and is_drawn(node.GetSegmentation().GetSegment(key)):
        jump_to(node.GetSegmentCenterRAS(key))


def show_table(table: Node) -> None:
    application, layout = slicer.app.applicationLogic(), _all("Layout")
    if layout:
        with_table = slicer.modules.tables.logic().GetLayoutWithTable
        layout[0].SetViewArrangement(with_table(layout[0].GetViewArrangement()))
    application.GetSelectionNode().SetActiveTableID(table.GetID())
    application.PropagateTableSelection()


def show_chart(chart: Node) -> None:
    if _all("Layout"):
        slicer.modules.plots.logic().ShowChartInLayout(chart)


def next_to_place(points: Node) -> int | None:
    waiting = set(range(points.GetNumberOfControlPoints())) - set(placed(points))
    start = max(points.GetControlPointPlacementStartIndex(), 0)
    return min(waiting, key=lambda n: (n < start, n), default=None)


def start_placing(points: Node, volume: Node) -> None:
    """Each click in a view places the next of the points."""
    show_volume(volume)
    points.SetDisplayVisibility(True)
    application = slicer.app.applicationLogic()
    application.GetSelectionNode().SetReferenceActivePlaceNodeClassName(points.GetClassName())
    application.GetSelectionNode().SetActivePlaceNodeID(points.GetID())
    interaction = application.GetInteractionNode()
    interaction.SetPlaceModePersistence(True)
    interaction.SetCurrentInteractionMode(interaction.Place)


def open_editor(segmentation: Node, volume: Node, segment_name: str = "") -> None:
    """Open Slicer's Segment Editor, with the named segment or else the first one selected."""
    editor = slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")
    if editor is None:
        editor = slicer.vtkMRMLSegmentEditorNode()
        editor.SetSingletonTag("SegmentEditor")
        editor = slicer.mrmlScene.AddNode(editor)
    content = segmentation.GetSegmentation()
    segmentation.SetDisplayVisibility(True)
    editor.SetAndObserveSegmentationNode(segmentation)
    editor.SetAndObserveSourceVolumeNode(volume)
    if segments(segmentation):
        chosen = content.GetSegmentIdBySegmentName(segment_name) if segment_name else ""
        editor.SetSelectedSegmentID(chosen or content.GetNthSegmentID(0))
    show_volume(volume)
    slicer.util.selectModule("SegmentEditor")
