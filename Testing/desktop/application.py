"""`slicer.app`, and the Python modules that only the desktop has."""

import os
import sys
import unittest
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import slicer
from PySide6 import QtCore, QtWidgets

from desktop import pythonqt, widgets
from desktop.core import boot


class Application:
    applicationName = "Slicer"

    def __init__(self, home, cache_folder):
        self.cachePath = str(cache_folder)
        self.temporaryPath = str(home / "temporary")
        self.slicerUserSettingsFilePath = str(home / "settings" / "Slicer.ini")
        self._started, self._status, self._database = [], None, None

    def applicationLogic(self):
        return boot()

    def commandOptions(self):
        return SimpleNamespace()

    def connect(self, signal, slot):
        assert signal == "startupCompleted()"
        self._started.append(slot)

    def dicomDatabase(self):
        return self._database

    def exit(self, status):
        self._status = status

    def testingEnabled(self):
        return False


class User:
    """Sees the dialogs and the module that is opened, and gives the prepared answers."""

    def __init__(self):
        self.dialogs, self.answers, self.module = [], [], None

    def messageBox(self, text, **_options):
        self.dialogs.append(text)
        return QtWidgets.QMessageBox.Ok if self.answers.pop(0) else QtWidgets.QMessageBox.Cancel

    def selectModule(self, module):
        self.module = module


class DicomDatabase:
    """CTK's, over the files in a folder."""

    isOpen = True

    def __init__(self, folder):
        import pydicom  # noqa: PLC0415 - the opening of a panel is timed without it

        self._headers = {
            str(path): pydicom.dcmread(path, stop_before_pixels=True)
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }

    def _values(self, wanted, key=None, value=None):
        headers = (h for h in self._headers.values() if not key or h[key].value == value)
        return tuple(dict.fromkeys(str(header[wanted].value) for header in headers))

    def patients(self):
        return self._values("PatientID")

    def studiesForPatient(self, patient):
        return self._values("StudyInstanceUID", "PatientID", patient)

    def seriesForStudy(self, study):
        return self._values("SeriesInstanceUID", "StudyInstanceUID", study)

    def filesForSeries(self, series, hits=None):
        return tuple(f for f, h in self._headers.items() if h.SeriesInstanceUID == series)[:hits]

    def fileForInstance(self, uid):
        return next((f for f, h in self._headers.items() if h.SOPInstanceUID == uid), "")

    def fileValue(self, file, tag):
        element = self._headers[file].get(int(tag.replace(",", ""), 16))
        return str(element.value or "") if element else ""


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent, self.moduleName = parent, type(self).__name__

    def resourcePath(self, filename):
        return str(Path(self.parent.path).parent / "Resources" / filename)


class ScriptedLoadableModuleWidget:
    def __init__(self, parent=None):
        self.parent, self.layout = parent, parent.layout()
        self.moduleName = type(self).__name__.removesuffix("Widget")

    def resourcePath(self, filename):
        return str(Path(sys.modules[self.moduleName].__file__).parent / "Resources" / filename)

    def setup(self):
        pass


class ScriptedLoadableModuleLogic:
    def __init__(self, parent=None):
        self.moduleName = type(self).__name__.removesuffix("Logic")

    def getParameterNode(self):
        node = slicer.mrmlScene.GetSingletonNode(self.moduleName, "vtkMRMLScriptedModuleNode")
        if node is None:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self.moduleName)
            node = slicer.mrmlScene.AddNode(node)
        return node


class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message, requestedDelay=None, msec=None):
        print(message)

    def runTest(self):
        for name in dir(self):
            if "test" in name and callable(getattr(self, name)):
                self.setUp()
                getattr(self, name)()


class ModuleFacts:
    """What a module's entry class may set on its parent."""

    __slots__ = (
        "acknowledgementText",
        "categories",
        "contributors",
        "dependencies",
        "helpText",
        "path",
        "title",
    )


class SampleDataLogic:
    sources = {}  # noqa: RUF012

    @classmethod
    def registerCustomSampleDataSource(
        cls, *, category, sampleName, uris, fileNames, thumbnailFileName, customDownloader
    ):
        # Slicer compares the lengths, and calls the downloader with the source.
        assert len(uris) == len(fileNames)
        assert Path(thumbnailFileName).is_file()
        cls.sources[category, sampleName] = lambda: customDownloader(None)


SCRIPTED = (
    ScriptedLoadableModule,
    ScriptedLoadableModuleWidget,
    ScriptedLoadableModuleLogic,
    ScriptedLoadableModuleTest,
)


def _module(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


@cache
def install():
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    sys.modules["qt"] = pythonqt.qt_module(widgets.Loader)
    _module("ctk", ctkSliderWidget=pythonqt.Class(widgets.ctkSliderWidget))
    _module("slicer.i18n", tr=lambda text: text, translate=lambda context, text: text)
    _module("slicer.ScriptedLoadableModule", **{kind.__name__: kind for kind in SCRIPTED})
    _module("SampleData", SampleDataLogic=SampleDataLogic)
    return QtWidgets.QApplication(["Slicer", "-style", "Fusion"])


def start(home, cache_folder):
    """An empty scene in an application whose files are in `home`. Returns its user."""
    boot()
    install().setOrganizationName("CTAtlas tests")
    QtCore.QSettings.setDefaultFormat(QtCore.QSettings.IniFormat)
    QtCore.QSettings.setPath(QtCore.QSettings.IniFormat, QtCore.QSettings.UserScope, str(home))
    slicer.app, user = Application(home, cache_folder), User()
    slicer.util.messageBox, slicer.util.selectModule = user.messageBox, user.selectModule
    slicer.util.mainWindow = lambda: None
    slicer.mrmlScene.Clear()
    return user


def open_module(name):
    """Load a module as Slicer does, and return its widget."""
    module, facts = __import__(name), ModuleFacts()
    facts.path = module.__file__
    getattr(module, name)(facts)
    while slicer.app._started:
        slicer.app._started.pop()()
    frame = QtWidgets.QWidget()
    QtWidgets.QVBoxLayout(frame)
    widget = getattr(module, f"{name}Widget")(pythonqt.wrap(frame))
    setattr(slicer.modules, f"{name}Widget", widget)
    widget.setup()
    widget.enter()
    return widget
