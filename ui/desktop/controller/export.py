"""Export into new directories, so that no result is overwritten."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from itertools import chain, count
from pathlib import Path

from holo_lab.app.lab import Lab
from holo_lab.core.jobs import Job
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets import dialogs


def get_unique_directory(parent: Path, name: str) -> Path:
    """Return an unused path in `parent`, made of `name` and the current time. It is not created."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    return next(
        path
        for suffix in chain([""], (f"-{number}" for number in count(2)))
        if not (path := parent / (stem + suffix)).exists()
    )


def notify_directory_written(controller: WorkspaceController, directory: Path) -> None:
    """Post a message with a button that opens `directory`."""
    controller.show_message(f"Wrote {directory}.", ("Open the folder", partial(dialogs.open_with_system, directory)))


def export_to_new_directory(
    controller: WorkspaceController, name: str, write: Callable[[Lab, Path, Job], object]
) -> None:
    """Ask for a parent directory, then run `write(lab, directory, job)` as a job."""

    def start_export(parent: Path) -> None:
        directory = get_unique_directory(parent, name)
        controller.start_job(
            "Exporting",
            lambda lab, job: write(lab, directory, job),
            lambda _: notify_directory_written(controller, directory),
            allows_recording=True,
        )

    dialogs.choose_directory(
        controller.main_window, "Export into a new folder within", controller.lab.workspace.results, start_export
    )
