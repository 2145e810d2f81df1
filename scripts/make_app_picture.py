"""Regenerate docs/app.png and docs/app-traps.png, by using the app on the simulated bench.

Run `python -m scripts.make_app_picture` from the repository's root. It needs no display.
"""

import os
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw
from PyQt6.QtCore import QSettings
from PyQt6.QtWidgets import QApplication

from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.shell.application import open_main_window
from tests.support.gui_driver import GuiDriver

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"


def save_screenshot(gui, name):
    gui.wait_seconds(2)
    gui.window.grab().save(str(DOCS_DIRECTORY / name))


def write_logo(path):
    image = Image.new("L", (600, 600))
    ImageDraw.Draw(image).text((300, 300), "holo\nlab", 255, anchor="mm", align="center", font_size=230, stroke_width=7)
    image.save(path)
    return path


def main():
    os.environ["QT_QPA_PLATFORM"] = "offscreen"
    _application = QApplication([])
    with tempfile.TemporaryDirectory() as directory:
        settings = QSettings(f"{directory}/desktop.ini", QSettings.Format.IniFormat)
        with open_main_window(settings, Path(directory) / "my-lab") as window:
            window.set_theme("Dark")
            window.resize(1366, 720)
            gui = GuiDriver(window)
            gui.wait_for_job()
            gui.workspace_view.job_bar.hide()  # It shows the temporary directory.
            page = gui.show_page(PageId.DESIGN)
            gui.wait_seconds(1)
            gui.select_option(page.editor.beam_controls.kind_combo, "Laguerre–Gauss")
            gui.run_job(page.hologram_controls.propose_button)
            gui.drop_file(page, write_logo(Path(directory) / "logo.png"))
            gui.wait_until(lambda: page.editor.design.image is not None)
            gui.run_job(page.hologram_controls.refine_button)
            save_screenshot(gui, "app.png")

            page = gui.show_page(PageId.TRAPS)
            gui.wait_until(lambda: page.panel)
            gui.select_option(page.array_tool.kind_combo, "hexagonal")
            for box, value in (
                (page.array_tool.column_count_box, 7),
                (page.array_tool.row_count_box, 7),
                (page.array_tool.pitch_box, 30),
            ):
                gui.type_value(box, value)
            gui.click_button(page.array_tool.create_array_button)
            gui.wait_until(lambda: page.result)
            gui.drag_on_canvas(page.canvas, page.editor.spots.xy[24])
            gui.run_job(page.refine_button)
            gui.select_tab(page.view_tabs.tabBar(), "Map")
            save_screenshot(gui, "app-traps.png")


if __name__ == "__main__":
    main()
