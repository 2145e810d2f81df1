import numpy as np
import pyqtgraph
import pytest
from PyQt6.QtCore import QPoint
from PyQt6.QtTest import QTest

from holo_lab.core.records import Roi
from holo_lab.ui.desktop.widgets import colormaps
from holo_lab.ui.desktop.widgets.camera_rendering import DisplayLevels, render_frame
from holo_lab.ui.desktop.widgets.colormaps import SATURATED_RGB, map_complex_to_rgb
from holo_lab.ui.desktop.widgets.formatting import format_duration
from holo_lab.ui.desktop.widgets.image_view import ImageView
from tests.support.gui_driver import LEFT, GuiDriver, process_events


@pytest.fixture(params=[False, True], ids=["aspect_ratio", "fill_widget"])
def view(qapp, request):
    """A view of a 200 x 100 image whose only bright pixel is at (120, 40)."""
    view = ImageView("Title", fill_widget=request.param)
    view.resize(640, 480)
    view.show()
    values = np.zeros((100, 200))
    values[40, 120] = 1
    view.show_image(values)
    yield view
    view.deleteLater()
    process_events()


def test_wheel_zooms_about_the_pointer(view):
    position, fitted_scale = view.map_to_widget((120, 40)), view.scale
    GuiDriver.scroll_wheel(view, position, 3)
    assert view.scale == pytest.approx(fitted_scale / 0.8**3)
    assert view.map_from_widget(position) == pytest.approx((120, 40))
    image = view.grab().toImage()
    assert image.pixelColor(position.toPoint()).lightness() > 150
    assert image.pixelColor(view.map_to_widget((121, 40)).toPoint()).lightness() < 20


def test_drag_pans_a_zoomed_view(view):
    view.set_view((100, 50), (50, 25))
    start, offset = view.map_to_widget((100, 50)).toPoint(), QPoint(60, 30)
    anchor_xy = view.map_from_widget(start.toPointF())
    QTest.mousePress(view, LEFT, pos=start)
    QTest.mouseMove(view, start + offset)
    QTest.mouseRelease(view, LEFT, pos=start + offset)
    assert view.map_from_widget((start + offset).toPointF()) == pytest.approx(anchor_xy)


def test_zoom_persists_until_the_image_shape_changes(view):
    view.set_view((100, 50), (50, 25))
    view.show_image(np.ones((100, 200)))
    assert view.get_visible_window().width < 60
    view.show_image(np.ones((80, 90)))
    assert view.get_visible_window() == Roi(0, 0, 90, 80)


def test_downsampled_frame_keeps_a_single_saturated_pixel():
    raw = np.zeros((12, 12), np.uint8)
    raw[5, 10] = 255
    image = render_frame(raw, DisplayLevels(black_counts=0, white_counts=255, saturation_counts=255), block_size=4)
    assert image.width() == 3 and image.pixelColor(2, 1).getRgb()[:3] == SATURATED_RGB


def test_amplitude_maps_to_brightness_and_phase_to_hue():
    red, dim, green, blue = map_complex_to_rgb(np.array([1, 0.5, np.exp(2j * np.pi / 3), np.exp(-2j * np.pi / 3)]))
    assert [color.argmax() for color in (red, green, blue)] == [0, 1, 2] and np.allclose(dim, red / 2, atol=1)


@pytest.mark.parametrize(("seconds", "expected"), [(-1, "0 s"), (80, "80 s"), (600, "10 min"), (16_200, "4.5 h")])
def test_duration_is_rounded_to_a_suitable_unit(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize("name", [colormaps.INTENSITY_COLORMAP, colormaps.DIVERGING_COLORMAP, "viridis"])
def test_color_tables_are_those_of_pyqtgraph(name):
    expected = pyqtgraph.colormap.get(name).getLookupTable(nPts=256, alpha=False)
    assert np.abs(colormaps.get_color_table(name) - expected.astype(int)).max() <= 2
