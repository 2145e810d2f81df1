"""A checklist of a job's stages."""

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QLabel

from holo_lab.core.jobs import Progress
from holo_lab.ui.desktop.widgets.factories import set_role
from holo_lab.ui.desktop.widgets.formatting import capitalize_first


class StageList(QLabel):
    """Lists the stages in the order in which they were last reported."""

    def __init__(self) -> None:
        super().__init__("The steps appear here as they run.")
        self._stages: list[str] = []
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setProperty("role", "dim")

    def reset_stages(self) -> None:
        """Start a new list. The old text stays until the first stage is reported."""
        self._stages = []

    def update_stage(self, progress: Progress) -> None:
        """Mark the stage of `progress` as running, and all earlier ones as done."""
        if self._stages[-1:] != [progress.stage]:
            self._stages = [*(stage for stage in self._stages if stage != progress.stage), progress.stage]
            self._update_text("▶")

    def finish_stages(self, succeeded: bool) -> None:
        """Mark the last stage as done or as failed."""
        self._update_text("✓" if succeeded else "✗")
        if succeeded:
            self._stages = []

    def _update_text(self, last_mark: str) -> None:
        if self._stages:
            marks = ["✓"] * (len(self._stages) - 1) + [last_mark]
            self.setText(
                "\n".join(f"{mark}  {capitalize_first(stage)}" for mark, stage in zip(marks, self._stages, strict=True))
            )
            set_role(self, "")
