"""An experiment's shots through `RemoteClient`, in the style of a labscript device worker."""

import numpy as np
import pytest
from scipy import ndimage

from holo_lab import Spots
from holo_lab.ui.remote.client import RemoteError
from tests.support.fluorescence import simulate_fluorescence
from tests.support.whole_panel_scenes import PITCH_PX, create_spot_array


class TweezerWorker:
    """The hooks that labscript's BLACS calls before, during and after a shot."""

    def __init__(self, client, target_xy):
        self.client, self.target_xy = client, target_xy

    def transition_to_buffered(self, array_name):
        self.client.send_command("restore-array", name=array_name, measure_drift=False)

    def on_fluorescence_frame(self, frame, is_triggered):
        occupancy = self.client.detect_atoms(frame)
        options = {"max_dip": 0.3, "play": not is_triggered}
        answer = self.client.send_command("rearrange", occupancy=occupancy, to=self.target_xy, **options)
        return answer | (self.client.send_command("arm") if is_triggered else {})

    def transition_to_manual(self):
        return self.client.send_command("disarm")["triggered"]


def test_shots_fill_the_target_by_clock_and_by_trigger(whole_panel_lab, client):
    sites = create_spot_array(whole_panel_lab)
    target_xy = Spots.square(2, 1, PITCH_PX, sites.xy[4]).xy
    client.send_command("spots", spots=sites.xy)
    client.send_command("save-array", name="loading")
    frames, loadings = simulate_fluorescence(sites.xy, 42)
    assert max(client.fit_detector(frames[2:], angle_deg=0)["error_rate"]) < 0.01
    worker, bench = TweezerWorker(client, target_xy), whole_panel_lab.session.bench
    for frame, loading, is_triggered in zip(frames, loadings, (False, True), strict=False):
        worker.transition_to_buffered(client.list_arrays()[0])
        answer = worker.on_fluorescence_frame(frame, is_triggered)
        assert loading[answer["atom_indices"]].all() and answer["predicted_dip"] < 0.3 and answer["late"] == []
        for index in range(answer.get("armed", 0)):
            assert index != 2 or client.get_status()["triggered"] == 2
            bench.slm.send_trigger()
            bench.clock.sleep(1 / answer["rate_hz"])
        assert worker.transition_to_manual() == (answer["steps"] if is_triggered else None)
        assert np.sort(client.get_status()["spots"][:2], axis=0) == pytest.approx(target_xy)
        image = client.capture_frame(exposure_s=3e-4)
        brightness = ndimage.map_coordinates(image.astype(float), np.vstack([target_xy, sites.xy[[0, 8]]]).T[::-1])
        assert image.dtype == np.uint8 and brightness[:2].min() > 2 * brightness[2:].max()


def test_invalid_requests_are_refused_and_names_reach_no_path(whole_panel_lab, client):
    client.send_command("spots", spots=[(60, 60), (80, 60)])
    whole_panel_lab.save(whole_panel_lab.display.result, whole_panel_lab.workspace.root / "outside")
    levels, fields = whole_panel_lab.display.levels, {"occupancy": [1, 0], "to": [(70, 60)]}
    for send_request, message_pattern in (
        (lambda: client.send_command("rearrange", **fields, array="../outside"), "There is no array"),
        (lambda: client.send_command("rearrange", **fields, to_array="a"), "either to or to_array"),
        (lambda: client.send_command("rearrange", **fields | {"occupancy": [2, 0]}), "occupancy.0"),
        (lambda: client.send_command("occupancy"), "not a .npy file"),
        (lambda: client.detect_atoms(np.zeros((4, 4))), "no detector"),
        (lambda: client.send_command("arm"), "No sequence"),
    ):
        with pytest.raises(RemoteError, match=message_pattern) as error:
            send_request()
        assert error.value.status == 400 and whole_panel_lab.display.is_showing(levels)
