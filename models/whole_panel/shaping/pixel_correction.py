"""Cancelling stray light in a window, by small phase changes of every pixel.

Crosstalk at the phase wraps scatters light over the whole field. A large window collects so much of it that a smooth
correction, which moves the wraps, does not converge. Here no pixel crosses a wrap, so the problem is nearly linear.
"""

from collections.abc import Callable, Sequence

import numpy as np

from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.rendering.formulas import STEPS_PER_RAD
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator
from holo_lab.models.whole_panel.shaping.transforms import FourierTransform

_STEP_SIZE = 1.4
_MOMENTUM = 0.55
_BEAM_FLOOR = 0.15
"""Of the beam's peak amplitude. It bounds the phase change of pixels that get little light."""


def correct_pixels(
    propagator: WindowPropagator,
    transforms: Sequence[FourierTransform],
    steps: ArrayOrTensor,
    compute_error: Callable[[np.ndarray], np.ndarray | None],
    max_step_count: int,
) -> tuple[ArrayOrTensor, np.ndarray]:
    """Return the corrected hologram, and its fields (planes, rows, columns) on the propagator's grid.

    Args:
        propagator: The window's forward model.
        transforms: From the panel's pixels to each plane, on the panel's backend.
        steps: The hologram.
        compute_error: Returns the part of the given fields to cancel, or None if they are accurate enough.
        max_step_count: The maximum number of descent steps.
    """
    panel, grid, envelope = propagator.panel, propagator.grid, propagator.amplitude_envelope
    backend, xp = panel.backend, panel.xp
    cell_area = float((grid.y[1] - grid.y[0]) * (grid.x[1] - grid.x[0]))
    gain = _STEP_SIZE * float(STEPS_PER_RAD) * cell_area / len(transforms)
    gain /= panel.beam**2 + float(_BEAM_FLOOR * panel.twin.beam.max()) ** 2
    position, velocity = xp.asarray(steps, dtype=xp.float32) + 0.5, 0.0
    for index in range(max_step_count + 1):
        real, imaginary = panel.compute_field(steps, propagator.reference_phase, panel.beam)
        pupil = real + 1j * imaginary
        fields = np.array([backend.to_numpy(propagator.propagate_pixels(pupil, transform)) for transform in transforms])
        if index == max_step_count or (errors := compute_error(fields)) is None:
            break
        pupil_error: ArrayOrTensor = sum(
            transform.apply_adjoint(backend.to_device(error) / envelope)
            for transform, error in zip(transforms, errors, strict=True)
        )
        velocity = _MOMENTUM * velocity - gain * (pupil_error.imag * real - pupil_error.real * imaginary)
        position = (position + velocity).clip(0, PHASE_STEP_COUNT - 0.5)
        steps = xp.asarray(position, dtype=xp.int16)
    return steps, fields
