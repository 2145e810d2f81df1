"""The occupancy detector, against the loadings of simulated fluorescence frames."""

import numpy as np
import pytest

from holo_lab import Spots
from holo_lab.core.errors import InputError
from holo_lab.models.whole_panel.motion.occupancy import fit_occupancy_detector
from tests.support.fluorescence import simulate_fluorescence

SQUARE_XY = Spots.square(6, 6, 14, (300, 200)).xy


@pytest.mark.parametrize(("angle_deg", "mirrored", "photon_count"), [(8, False, 150), (-100, True, 45)])
def test_expected_error_rate_matches_held_out_frames(angle_deg, mirrored, photon_count):
    frames, loadings = simulate_fluorescence(SQUARE_XY, 500, angle_deg, mirrored, photon_count)
    detector = fit_occupancy_detector(SQUARE_XY, frames[:200], angle_deg + 12, mirrored)
    error_rate = np.mean([detector.detect_atoms(frame) for frame in frames[200:]] != loadings[200:])
    assert error_rate < 0.06 and detector.error_rate.mean() == pytest.approx(error_rate, rel=0.4, abs=0.001)


def test_asymmetric_array_needs_no_angle():
    trap_xy = np.delete(SQUARE_XY, [1, 2, 15], axis=0)
    frames, loadings = simulate_fluorescence(trap_xy, 40, 130, True)
    np.testing.assert_array_equal(fit_occupancy_detector(trap_xy, frames).detect_atoms(frames[0]), loadings[0])


def test_unusable_frames_are_rejected():
    frames = simulate_fluorescence(SQUARE_XY, 40)[0]
    for arguments, message_pattern in (
        ((SQUARE_XY, frames), "symmetric"),
        ((SQUARE_XY, frames, 53), "at 53°, but at"),
        ((SQUARE_XY, frames[:5]), "at least 20"),
        ((Spots.ring(36, 80, (0, 0)).xy, frames, 0), "do not match"),
        ((SQUARE_XY, simulate_fluorescence(SQUARE_XY, 40, photon_count=0)[0], 0), "sites"),
    ):
        with pytest.raises(InputError, match=message_pattern):
            fit_occupancy_detector(*arguments)
    with pytest.raises(InputError, match="shape"):
        fit_occupancy_detector(SQUARE_XY, frames, 0).detect_atoms(frames[0, 1:])
