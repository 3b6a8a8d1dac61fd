"""Registering one scan to another."""

from __future__ import annotations

from typing import Any

from slicer.i18n import tr as _

from ctatlas.model.settings import REGISTRATION_METHODS
from ctatlas.panels.panel import Panel, chosen
from ctatlas.scene import general
from ctatlas.scene.results import Found


class RegisterTab:
    def __init__(self, panel: Panel[Any]) -> None:
        self._panel, ui = panel, panel.ui
        self._ui = ui
        panel.form.offer(ui.registrationBox, REGISTRATION_METHODS)
        fixed = chosen(ui.fixedSelector, _("Choose the fixed scan."))
        moving = chosen(ui.movingSelector, _("Choose the moving scan."))
        panel.action(ui.registerButton, self._register, fixed, moving)
        panel.on_refresh.append(self._show_spline)

    def _show_spline(self) -> None:
        self._ui.splineSection.enabled = self._ui.registrationBox.currentText == "tps"

    def _register(self) -> None:
        ui, method = self._ui, self._ui.registrationBox.currentText
        steering = {
            "labels": ui.fixedLabelsSelector.currentNode(),
            "fixed_points": ui.fixedPointsSelector.currentNode(),
            "moving_points": ui.movingPointsSelector.currentNode(),
        }
        scans = ui.fixedSelector.currentNode(), ui.movingSelector.currentNode()
        steps = general.register(*scans, method, **(steering if method == "tps" else {}))
        self._panel.runner.start(steps, self._done)

    def _done(self, found: Found) -> None:
        text = _("Done. In the Transforms module, apply {name} to the moving scan.")
        self._panel.runner.say(text.format(name=found.transform.GetName()))
