"""The names that we use or imitate exist on the desktop.

`SLICER_API` names a JSON listing of what Python can reach there: see `docs/development.md`.
"""

import argparse
import ast
import inspect
import json
import os
import re
from dataclasses import fields
from pathlib import Path
from xml.etree import ElementTree

import package
import pytest
import qt
import slicer
from desktop import application, pythonqt, widgets
from PySide6 import QtWidgets

from ctatlas.cli.main import _parser
from ctatlas.model import bone_settings, settings

FOLDERS = ("AbdominalAtlas", "TetraMeshAtlas", "ctatlas/panels", "ctatlas/scene", "Resources/Batch")
SOURCES = [path for folder in FOLDERS for path in (package.ROOT / folder).rglob("*.py")]
FORMS = [path for folder in FOLDERS for path in (package.ROOT / folder).rglob("*.ui")]
TEXT = "\n".join(path.read_text(encoding="utf-8") for path in SOURCES)


@pytest.fixture(scope="module")
def api():
    if not os.environ.get("SLICER_API"):
        pytest.skip("SLICER_API is not set")
    return json.loads(Path(os.environ["SLICER_API"]).read_text(encoding="utf-8"))


def lineage(api, name):
    """Slicer's and CTK's entries for a class, and its nearest base in Qt itself."""
    names = [name, *api["qt_classes"][name]["inheritance"]]
    base = next(one for one in names if one not in api["qt_classes"])
    return [api["qt_classes"][one] for one in names if one in api["qt_classes"]], base


def members(entries, *kinds):
    return {member["name"] for entry in entries for kind in kinds for member in entry[kind]}


def properties(entries):
    return {name: about for entry in entries for name, about in entry["properties"].items()}


def public(thing):
    return {name for name in vars(thing) if not name.startswith("_")}


@pytest.mark.parametrize("name", widgets.IMITATED)
def test_imitated_widgets_offer_nothing_that_the_real_ones_lack(api, name):
    (entries, base), kind = lineage(api, name), widgets.IMITATED[name]
    assert kind.__base__.__name__ == base
    for member in public(kind) - {"staticMetaObject", "paintEvent", "showEvent"}:
        value = vars(kind)[member]
        if isinstance(value, widgets.Property):
            assert properties(entries)[member]["writable"]
        elif isinstance(value, widgets.Signal):
            signatures = {signal["signature"] for entry in entries for signal in entry["signals"]}
            assert str(value).replace("PyObject", "vtkMRMLNode*") in signatures
        else:
            assert member in members(entries, "slots", "invokables") - set(properties(entries))


def test_the_imitated_application_and_modules_are_real(api):
    entries, _base = lineage(api, "qSlicerApplication")
    assert public(slicer.app) <= set(properties(entries))
    from_qt = {"applicationName", "connect", "exit"}
    # slicerqt.py adds this one in Python.
    methods = public(application.Application) - from_qt - {"testingEnabled"}
    assert methods <= members(entries, "slots", "invokables")
    assert "startupCompleted" in members(entries, "signals")
    entries, _base = lineage(api, "qSlicerScriptedLoadableModule")
    assert set(application.ModuleFacts.__slots__) <= set(properties(entries))
    for kind in application.SCRIPTED:
        real = api["python"]["slicer.ScriptedLoadableModule"]["classes"][kind.__name__]
        assert public(kind) <= set(real["methods"])


def test_the_python_functions_that_we_use_are_real(api):
    used = set(re.findall(r"slicer\.util\.(\w+)", TEXT))
    listed = api["python"]["slicer.util"]
    assert {"loadUI", "selectModule"} < used <= {*listed["functions"], *listed["classes"]}
    for path in SOURCES:
        for line in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(line, ast.ImportFrom) and line.module.startswith("slicer."):
                listed = api["python"][line.module]
                assert {n.name for n in line.names} <= {*listed["functions"], *listed["classes"]}


