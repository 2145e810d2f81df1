"""Beams, fields, shapes and z-stacks through `RemoteClient`, checked against the simulator's true light."""

import numpy as np
import pytest

from benchmarks.field_truth import compute_overlap
from holo_lab import Roi, compute_beam_field
from holo_lab.ui.remote.client import RemoteError
from tests.support.whole_panel_scenes import compute_beam_fraction


def test_beams_are_shown_balanced_and_imaged_in_depth(whole_panel_lab, client):
    lab, roi = whole_panel_lab, whole_panel_lab.calibration.geometry.readout.roi
    centres_xy = roi.centre_xy + np.array([(-18, 0), (18, 0)])
    answer = client.show_beam("lg", centres_xy, l=np.int64(2), fidelity=0.995)
    assert answer["beams"]["parameters"]["l"] == 2 and answer["frames"] == 0 and answer["reachable"]
    window = Roi(*client.send_command("balance", values=[1, 2], gain=1)["window"])
    image = compute_beam_fraction(lab, lab.display.levels, window)
    left_power, right_power = (half.sum() for half in np.array_split(image, 2, axis=1))
    assert left_power / right_power == pytest.approx(2, rel=0.15)
    stack = client.capture_z_stack(np.array([0, 2]))
    assert stack.shape == (2, *window.shape) and compute_overlap(stack[0], image) > 0.97 > compute_overlap(*stack)
    with pytest.raises(RemoteError, match="beams are one field"):
        client.send_command("path", to=centres_xy)


def test_fields_and_shapes_are_sent_as_arrays(whole_panel_lab, client):
    lab, roi = whole_panel_lab, whole_panel_lab.calibration.geometry.readout.roi
    field = compute_beam_field("hg", roi.shape, m=1, n=0, waist=8)
    assert client.show_field(field, window=roi, measure=True)["measured_fidelity"] > 0.98
    assert compute_overlap(compute_beam_fraction(lab, lab.display.levels, roi), np.abs(field) ** 2) > 0.98
    image = np.abs(field.T) ** 2
    assert client.show_shape(image)["reachable"]
    assert compute_overlap(compute_beam_fraction(lab, lab.display.levels, roi), image) > 0.98
    assert client.show_shape(np.array([image, image.T]), z=[0, 4])["z_waves"] == [0, 4]


def test_invalid_requests_leave_the_hologram(whole_panel_lab, client):
    client.show_beam("gaussian", whole_panel_lab.calibration.geometry.readout.roi.centre_xy)
    levels, field = whole_panel_lab.display.levels, np.ones((16, 16), complex)
    for call, message in [
        (lambda: client.show_beam("airy"), "no beam"),
        (lambda: client.show_beam("lg", m=1), "no parameter m"),
        (lambda: client.show_beam("lg", (1e6, 0)), "lie on the sensor"),
        (lambda: client.show_beam("lg", unit="um"), "sample's scale"),
        (lambda: client.send_command("beam", kind="lg", out="beam"), "out: Extra inputs"),
        (lambda: client.send_command("beam", kind="lg", centres=[]), "centres"),
        (lambda: client.show_field(field.real), "Give a complex field"),
        (lambda: client.show_field(field, window=(1, 2, 3)), "window"),
        (lambda: client.show_field(field, fidelity=2), "below 1"),
        (lambda: client.show_shape(np.array("target.png")), "Give a real image"),
        (lambda: client.show_shape(np.ones((2, 16, 16)), z=[1]), "its own depth"),
        (lambda: client.capture_z_stack([1e3]), "Give depths within"),
    ]:
        with pytest.raises(RemoteError, match=message) as error:
            call()
        assert error.value.status == 400 and whole_panel_lab.display.levels is levels
