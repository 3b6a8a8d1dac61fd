"""Uses a panel as a person does."""

import time

import slicer
from PySide6 import QtWidgets

from desktop import pythonqt
from desktop.pythonqt import real

_PATIENCE_SECONDS = 900


def settle(panel):
    """Turn the event loop until no job runs and no subject is being checked."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    QtWidgets.QApplication.processEvents()
    while panel.runner.busy or "being checked" in panel.cohort.is_ready():
        assert time.monotonic() < deadline, panel.ui.logText.plainText
        assert not pythonqt.faults
        QtWidgets.QApplication.processEvents()
        time.sleep(0.01)
    return panel.runner.ui.statusLabel.text


def press(button, *files):
    """Click, and choose these in the file dialogs."""
    assert button.enabled, f"{button.text} is disabled: {button.toolTip}"
    pythonqt.chosen_files[:] = files
    real(button).click()
    assert not pythonqt.chosen_files


def run(panel, button, *files):
    """Click and wait. Returns the status line, which must not be an error."""
    press(button, *files)
    status = settle(panel)
    assert "#d9483b" not in panel.runner.ui.statusLabel.styleSheet, status
    return status


def refused(panel, button, *files):
    press(button, *files)
    status = settle(panel)
    assert "#d9483b" in panel.runner.ui.statusLabel.styleSheet, status
    return status


def choose(selector, node):
    real(selector)._choose(node)


def cells(grid):
    columns = range(grid.columnCount)
    return [[grid.item(row, n).text() for n in columns] for row in range(grid.rowCount)]


def nodes(kind=""):
    found = slicer.util.getNodesByClass(f"vtkMRML{kind}Node")
    return [node for node in found if not node.GetHideFromEditors()]


def editor():
    """What the Segment Editor would show: segmentation, volume and the selected segment's name."""
    state = slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")
    node = state.GetSegmentationNode()
    segment = node.GetSegmentation().GetSegment(state.GetSelectedSegmentID())
    return node, state.GetSourceVolumeNode(), segment.GetName()