def test_the_forms_set_only_real_properties_and_constants(api):
    for widget in (w for form in FORMS for w in ElementTree.parse(form).iter("widget")):
        name = widget.attrib["class"]
        entries, base = ([], name) if name.startswith("Q") else lineage(api, name)
        plain = type(base, (getattr(QtWidgets, base),), {})()
        constants = {
            f"{name}::{v}" for e in entries for k in e["enums"].values() for v in k["values"]
        }
        for setting in widget.findall("property"):
            key = setting.attrib["name"]
            assert key in properties(entries) or plain.metaObject().indexOfProperty(key) >= 0, (
                name,
                key,
            )
            if (setting[0].text or "").startswith("ctk"):
                assert set(setting[0].text.split("|")) <= constants


def test_every_class_that_we_name_is_in_slicers_libraries():
    named = set(re.findall(r'(?:slicer\.|")(vtk[A-Z]\w+)[".(]', TEXT))
    assert "vtkMRMLSegmentEditorNode" in named
    assert {name for name in named if not hasattr(slicer, name)} == set()


def test_the_imitation_is_as_strict_as_pythonqt():
    button, timer = qt.QPushButton("go"), qt.QTimer()
    for wrong in (
        lambda: button.text(),  # noqa: PLW0108
        lambda: button.setText(text="x"),
        lambda: setattr(button, "mine", 1),
        lambda: setattr(timer, "singleShot", True),
        lambda: pythonqt.wrap(widgets.ctkCollapsibleButton()).setCollapsed(True),
        lambda: pythonqt.wrap(widgets.qMRMLNodeComboBox()).currentText,
    ):
        with pytest.raises((TypeError, AttributeError)):
            wrong()
    got = []
    assert not button.connect("klicked()", print)
    button.connect("clicked(bool)", lambda mode="mine": got.append(mode))
    button.connect("clicked()", lambda: 1 / 0)
    button.click()
    assert got == [False]
    assert [type(fault) for fault in pythonqt.faults] == [str, ZeroDivisionError]
    pythonqt.faults.clear()


def test_every_input_and_button_has_a_tooltip():
    plain = ("Label", "Widget", "Dialog", "DialogButtonBox", "ProgressBar", "CollapsibleButton")
    for widget in (w for form in FORMS for w in ElementTree.parse(form).iter("widget")):
        if not widget.attrib["class"].endswith(plain):
            assert widget.find("property[@name='toolTip']") is not None, widget.attrib["name"]


def commands(parser, words=()):
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    if not groups:
        yield words, [a.option_strings[-1] for a in parser._actions if a.option_strings]
    for word, inner in groups[0].choices.items() if groups else ():
        yield from commands(inner, (*words, word))


def test_every_option_of_the_command_is_passed_by_the_scene():
    kinds = [k for m in (settings, bone_settings) for k in vars(m).values() if inspect.isclass(k)]
    declared = {f.name for k in kinds if issubclass(k, settings.Settings) for f in fields(k)}
    functions = [
        ast.unparse(function)
        for path in SOURCES
        for function in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(function, ast.FunctionDef)
    ]
    # The panels show an atlas's facts and a quick check by themselves, and fill in presets.
    # Subjects' own labels go into the cohort table. Clusters are for the command alone.
    otherwise = {("info",), ("demo",), ("check",)}
    lacking = []
    for words, options in commands(_parser()):
        starts = ["command(" + ", ".join(map(repr, words))]
        # Some verbs go through one helper, which passes on its callers' options.
        study = f"_study({words[-1]!r}"
        if words[0] == "organs" and any(study in function for function in functions):
            starts += [study, "command('organs', verb"]
        text = "\n".join(f for f in functions if any(start in f for start in starts))
        for option in () if words in otherwise else options:
            name = option.removeprefix("--").replace("-", "_")
            in_settings = name in declared | {"method"} and "settings=" in text
            in_extras = name.endswith("_out") and "_extras(" in text
            if not (
                name in ("help", "quiet", "subject_labels", "jobs", "scheduler")
                or in_settings
                or in_extras
            ):
                lacking += [] if re.search(rf"\b{name}=|'{name}':", text) else [(*words, option)]
    assert lacking == []
