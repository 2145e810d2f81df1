import json
from types import SimpleNamespace

import numpy as np
import pyqtgraph as pg
import pytest
import tifffile
from PyQt6.QtCore import QPointF
from PyQt6.QtTest import QTest

from holo_lab.app.hardware.live_view import LiveFrame
from holo_lab.core.records import Roi
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.widgets.colormaps import SATURATED_RGB
from tests.support.gui_driver import RIGHT


@pytest.fixture
def page(gui):
    design_page = gui.workspace_view.current_page
    gui.wait_until(lambda: design_page.comparison.measured_nrmse)
    page = gui.show_page(PageId.CAMERA)
    gui.wait_until(lambda: page.inspector.frame and page.f_editor.f.any())
    return page


def read_rgb(image):
    """Return an RGB32 `QImage` as (rows, columns, RGB)."""
    pixels = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8)
    return pixels.reshape(image.height(), image.width(), 4)[..., 2::-1]


def test_frozen_frame_supports_readout_zoom_profile_and_snapshot(gui, page):
    inspector, roi = page.inspector, gui.controller.snapshot.geometry.readout.roi
    gui.click_button(page.live_check_box)
    frame, view = inspector.frame, inspector.image_view
    gui.wait_seconds(0.1)
    assert inspector.frame is frame and frame.window == roi

    position = view.map_to_widget((roi.x + 15, roi.y + 16))
    QTest.mouseMove(view, position.toPoint())
    assert view.get_caption() == f"x {roi.x + 15}, y {roi.y + 16}: {frame.raw[16, 15]} counts"

    fitted_scale = view.scale
    gui.scroll_wheel(view, position, 5)
    assert view.scale > fitted_scale / 0.8
    gui.click_button(page.fit_button)
    assert view.scale == pytest.approx(fitted_scale)

    gui.click_button(inspector.profile_check_box)
    assert {counts for _, counts in inspector.profile_plot.curves["profile"].points} <= set(frame.raw[roi.height // 2])
    gui.drag_on_canvas(view, view.line_xy[0], (roi.x + 15, roi.y + 16))
    assert inspector.profile_plot.curves["profile"].points[0] == (0, frame.raw[16, 15])

    linear_brightness = read_rgb(view.image).mean()
    gui.click_button(inspector.log_scale_check_box)
    assert read_rgb(view.image).mean() > 1.5 * linear_brightness

    gui.press_keys("Ctrl+S")
    gui.wait_until(lambda: gui.message.startswith("Saved"))
    (path,) = gui.controller.lab.workspace.results.glob("snapshots/*.tif")
    with tifffile.TiffFile(path) as file:
        assert np.array_equal(file.asarray(), frame.raw) and json.loads(file.pages[0].description)["simulated"]


def test_dragging_histogram_sets_levels(gui, page, monkeypatch):
    monkeypatch.setitem(pg.CONFIG_OPTIONS, "mouseRateLimit", 0)  # Otherwise fast moves are dropped.
    inspector, histogram = page.inspector, page.inspector.histogram_plot
    gui.click_button(page.live_check_box)
    gui.wait_seconds(0.5)
    box = histogram.plotItem.vb
    positions = [
        QPointF(histogram.mapFromScene(box.mapViewToScene(QPointF(counts, box.viewRect().center().y()))))
        for counts in np.linspace(inspector.levels_region.getRegion()[1], 200, 4)
    ]
    QTest.mouseMove(histogram.viewport(), positions[0].toPoint())
    gui.drag_mouse(histogram.viewport(), *positions)
    assert inspector.levels_region.getRegion()[1] > 120 and not inspector.auto_levels_check_box.isChecked()


def test_whole_sensor_view_marks_saturated_pixels(gui, page):
    gui.select_option(page.area_combo, "Whole sensor")
    gui.type_value(page.exposure_box, 300)
    gui.wait_until(lambda: page.inspector.frame.exposure_s == 0.3)
    raw, image = page.inspector.frame.raw, page.inspector.image_view.image
    is_marked = (read_rgb(image) == SATURATED_RGB).all(axis=-1)
    assert (
        raw.shape == (256, 320) and is_marked[raw == 255].all() and is_marked.any() and not is_marked[raw < 240].any()
    )
    gui.wait_until(lambda: "px saturated" in gui.workspace_view.status_bar.saturation_label.text())


def test_edited_f_matrix_is_displayed(gui, page):
    editor, bench, encoder = page.f_editor, gui.controller.bench, gui.controller.snapshot.geometry.encoder
    gui.click_button(page.clear_button)
    gui.wait_until(lambda: bench.is_idle)
    first_cell = editor.get_cell_rect(2, 5).center()
    gui.drag_mouse(editor, first_cell)
    gui.wait_until(
        lambda: (
            not bench.is_idle
            and page.inspector.frame.displayed_levels is bench.levels
            and page.hologram_view.caption == "the aperture"
        )
    )
    y, x = np.unravel_index(
        page.inspector.frame.convert_to_counts(gui.controller.snapshot.geometry.readout).argmax(), (48, 48)
    )
    assert x > 26 and y < 22
    gui.wait_until(lambda: np.array_equal(page.hologram_view.values, bench.levels[encoder.aperture.slices]))

    second_cell = editor.get_cell_rect(6, 1).center()
    gui.drag_mouse(editor, second_cell, second_cell + QPointF(60, 60))
    assert editor.f[6, 1] == pytest.approx(0.5j, abs=0.02)
    gui.type_value(editor.phase_box, 180)
    gui.drag_mouse(editor, first_cell, button=RIGHT)
    display = gui.controller.lab.display
    gui.wait_until(lambda: (f := display.f) is not None and np.count_nonzero(f) == 1 and f[6, 1].real < -0.4)


def test_hot_pixels_are_not_saturation_before_a_calibration():
    raw, identity = np.zeros((8, 8), np.uint8), SimpleNamespace(sensor_bits=8)
    frame = LiveFrame(raw, Roi.from_shape(raw.shape))
    raw[[0, 2, 7], [0, 5, 7]] = 255
    assert frame.count_saturated_pixels(identity, None) == 0
    raw[5, 2:4] = 255
    assert frame.count_saturated_pixels(identity, None) == 2
