from dataclasses import replace

import numpy as np
import pytest

from holo_lab.core.errors import InputError
from holo_lab.models.ptychography.disc_detection import PupilDiscs
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.led_check import check_led_geometry
from holo_lab.models.ptychography.reconstruction import reconstruct_sample
from tests.support import ptychograms

SCAN = ptychograms.create_led_array(5, 5e-3)


@pytest.fixture(scope="module")
def frames():
    return ptychograms.simulate_noisy_frames(SCAN, pupil=ptychograms.create_aberrated_pupil(0.5))[0]


@pytest.fixture
def without_discs(monkeypatch):
    monkeypatch.setattr(PupilDiscs, "is_significant", lambda *_: False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"NA": 0.14}, "the NA: 0.1"), ({"magnification": 6}, "magnification"), ({"wavelength": 4e-7}, "wavelength")],
)
def test_error_names_the_wrong_parameter(frames, run_fp_command, tmp_path, changes, cause):
    path = ptychograms.write_ptylab_file(tmp_path / "a.hdf5", frames, SCAN, **changes)
    message = run_fp_command("reconstruct", path, "--out", tmp_path / "out", status=1)
    assert "geometry contradicts" in message and cause in message.split("Check")[1]
    assert not (tmp_path / "out").exists()


def test_wrong_na_is_rejected_without_discs(frames, without_discs):
    with pytest.raises(InputError, match="geometry contradicts"):
        check_led_geometry(replace(SCAN, na=0.2), np.sqrt(frames[:, :32, :32]))


@pytest.mark.parametrize(
    ("matrix", "hint"), [([[-1, 0], [0, 1]], 'led_axes = "+x-y"'), ([[0, 1], [1, 0]], "`encoder` as (x, y)")]
)
def test_orientation_is_found_without_discs(frames, without_discs, matrix, hint):
    check = check_led_geometry(replace(SCAN, positions_m=SCAN.positions_m @ matrix), np.sqrt(frames))
    assert check.status == "corrected" and hint in check.message
    assert min(np.abs(check.nominal_scan.positions_m - sign * SCAN.positions_m).max() for sign in (1, -1)) < 1e-9


def test_frames_that_no_object_explains_are_rejected():
    unrelated = [ptychograms.create_texture(24, np.random.default_rng(seed)) for seed in range(SCAN.frame_count)]
    with pytest.raises(InputError, match="would be noise"):
        reconstruct_sample(FrameStack(unrelated), SCAN)


def test_right_geometry_is_accepted_in_dim_light():
    frames, truth = ptychograms.simulate_noisy_frames(SCAN, 40, photons=30)
    assert ptychograms.compute_amplitude_psnr_db(reconstruct_sample(FrameStack(frames), SCAN).sample, truth) > 20
