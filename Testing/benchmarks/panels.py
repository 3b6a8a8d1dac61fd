"""Times what must feel instant in the panels, or makes the tutorials' pictures from phantoms."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / name) for name in ("Testing", "AbdominalAtlas", "TetraMeshAtlas")]

import numpy as np
import slicer
from desktop import application
from desktop.driving import press, run, settle
from desktop.pythonqt import real
from desktop.views import SliceView, SpaceView
from PIL import Image, ImageQt
from PySide6 import QtWidgets

_PANEL, _VIEW = (450, 640), (330, 320)


def panel_picture(widget, size=_PANEL):
    frame = real(widget.parent)
    frame.show()
    real(widget.panel.ui.atlasPath)._line.setText(widget.panel.atlas.name)
    for _ in range(2):
        frame.setFixedSize(size[0], max(size[1], frame.minimumSizeHint().height()))
        QtWidgets.QApplication.processEvents()
    return ImageQt.fromqimage(frame.grab().toImage()).convert("RGB").crop((0, 0, *size))


def save(path, widget, views):
    """The panel, with four views or one large one beside it."""
    page = Image.new("RGB", (_PANEL[0] + 2 * _VIEW[0], _PANEL[1]))
    page.paste(panel_picture(widget))
    space = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLViewNode")
    space.SetBoxVisible(False)
    space.SetAxisLabelsVisible(False)
    # A gradient would take most of the palette.
    space.SetBackgroundColor(0.2, 0.23, 0.32)
    space.SetBackgroundColor2(0.2, 0.23, 0.32)
    for n, view in enumerate(views):
        view.window.SetSize(*(_VIEW if len(views) > 1 else np.multiply(_VIEW, 2).tolist()))
        place = (_PANEL[0] + n % 2 * _VIEW[0], n // 2 * _VIEW[1])
        page.paste(Image.fromarray(view.picture()), place)
    page.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=4).save(path, optimize=True)


def pictures(folder):
    red, green, yellow = (SliceView(name, _VIEW) for name in ("Red", "Green", "Yellow"))
    views = [red, SpaceView(_VIEW), green, yellow]
    widget = application.open_module("AbdominalAtlas")
    panel, ui = widget.panel, widget.panel.ui
    run(panel, ui.sampleButton)
    ui.verdictGrid.selectRow(1)
    save(folder / "organs.png", widget, views)
    ui.tabs.setCurrentWidget(ui.atlasTab)
    press(ui.showButton)
    save(folder / "probabilities.png", widget, views)

    slicer.mrmlScene.Clear()
    widget = application.open_module("TetraMeshAtlas")
    panel, ui = widget.panel, widget.panel.ui
    run(panel, ui.sampleButton)
    ui.verdictGrid.selectRow(1)
    save(folder / "bones.png", widget, views)
    ui.tabs.setCurrentWidget(ui.exploreTab)
    ui.shownSelector.setCurrentNode(None)
    press(ui.showButton)
    ui.depthSlider.value, panel.exploring.sliders[0][1].value = 45, 1.5
    save(folder / "modes.png", widget, views[1:2])


def timed(what, action, values):
    times = []
    for value in values:
        wall, cpu = time.perf_counter(), time.process_time()
        action(value)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    (wall, cpu), worst = 1000 * np.median(times, axis=0), 1000 * np.max(times, axis=0)[0]
    print(f"{what:36} median {wall:6.1f} ms (CPU {cpu:6.1f}), worst {worst:6.1f} ms")


def once(what, action):
    made = []
    timed(what, lambda _: made.append(action()), [0])
    return made.pop()


def timings(atlas, scan):
    from ctatlas.scene.general import load_scan

    space = SpaceView()
    widget = application.open_module("TetraMeshAtlas")
    panel, ui, explore = widget.panel, widget.panel.ui, widget.panel.exploring
    panel.use_atlas(atlas)
    print(ui.atlasLabel.text)
    timed("Show the modes", press, [ui.showButton])
    space.picture()

    def slide(slider, value):
        """Up to the mapper's input. Drawing is the graphics card's work."""
        before = explore.shell.node.GetMesh().GetMTime()
        slider.value = float(value)
        assert explore.shell.node.GetMesh().GetMTime() > before
        explore.shell.node.GetDisplayNode().GetOutputMeshConnection().GetProducer().Update()

    timed("Cut slider", lambda value: slide(ui.depthSlider, value), range(10, 50))
    for kind in ("shape", "density", "joint"):
        explore.settings.widgets["modes"].currentText = kind
        first = explore.sliders[0][1]
        timed(
            f"Mode slider, {kind}", lambda value, s=first: slide(s, value), np.linspace(-3, 3, 60)
        )

    volume = load_scan(scan)
    ui.scanSelector.setCurrentNode(volume)
    for seconds in (0.1, 1, 3):
        press(ui.fitButton)
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            QtWidgets.QApplication.processEvents()
            time.sleep(0.01)
        timed(f"Cancel after {seconds} s", press, [panel.runner.ui.cancelButton])
        settle(panel)
    widget.cleanup()


def large():
    """The work that logic methods do inside Slicer, while it waits. The rest is the command's."""
    from desktop.shapes import bent
    from scipy.spatial import Delaunay

    from ctatlas.files.labels import write_labels
    from ctatlas.files.meshes import write_mesh
    from ctatlas.model.grid import Grid
    from ctatlas.model.mesh import TetMesh
    from ctatlas.model.volume import Volume
    from ctatlas.scene import cohort, database, inputs, outputs, scratch, shell, views
    from ctatlas.studies.phantom import STRUCTURES, make_phantom

    phantom = make_phantom(0, (2, 2, 2))
    grid = Grid((512, 512, 1000), np.diag([0.75, 0.6, 0.46, 1]))
    picks = np.ix_(
        *(np.arange(n) * m // n for n, m in zip(grid.shape, phantom.scan.grid.shape, strict=True))
    )
    scan, labels = (Volume(part.array[picks], grid) for part in (phantom.scan, phantom.labels))
    with scratch.scratch() as folder:
        write_labels(labels, STRUCTURES, folder / "large.seg.nrrd")
        volume = once("Make a volume node", lambda: outputs.volume_node(scan, "scan"))
        once("Copy the scan", lambda: inputs.scan_file(volume, folder))
        node = once(
            "Load a result", lambda: outputs.segmentation_node(folder / "large.seg.nrrd", "l")
        )
        once("Show it, with surfaces", lambda: views.show_result(node, volume))
        once("Go to a structure", lambda: views.jump_to_segment(node, "liver"))
        once(
            "Check it for a cohort",
            lambda: cohort.check(cohort.Subject("s", volume, node), labelled=True),
        )
        once("Copy the segmentation", lambda: inputs.labels_file(node, folder))
        once("Match the scan to its series", lambda: database.frame_of_series(volume, scan))
        volume.SetAndObserveTransformNodeID(bent(volume).GetID())
        once("Copy the scan under a spline", lambda: inputs.scan_file(volume, folder))

        points = np.random.default_rng(0).random((150_000, 3)) * 200
        elements = Delaunay(points).simplices
        mesh = TetMesh(points, elements, np.full(len(elements), 7), STRUCTURES[6:7])
        write_mesh(mesh, folder / "large.vtu", np.random.default_rng(0).random((len(elements), 10)))
        model = once(
            f"Load {len(elements)} elements", lambda: outputs.model_node(folder / "large.vtu", "m")
        )
        once("Their quality", lambda: shell.add_quality(model))
        faces = once("Show them", lambda: shell.Shell.of(model))
        once("Cut them", lambda: faces.cut("left", 0.5))
        once("Copy the mesh", lambda: inputs.mesh_file(model, folder))


def opening():
    """In a process that has imported only what Slicer's own start does."""
    for name in ("AbdominalAtlas", "TetraMeshAtlas"):
        once(f"Open {name}", lambda name=name: application.open_module(name)).cleanup()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, metavar="DIR")
    parser.add_argument("--time", type=Path, nargs=2, metavar=("BONE_ATLAS", "SCAN"))
    parser.add_argument("--large", action="store_true", help="512 x 512 x 1000; a million elements")
    parser.add_argument("--cache", type=Path, help="keep the sample data there")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        application.start(Path(home), given.cache or Path(home))
        if not given.pictures:
            opening()
        if given.large:
            large()
        if given.pictures:
            pictures(given.pictures)
        if given.time:
            slicer.mrmlScene.Clear()
            timings(*given.time)


if __name__ == "__main__":
    main()
