"""The jobs that the Bench page and the set-up guide share."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from holo_lab.app.hardware.display import show_screen_name
from holo_lab.app.lab import Lab
from holo_lab.core.jobs import Job
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets import dialogs

IDENTIFY_DURATION_S = 10


def start_bench_file_job(
    controller: WorkspaceController, write: Callable[[Path], None], on_success: Callable[[], object]
) -> None:
    """Call `write` with the path of bench.toml, and disconnect. It asks first if that turns the laser off."""

    def run_job(lab: Lab, job: Job) -> None:
        write(lab.workspace.bench_file)  # First, so that invalid settings do not cause a disconnection.
        lab.close()

    start_job = partial(controller.start_job, "Saving the settings", run_job, lambda _: on_success())
    if (laser := controller.lab.session.connected_laser) and laser.enabled_by_this_process:
        text = "Applying the settings disconnects the bench, which turns the laser off."
        dialogs.request_confirmation(controller.main_window, text, "Apply", start_job)
    else:
        start_job()


def identify_screen(screen: str, lab: Lab, job: Job) -> None:
    """Show the name of `screen` on it for `IDENTIFY_DURATION_S`."""
    with show_screen_name(lab.session, screen):
        for tick_index in range(10 * IDENTIFY_DURATION_S):
            job.report_progress(f'"{screen}" shows its name', tick_index // 10, IDENTIFY_DURATION_S)
            time.sleep(0.1)
