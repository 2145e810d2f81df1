"""Gerchberg–Saxton (1972) and mixed-region amplitude freedom (Pasienski and DeMarco 2008), as baselines for `free`.

Both use the twin's beam, wavefront and geometry, and neither controls the absolute brightness.
"""

from collections.abc import Callable

import numpy as np

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator
from holo_lab.models.whole_panel.shaping.transport import compute_transport_phase

MIXING_WEIGHTS = {"gs": 1.0, "mraf": 0.45}
"""The weight of the target against the field outside the window, which Gerchberg–Saxton sets to zero."""
_ITERATION_COUNT = 60


def solve_by_projection(
    propagator: WindowPropagator, target: np.ndarray, method: str, seed: int, check_cancelled: Callable[[], None]
) -> ArrayOrTensor:
    """Return a hologram's phase steps, by alternating projections.

    Args:
        propagator: The window's forward model.
        target: The intensity on `propagator.grid`.
        method: "gs", which starts from a random phase, or "mraf", which starts from the optimal transport phase.
        seed: Of the random phase.
        check_cancelled: Called once per iteration.
    """
    panel, grid, mixing = propagator.panel, propagator.grid, MIXING_WEIGHTS[method]
    to_device, target = panel.backend.to_device, np.maximum(target, 0) * propagator.window_mask
    if method == "gs":
        initial_phase = np.random.default_rng(seed).uniform(0, 2 * np.pi, panel.twin.shape)
    else:
        initial_phase = compute_transport_phase(grid, target, *map(compute_pixel_positions, panel.twin.shape))
    cell_area = float((grid.y[1] - grid.y[0]) * (grid.x[1] - grid.x[0]))
    amplitude, mask = to_device(np.sqrt(target)) / propagator.amplitude_envelope, to_device(propagator.window_mask)
    amplitude *= float((panel.beam**2).sum() / cell_area / (amplitude**2).sum()) ** 0.5
    transform, phasor = propagator.transform, to_device(compute_phasor(initial_phase))
    for _ in range(_ITERATION_COUNT):
        check_cancelled()
        field = panel.beam * phasor
        far_field = transform.apply_forward(field)
        update = far_field * mask * (mixing * amplitude / (abs(far_field) + 1e-12) - (1 - mixing))
        field = (1 - mixing) * field + transform.apply_adjoint(update * cell_area)
        phasor = field / (abs(field) + 1e-20)
    return panel.quantize_phase(panel.backend.compute_angle(phasor.imag, phasor.real) + propagator.reference_phase)
