"""A stop in an intermediate Fourier plane, which removes the zero order: an iris, a knife edge or a block."""

from dataclasses import dataclass

import numpy as np

from holo_lab.drivers.simulated.parameters import ParameterSampler, SimulationOptions

_SIZE_RANGES = {"iris": (0.27, 0.42), "knife_edge": (0.02, 0.12), "block": (0.04, 0.16)}
_MAX_SIDE_CYCLES = 0.35
"""The limit on the length that sizes refer to. It keeps an iris within the SLM's Nyquist frequency."""


@dataclass(frozen=True)
class FieldStop:
    """A stop. Lengths are in cycles per SLM pixel from the zero order.

    Attributes:
        kind: "iris", "knife_edge" or "block".
        direction_xy: The unit vector towards the open field. A block's holder extends in the opposite direction.
        centre_cycles_xy: The centre of an iris or a block, or a point on a knife edge.
        radius_cycles: The radius of an iris or a block.
        edge_cycles: The width of the penumbra, since the stop is slightly out of focus.
        sensor_xy: The sensor position of an iris's centre.
    """

    kind: str
    direction_xy: np.ndarray
    centre_cycles_xy: np.ndarray
    radius_cycles: float
    edge_cycles: float
    sensor_xy: np.ndarray

    def compute_transmission(self, cycles_x: np.ndarray, cycles_y: np.ndarray) -> np.ndarray:
        """Return the power transmission, from 0 to 1, in the broadcast shape of the arguments."""
        offset = cycles_x - self.centre_cycles_xy[0] + 1j * (cycles_y - self.centre_cycles_xy[1])
        offset = offset * complex(*self.direction_xy).conjugate()
        if self.kind == "iris":
            clearance = self.radius_cycles - np.abs(offset)
        elif self.kind == "knife_edge":
            clearance = offset.real
        else:
            holder_distance = np.hypot(np.maximum(offset.real, 0), offset.imag)
            clearance = np.minimum(np.abs(offset) - self.radius_cycles, holder_distance - self.radius_cycles / 8)
        return (0.5 + 0.5 * np.sin(np.pi * np.clip(clearance / self.edge_cycles, -0.5, 0.5))).astype(np.float32)


def sample_field_stop(options: SimulationOptions, px_per_cycle: np.ndarray) -> FieldStop | None:
    """Return the stop of `options`, or None. See `PointingParameters` for `px_per_cycle`."""
    kind = options.field_stop
    if kind is None or kind == "none":
        return None
    sampler = ParameterSampler(options, 7)
    sampled_deg, sampled_size = sampler(0, 360), sampler(*_SIZE_RANGES[kind])
    angle = np.radians(sampled_deg if options.field_stop_deg is None else options.field_stop_deg)
    direction_xy = np.array([np.cos(angle), np.sin(angle)])
    side_cycles = min(min(options.sensor_shape) / np.sqrt(abs(np.linalg.det(px_per_cycle))), _MAX_SIDE_CYCLES)
    size_cycles = float((options.field_stop_size or sampled_size) * side_cycles)
    centre_distance = {"iris": sampler(1.1, 1.5), "knife_edge": 1.0, "block": sampler(-0.3, 0.3)}[kind]
    return FieldStop(
        kind=kind,
        direction_xy=direction_xy,
        centre_cycles_xy=centre_distance * size_cycles * direction_xy,
        radius_cycles=size_cycles,
        edge_cycles=float(sampler(0.003, 0.012) * side_cycles),
        sensor_xy=np.array(options.sensor_shape[::-1]) * (0.5 + sampler.sample_vector(0, 0.12)),
    )
