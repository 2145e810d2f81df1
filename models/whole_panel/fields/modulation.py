"""Complex modulation on a phase-only SLM: the hologram is the phase of the signal plus a wave that leaves the window.

Where the signal is zero the hologram is a plain grating, so the extinction does not depend on the phase response or
on crosstalk. The transmission is linear in the signal there, which lets corrections converge.
"""

import numpy as np

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.shaping.amplitude_modulation import compute_grating_phase, select_central_patch
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator

_MIXING_ANGLES_RAD = np.pi / 4 * (1 + np.linspace(-1, 1, 25) * np.abs(np.linspace(-1, 1, 25)) ** 0.5)
"""The signal's amplitude is the sine, and the dump wave's the cosine. The transmission is steepest at π/4."""
_TABLE_SIZE = 2048


class DumpWaveModulator:
    """Encodes complex transmissions for the window of `propagator`.

    Attributes:
        cycles_xy: The dump wave's frequency relative to the window's, in cycles per pixel.
        carrier_transmission: The complex amplitude that reaches the window at full transmission; 1 on an ideal SLM.
    """

    def __init__(self, propagator: WindowPropagator) -> None:
        self._propagator, self._backend = propagator, propagator.panel.backend
        self.cycles_xy, phase_rad = compute_grating_phase(propagator)
        self._dump = self._backend.to_device(compute_phasor(phase_rad))
        transmission = self._simulate_transmission()
        self.carrier_transmission = complex(transmission[-1])
        transmission[0] = 0
        transmission /= transmission[-1]
        moduli, known = np.linspace(0, 1, _TABLE_SIZE + 1).clip(1e-6), np.maximum.accumulate(np.abs(transmission))
        angles_rad = np.interp(moduli, known, _MIXING_ANGLES_RAD)
        shift_rad = np.interp(moduli, known[3:], np.angle(transmission[3:]))
        self._signal_table = self._backend.to_device(np.sin(angles_rad) / moduli * np.exp(-1j * shift_rad))
        self._dump_table = self._backend.to_device(np.cos(angles_rad))

    def encode_transmission(self, real: ArrayOrTensor, imaginary: ArrayOrTensor) -> ArrayOrTensor:
        """Return the phase steps for the transmission `real` + i·`imaginary` on each pixel, clipped to modulus 1."""
        panel, transmission = self._propagator.panel, real + 1j * imaginary
        index = panel.xp.asarray(abs(transmission).clip(0, 1) * _TABLE_SIZE + 0.5, dtype=panel.xp.int64)
        field = transmission * self._signal_table[index] + self._dump * self._dump_table[index]
        phase_rad = self._backend.compute_angle(*map(self._backend.make_contiguous, (field.imag, field.real)))
        return panel.quantize_phase(phase_rad + self._propagator.reference_phase)

    def _simulate_transmission(self) -> np.ndarray:
        """Return the amplitude that reaches the window at each mixing angle, from the per-pixel model of a patch."""
        panel, backend = self._propagator.panel, self._backend
        patch = select_central_patch(panel.twin.shape)
        reference_phase, dump = self._propagator.reference_phase[patch] * 1, self._dump[patch]
        taper = np.outer(*map(np.hanning, reference_phase.shape))
        taper, transmission = backend.to_device(taper / taper.sum()), []
        for angle_rad in _MIXING_ANGLES_RAD.tolist():
            field = dump * float(np.cos(angle_rad)) + float(np.sin(angle_rad))
            steps = panel.quantize_phase(reference_phase + backend.compute_angle(field.imag, field.real))
            real, imaginary = panel.compute_field(steps, reference_phase, taper)
            transmission.append(complex(real.sum(), imaginary.sum()))
        return np.array(transmission)
