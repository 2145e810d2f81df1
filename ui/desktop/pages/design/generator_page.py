"""The Live generator tab: the networks of Gladrow 2019 follow a drawing."""

from holo_lab.app.gladrow2019.samplers import GLADROW_METHODS
from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.design.page import DesignPage


class GeneratorPage(DesignPage):
    """A design of its own in the ROI, with the paper's methods and the latent vector in view."""

    page_id = PageId.GENERATOR
    hint = "A trained network turns each edit into a hologram. expert needs no training."
    methods = GLADROW_METHODS
    autosave_stem = "generator"
    is_roi_only = True

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self._selected_model_name: str | None = None
        self.hologram_controls.method_combo.setCurrentText("expert")

    def refresh_state(self) -> None:
        """Select the kind of a model that has just been loaded, or else at first that of any model in use."""
        snapshot = self.controller.snapshot
        models = [
            info for info in snapshot.models if info.kind in GLADROW_MODEL_KINDS and info.name in snapshot.models_in_use
        ]
        loaded = next(reversed(self.controller.lab.context.selected_models.values()), None)
        if (model := loaded or next(iter(models), None)) and model.name != self._selected_model_name:
            self._selected_model_name, self._needs_solve = model.name, True
            self.hologram_controls.method_combo.setCurrentText(model.kind)
        super().refresh_state()
