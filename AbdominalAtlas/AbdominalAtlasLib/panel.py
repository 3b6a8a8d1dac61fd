"""The module's panel."""

from __future__ import annotations

from slicer.i18n import tr as _

from AbdominalAtlasLib.atlas_tab import AtlasTab
from AbdominalAtlasLib.build_tab import BuildTab
from AbdominalAtlasLib.register_tab import RegisterTab
from AbdominalAtlasLib.segment_tab import SegmentTab
from ctatlas.files.organ_atlas import OrganSummary
from ctatlas.panels.panel import Panel
from ctatlas.scene.results import Found


class OrganPanel(Panel[OrganSummary]):
    summary_kind = OrganSummary

    def build(self) -> None:
        self.segmenting, self.building = SegmentTab(self), BuildTab(self)
        self.looking, self.registering = AtlasTab(self), RegisterTab(self)
        self.cohort = self.building.cohort

    def describe(self, summary: OrganSummary) -> str:
        names = ", ".join(structure.name for structure in summary.volumes_ml)
        text = _("{names}; from {count} scans.").format(names=names, count=summary.members)
        return text + (" " + _("It holds their images.") if summary.holds_images else "")

    def show_found(self, found: Found) -> None:
        self.segmenting.show(found)
