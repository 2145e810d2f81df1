"""The Train page."""

from pathlib import Path
from typing import Any

from holo_lab.app.gladrow2019.samplers import describe_useless_model
from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS, MODEL_KINDS, ModelCompatibility, ModelInfo
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Progress
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection
from holo_lab.ui.desktop.widgets.curve_plot import CurvePlot
from holo_lab.ui.desktop.widgets.factories import (
    create_column,
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
    create_row,
    create_seed_box,
    create_spin_box,
)
from holo_lab.ui.desktop.widgets.formatting import capitalize_first, format_duration, format_timestamp
from holo_lab.ui.desktop.widgets.text_table import TextTable

_TrainingRequest = tuple[str, str | None, dict[str, Any]]
"""The model kind, the data set name (None if the kind needs none), and the training settings."""
_DESCRIPTIONS = {
    "cvae": "The paper's conditional variational autoencoder.",
    "cgan": "The paper's conditional generative adversarial network.",
    "cvae-forward": "The paper's cVAE with a forward loss.",
    "fast": "Makes live mode better. It learns through the twin, and needs no data set.",
}


class TrainPage(Page):
    """Trains and imports models, and shows their loss curves."""

    page_id = PageId.TRAIN
    hint = "The paper's networks learn from a data set. The twin needs no training."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        defaults = GenerativeTrainingSettings()
        self._unfinished_request: _TrainingRequest | None = None
        self.kind_combo, self.dataset_combo = (
            create_combo_box(MODEL_KINDS, "Which model to train"),
            create_combo_box((), "The data set to learn from"),
        )
        self.description_label = create_label(role="dim")
        self.setting_boxes: dict[str, Any] = {
            "epochs": create_spin_box(defaults.epochs, 1, 10_000, "Passes over the data"),
            "batch_size": create_spin_box(defaults.batch_size, 2, 10_000, "Pairs in one step", "pairs"),
            "learning_rate": create_double_spin_box(defaults.learning_rate, 1e-6, 1, "Of every optimiser", decimals=6),
            "latent": create_spin_box(defaults.latent, 1, 1024, "The length of the latent vector"),
            "discriminator_steps": create_spin_box(
                defaults.discriminator_steps, 1, 100, "For each step of the generator"
            ),
            "alpha": create_double_spin_box(defaults.alpha, 0, 1e4, "The weight of the forward loss"),
            "beta": create_double_spin_box(defaults.beta, 0, 1e4, "The weight of the reconstruction loss"),
            "steps": create_spin_box(0, 0, 10_000_000, "Training steps", special_value_text="automatic"),
            "seed": create_seed_box("The same seed gives the same model", defaults.seed),
        }
        fields = [(capitalize_first(name.replace("_", " ")), box) for name, box in self.setting_boxes.items()]
        self._form = create_form(("Data set", self.dataset_combo), fields[0])
        self._advanced_form = create_form(*fields[1:])
        self.start_button = self.create_job_button(
            "Train",
            "After a stop, the same settings resume from the last complete epoch",
            self._start_training,
            primary=True,
        )
        self.load_button = self.create_job_button(
            "Load the selected model",
            "Use it instead of the best of its kind, and open the live generator",
            self._load_model,
        )
        self.import_button = self.create_job_button(
            "Import a model…", "Copy in a model's folder from another workspace", self._import_model
        )
        self.loss_plot = CurvePlot(
            "step", "loss", log_scale=True, placeholder="The loss appears here as a model trains"
        )
        self.validation_plot = CurvePlot(
            "step", "validation error", legend=False, placeholder="The error on unseen pairs appears here"
        )
        self.model_table = TextTable(
            ["Model", "Kind", "Error", "Use", "Trained on", "Duration", "Created"],
            "Choose a model to see its curves. Errors compare only within one kind; the lowest is the default.",
            placeholder="No model yet",
        )
        self.set_page_layout(
            create_group_box(
                "Model",
                create_form(("Kind", self.kind_combo)),
                self.description_label,
                self._form,
                self.start_button,
                AdvancedSection(self._advanced_form),
            ),
            create_column(
                (create_row((self.loss_plot, 3), (self.validation_plot, 2)), 3),
                (self.model_table, 2),
                create_row(self.load_button, self.import_button, None),
            ),
        )
        self.kind_combo.currentTextChanged.connect(self._update_form)
        self.dataset_combo.currentTextChanged.connect(self._update_form)
        for box in self.setting_boxes.values():
            box.valueChanged.connect(self._update_form)
        self.model_table.itemSelectionChanged.connect(self._show_curves)
        self.model_table.itemSelectionChanged.connect(self._update_form)
        self._update_form()

    def refresh_state(self) -> None:
        """List the data sets and the models."""
        snapshot = self.controller.snapshot
        names = [dataset.name for dataset in reversed(snapshot.datasets)]
        if set(names) != {self.dataset_combo.itemText(index) for index in range(self.dataset_combo.count())}:
            self.dataset_combo.clear()
            self.dataset_combo.addItems(names)
        self.model_table.set_rows(map(self._format_row, reversed(snapshot.models)))
        self._update_form()

    def _format_row(self, info: ModelInfo) -> list[str]:
        snapshot = self.controller.snapshot
        is_compatible = snapshot.geometry and info.scope == ModelCompatibility.from_geometry(snapshot.geometry)
        use = "in use" if info.name in snapshot.models_in_use else "" if is_compatible else "for another bench"
        if describe_useless_model(info):
            use = ", ".join(filter(None, [use, "about as bad as a dark frame"]))
        source = f'{info.frames:,} pairs of "{info.data}"' if info.data else f"calibration {info.calibration}"
        duration, created = format_duration(info.seconds), format_timestamp(info.created)
        return [info.name, info.kind, f"{info.score:.3f}", use, source, duration, created]

    def _read_request(self) -> _TrainingRequest:
        kind = self.kind_combo.currentText()
        if kind == "fast":
            return (
                kind,
                None,
                {"steps": self.setting_boxes["steps"].value() or None, "seed": self.setting_boxes["seed"].value()},
            )
        unused_names = {"steps", *["discriminator_steps"] * (kind != "cgan"), *["alpha"] * (kind != "cvae-forward")}
        values = {name: box.value() for name, box in self.setting_boxes.items() if name not in unused_names}
        return kind, self.dataset_combo.currentText(), values

    def _update_form(self) -> None:
        request = kind, dataset, values = self._read_request()
        self.description_label.setText(
            _DESCRIPTIONS[kind] + (" Take a data set on the Acquire tab first." if dataset == "" else "")
        )
        self._form.setRowVisible(self.dataset_combo, dataset is not None)
        for name, box in self.setting_boxes.items():
            (self._form if name == "epochs" else self._advanced_form).setRowVisible(box, name in values)
        self.load_button.setEnabled(bool(self._get_selected_network() and not self.controller.running_job))
        self.start_button.setText(
            "Resume training" if request == self._unfinished_request and not self.controller.running_job else "Train"
        )

    def _start_training(self) -> None:
        request = kind, dataset, values = self._read_request()
        if dataset == "":
            raise InputError(f"{kind} learns from a data set, and there is none yet. Take one on the Acquire tab.")
        if request != self._unfinished_request:
            self._clear_plots("step")
        self._unfinished_request = request if dataset else None
        self.model_table.select_keys()

        def on_success(info: ModelInfo) -> None:
            self._unfinished_request = None
            self._update_form()
            self.model_table.select_keys(info.name)
            self._report_model(
                info, f"Trained {info.kind} as model {info.name}. Its error on unseen examples is {info.score:.3f}."
            )

        self.controller.start_job(
            f"Training {kind}",
            lambda lab, job: lab.train(kind, dataset, job, **values),
            on_success,
            on_progress=self._plot_progress,
            allows_recording=True,
        )

    def _report_model(self, info: ModelInfo, text: str) -> None:
        self.controller.show_message(" ".join(filter(None, [text, describe_useless_model(info)])))

    def _plot_progress(self, progress: Progress) -> None:
        for name, value in progress.values.items() if "loss" in progress.values else ():
            self._get_plot(name).add_point(name.replace("_", " "), progress.done, value)

    def _get_plot(self, curve: str) -> CurvePlot:
        return self.validation_plot if curve == "validation_error" else self.loss_plot

    def _show_curves(self) -> None:
        for info in self.controller.snapshot.models:
            if info.name in self.model_table.selected_keys and info.curves and not self.controller.running_job:
                self._clear_plots("epoch")
                for name, curve in info.curves.items():
                    self._get_plot(name).set_curve(name.replace("_", " "), range(1, len(curve) + 1), curve)

    def _clear_plots(self, x_label: str) -> None:
        for plot in (self.loss_plot, self.validation_plot):
            plot.clear_curves(x_label)

    def _get_selected_network(self) -> ModelInfo | None:
        names = self.model_table.selected_keys
        return next(
            (
                info
                for info in self.controller.snapshot.models
                if info.name in names and info.kind in GLADROW_MODEL_KINDS
            ),
            None,
        )

    def _load_model(self) -> None:
        if info := self._get_selected_network():
            self.controller.start_job(
                "Loading a model",
                lambda lab, job: lab.context.select_model(info),
                lambda _: self.controller.page_requested.emit(PageId.GENERATOR),
            )

    def _import_model(self) -> None:
        def on_success(info: ModelInfo) -> None:
            self.model_table.select_keys(info.name)
            self._report_model(
                info, f"The {info.kind} model is now model {info.name}. It was trained for {info.scope}."
            )

        def start_import(directory: Path) -> None:
            self.controller.start_job("Importing a model", lambda lab, job: lab.import_model(directory), on_success)

        dialogs.choose_directory(
            self, "Choose a model's numbered folder", self.controller.lab.workspace.root.parent, start_import
        )
