"""Remote control, through a server that each test starts on a free port of the loopback interface."""

import json
import os
import threading
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest

from holo_lab import Job
from holo_lab.core.errors import InputError
from holo_lab.ui.remote.server import RemoteServer
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import create_spot_array


@pytest.fixture
def server(whole_panel_lab):
    with RemoteServer(whole_panel_lab, 0) as server:
        worker = threading.Thread(target=server.process_commands, args=[job := Job()])
        worker.start()
        yield server
        job.cancel()
        worker.join()


def send_request(server, path, body=None, token=None):
    connection = HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    headers = {"Authorization": f"Bearer {server.token_file.read_text() if token is None else token}"}
    text = body if body is None or isinstance(body, str) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, text, headers)
    reply = connection.getresponse()
    status_and_body = reply.status, json.load(reply)
    connection.close()
    return status_and_body


def format_spot_list(xy):
    return [{"x": x, "y": y} for x, y in np.asarray(xy).tolist()]


def find_brightest_pixel(server):
    pixels = np.array(send_request(server, "/frame?x=20&y=30&width=80&height=60&exposure_s=0.0001")[1]["pixels"])
    return np.unravel_index(pixels.argmax(), pixels.shape)[::-1] + np.array([20, 30])


def test_the_server_listens_on_loopback_and_requires_its_token(whole_panel_lab, server):
    assert urlsplit(server.url).hostname == "127.0.0.1"
    assert os.name == "nt" or server.token_file.stat().st_mode & 0o077 == 0
    for token in ("", "not the token"):
        assert send_request(server, "/spots", {"spots": format_spot_list([(50, 50)])}, token)[0] == 401
    assert whole_panel_lab.session.connected_bench is None
    assert send_request(server, "/status")[1]["idle"] is True


def test_show_responds_after_the_panel_has_settled(whole_panel_lab, server):
    positions_xy = [(40, 50), (80, 70)]
    assert (
        send_request(server, "/sequence", {"patterns": [format_spot_list([xy]) for xy in positions_xy]})[1]["sequence"]
        == 2
    )
    bench = whole_panel_lab.session.bench
    assert bench.is_idle
    for index in (1, 0):
        assert send_request(server, "/show", {"index": index}) == (200, {"simulated": True, "index": index})
        assert bench.clock.now() - bench.shown_at_s == pytest.approx(0.2)
        assert find_brightest_pixel(server) == pytest.approx(positions_xy[index], abs=1)


def test_spots_are_set_balanced_moved_and_removed(whole_panel_lab, server):
    xy = create_spot_array(whole_panel_lab, 2).xy
    assert send_request(server, "/spots", {"spots": format_spot_list(xy), "feedback": 1})[1]["measured_spread"] < 0.02
    assert send_request(server, "/balance", {"values": [1.1, 1, None, 1]})[1]["frames"] == 0
    steps = send_request(server, "/path", {"to": format_spot_list(xy + 1)})[1]["sequence"]
    assert send_request(server, "/play", {})[1]["steps"] == steps
    assert np.array(send_request(server, "/status")[1]["spots"]) == pytest.approx(xy + 1)
    assert send_request(server, "/idle", {})[0] == 200 and whole_panel_lab.session.bench.is_idle


def test_an_invalid_request_is_reported_and_leaves_the_traps_displayed(whole_panel_lab, server):
    send_request(server, "/spots", {"spots": format_spot_list([(50, 50)])})
    levels = whole_panel_lab.session.bench.levels
    for path, body, expected_text in (
        ("/spots", "{not json", "Invalid JSON"),
        ("/spots", {"spots": [{"x": 1}]}, "spots.0.y"),
        ("/spots", {"spots": format_spot_list([(1, 2)]), "feedbak": 1}, "feedbak"),
        ("/spots", {"spots": format_spot_list([(1, 2)]), "unit": "um"}, "um_per_px"),
        ("/spots", {"spots": format_spot_list([(1e5, 2)])}, "Beyond the SLM's addressable field"),
        ("/show", {"index": 0}, "No sequence"),
        ("/frame?width=5000", None, "does not lie on the sensor"),
    ):
        status, reply = send_request(server, path, body)
        assert status == 400 and expected_text in reply["error"]
    assert whole_panel_lab.session.bench.levels is levels


def test_nothing_turns_the_laser_on(whole_panel_lab, server):
    get_simulation(whole_panel_lab).emitting = False
    assert send_request(server, "/laser", {"on": True})[0] == 404
    status, reply = send_request(server, "/spots", {"spots": format_spot_list([(50, 50)]), "measure": True})
    assert status == 409 and "laser is on" in reply["error"] and not get_simulation(whole_panel_lab).emitting


def test_a_port_in_use_and_a_short_token_are_refused(whole_panel_lab, server):
    with pytest.raises(InputError, match="Cannot listen"):
        RemoteServer(whole_panel_lab, urlsplit(server.url).port)
    server.token_file.write_text("1234")
    with pytest.raises(InputError, match="16 or more"):
        RemoteServer(whole_panel_lab, 0)


def test_a_path_plays_only_from_the_traps_that_it_was_planned_for(whole_panel_lab, server):
    path_request = {"to": format_spot_list([(60, 50)]), "steps": 3}
    send_request(server, "/spots", {"spots": format_spot_list([(50, 50)])})
    send_request(server, "/path", path_request)
    send_request(server, "/spots", {"spots": format_spot_list([(80, 70)])})
    for path, body in (("/play", {}), ("/show", {"index": 1})):
        status, reply = send_request(server, path, body)
        assert status == 400 and "/path again" in reply["error"]
    assert send_request(server, "/status")[1]["spots"] == [[80, 70]]
    send_request(server, "/path", path_request)
    assert [send_request(server, "/play", {})[0] for _ in range(2)] == [200, 400]
    assert send_request(server, "/show", {"index": 1})[0] == 200 and send_request(server, "/play", {})[1]["steps"] == 2


def test_arrays_are_stored_by_name_edited_and_inspected(whole_panel_lab, server, tmp_path):
    xy = create_spot_array(whole_panel_lab, 2).xy
    whole_panel_lab.spots(xy, tmp_path / "outside")
    assert send_request(server, "/save-array", {"name": "four"})[0] == 200
    assert send_request(server, "/arrays")[1]["arrays"] == ["four"]
    for path in ("/save-array", "/restore-array"):
        assert send_request(server, path, {"name": str(tmp_path / "outside")})[0] == 400
    assert (
        send_request(server, "/edit", {"remove": [0, 1], "weights": {"2": 2}, "dump": (xy[3] + 25).tolist()})[0] == 200
    )
    assert send_request(server, "/refine", {"feedback": 1})[1]["spots"] == 3
    assert send_request(server, "/restore-array", {"name": "four"})[1]["spots"] == 4
    reply = send_request(server, "/diagnostics", {"map": True})[1]
    assert [(row["x"], row["y"]) for row in reply["traps"]] == list(map(tuple, xy))
    assert all(abs(row["power"] - 1) < 0.03 for row in reply["traps"]) and reply["map_png"].startswith("iVBOR")
