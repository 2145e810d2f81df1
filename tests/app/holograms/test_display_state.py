"""`Lab.display` follows every route by which a hologram reaches the panel."""

import numpy as np

from holo_lab import Target
from tests.support.whole_panel_scenes import create_spot_array


def test_reading_display_opens_no_device(small_lab):
    display = small_lab.display
    assert display.is_idle and (display.levels, display.traps, display.f, display.result) == (None,) * 4
    assert small_lab.session.connected_bench is None


def test_display_follows_aperture_holograms(small_lab):
    display, target = small_lab.display, Target(np.pad(np.ones((8, 8)), 20), shape_only=True)
    (result,) = small_lab.propose(target, method="expert")
    assert display.result is result and display.f is result.f and display.is_showing(result.levels)
    small_lab.propose(target, method="fast", offline=True)
    assert display.result is result
    alternative = small_lab.show_alternative(result, target, 1)
    assert display.result is alternative and np.array_equal(display.f, result.alternatives[0])
    small_lab.show_f(result.f)
    assert display.result is None and display.f is result.f
    assert small_lab.live(target) is display.result


def test_display_drops_traps_when_any_other_pattern_is_shown(whole_panel_lab):
    lab, display = whole_panel_lab, whole_panel_lab.display
    result = lab.spots(spots := create_spot_array(lab, 2), measure=False)
    assert display.result is result and display.traps is result.traps and not display.is_idle
    lab.panel.drag(setpoint := spots.shift_positions(np.array([3, 0])), None)
    assert display.result is None and display.traps.requested is setpoint
    for replace_hologram in (lab.idle, lab.close, lambda: lab.panel.pattern(vortex=1)):
        lab.show(result)
        assert display.traps is result.traps
        replace_hologram()
        assert display.traps is None and display.result is None
