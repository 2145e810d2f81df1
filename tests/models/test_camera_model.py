import numpy as np
import pytest

from holo_lab.calibration.whole_panel.linearized_camera import counts_to_intensity, intensity_to_counts
from holo_lab.models.devices.camera import CameraModel


@pytest.mark.parametrize("gamma", [0.7, 1.0, 1.2])
def test_response_and_its_inverse_are_not_clipped_beyond_the_table(gamma):
    table, intensity = np.linspace(0, 2.5, 600) ** 2, np.array([[0.5, 6.0], [7.0, 300.0]])
    model = CameraModel(table, 255 * table**gamma, np.ones((2, 2)), np.zeros((2, 2)), 0.0, gamma, 0.0, 0.1, 0.05)
    expected = 255 * intensity**gamma
    np.testing.assert_allclose(model.compute_counts(intensity), expected, rtol=1e-4)
    np.testing.assert_allclose(intensity_to_counts(model, 255, intensity), expected, rtol=1e-4)
    np.testing.assert_allclose(counts_to_intensity(model, 255, expected), intensity, rtol=1e-4)
