"""The complex fields of the standard beams, alone or as the shape of each trap of an array."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import scipy

from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.fields.beam_kinds import BEAM_KINDS, BEAM_PARAMETERS

_MAX_INDEX = 50
_MIN_LENGTH_PX, _MAX_LENGTH_PX = 1e-3, 1e5
_EDGE_PER_ERF_SCALE = 1.8124
"""erfc(x / s) / 2 falls from 0.9 to 0.1 over this multiple of s."""
_TAIL_WAISTS = 2.0
"""A Gaussian's intensity is 0.03% of its peak at this radius."""
_ARRAY_SAMPLE_COUNT, _ARRAY_ITERATION_COUNT = 2048, 60


@dataclass(frozen=True)
class StandardBeam:
    """A `kind` of `BEAM_KINDS`, with a value for each of its `parameters`. Lengths are in sensor pixels."""

    kind: str
    parameters: Mapping[str, float]

    @classmethod
    def from_parameters(
        cls, kind: str, parameters: Mapping[str, float | None], spot_waist_px: float, px_per_unit: float = 1.0
    ) -> "StandardBeam":
        """Validate `parameters`, and give defaults to those that are absent or None.

        Args:
            kind: A key of `BEAM_KINDS`.
            parameters: Values by name.
            spot_waist_px: The waist of a focused spot. Default lengths are the multiples of it that use the beam well.
            px_per_unit: The factor that converts the lengths in `parameters` to pixels.
        """
        if kind not in BEAM_KINDS:
            raise InputError(f'There is no beam "{kind}". Choose from {", ".join(BEAM_KINDS)}.')
        names, values = BEAM_KINDS[kind].parameter_names, {}
        for name, value in parameters.items():
            if value is None:
                continue
            if name not in names:
                raise InputError(f'The beam "{kind}" has no parameter {name}. It takes {", ".join(names)}.')
            values[name] = _convert_parameter(name, value, px_per_unit)
        values = _compute_defaults(kind, values, spot_waist_px) | values
        return cls(kind, {name: values[name] for name in names})

    @property
    def half_size_xy(self) -> np.ndarray:
        """Half of the (width, height) of the rectangle that holds the beam, in px."""
        values = self.parameters
        if self.kind in ("gaussian", "lg", "hg", "bessel"):
            order = 0 if self.kind == "bessel" else _compute_mode_order(self.kind, values)
            radius = values["waist"] * (np.sqrt(order + 1) + _TAIL_WAISTS - 1 + 0.2 * bool(order))
            if self.kind == "bessel":
                radius += abs(values["l"]) * values["radius"] / 2.405
            return np.full(2, radius)
        if self.kind == "ring":
            return np.full(2, values["radius"] + _TAIL_WAISTS * values["width"] / 2)
        if self.kind in ("square", "disc"):
            along = across = values["size"] / 2 + values["edge"]
        else:
            across = _TAIL_WAISTS * values["width"] / 2
            along = values["length"] / 2 + across if self.kind == "line" else _TAIL_WAISTS * values["length"] / 2
        angle_rad = np.radians(values.get("angle_deg", 0.0))
        cos, sin = abs(np.cos(angle_rad)), abs(np.sin(angle_rad))
        return np.array([along * cos + across * sin, along * sin + across * cos])

    def compute_field(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the complex field, at an arbitrary scale, at the offsets `x` and `y` in px from the beam's centre."""
        values, special = self.parameters, scipy.special
        position = (x + 1j * y) * np.exp(-1j * np.radians(values.get("angle_deg", 0.0)))
        x, y, r = position.real, position.imag, np.abs(position)
        winding = int(values.get("l", 0))
        vortex = np.exp(1j * winding * np.angle(position))
        gaussian = np.exp(-((r / values.get("waist", np.inf)) ** 2))
        match self.kind:
            case "gaussian":
                profile = gaussian
            case "lg":
                u = 2 * (r / values["waist"]) ** 2
                profile = u ** (abs(winding) / 2) * special.eval_genlaguerre(values["p"], abs(winding), u) * gaussian
            case "hg":
                scale = np.sqrt(2) / values["waist"]
                profile = special.eval_hermite(values["m"], x * scale) * special.eval_hermite(values["n"], y * scale)
                profile = profile * gaussian
            case "bessel":
                profile = special.jv(abs(winding), special.jn_zeros(0, 1)[0] * r / values["radius"]) * gaussian
            case "ring":
                profile = np.exp(-((2 * (r - values["radius"]) / values["width"]) ** 2))
            case "line":
                profile = _compute_plateau(x, values["length"], values["width"])
                profile = profile * np.exp(
                    1j * values["phase_rad"] * x / values["length"] - (2 * y / values["width"]) ** 2
                )
            case "sheet":
                profile = np.exp(-((2 * x / values["length"]) ** 2) - (2 * y / values["width"]) ** 2)
            case "square":
                along_x, along_y = (_compute_plateau(axis, values["size"], values["edge"]) for axis in (x, y))
                profile = along_x * along_y
            case _:
                profile = _compute_plateau(r, values["size"], values["edge"])
        return profile * vortex

    def sample_array(self, window: Roi, centres_xy: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
        """Return the field on `window`, with a peak of 1, of a copy at each of `centres_xy` (n, 2).

        `amplitudes` (n,) are the copies' complex factors.
        """
        field, (y, x) = np.zeros(window.shape, complex), np.mgrid[window.slices]
        reach_xy = 2 * self.half_size_xy + 1
        for centre_xy, amplitude in zip(centres_xy, amplitudes, strict=True):
            low, high = (np.maximum(centre_xy + sign * reach_xy - window[:2], 0).astype(int) for sign in (-1, 1))
            box = np.s_[low[1] : high[1] + 1, low[0] : high[0] + 1]
            field[box] += amplitude * self.compute_field(x[box] - centre_xy[0], y[box] - centre_xy[1])
        return (field / max(np.abs(field).max(), 1e-300)).astype(np.complex64)


def compute_beam_field(kind: str, shape: tuple[int, int], **parameters: float) -> np.ndarray:
    """Return a standard beam at the centre of a complex array of `shape` (rows, columns), with a peak of 1.

    `kind` and `parameters` are those of `Lab.beam`, with lengths in px. Default lengths suit `shape`.
    """
    window = Roi.from_shape(shape)
    beam = StandardBeam.from_parameters(kind, parameters, min(shape) / 20)
    return beam.sample_array(window, (np.array([shape[::-1]]) - 1) / 2, np.ones(1))


def _convert_parameter(name: str, value: float, px_per_unit: float) -> float:
    parameter = BEAM_PARAMETERS[name]
    if not isinstance(value, Real) or not np.isfinite(value):
        raise InputError(f"{name} is {value!r}. Give a finite number.")
    if parameter.value_type is int:
        minimum = -_MAX_INDEX if name == "l" else 0
        if value not in range(minimum, _MAX_INDEX + 1):
            raise InputError(f"{name} is {value}. Give a whole number from {minimum} to {_MAX_INDEX}.")
        return int(value)
    if parameter.is_length and not _MIN_LENGTH_PX <= value * px_per_unit <= _MAX_LENGTH_PX:
        raise InputError(f"{name} is {value}. Give a length of {_MIN_LENGTH_PX:g} to {_MAX_LENGTH_PX:g} px.")
    return float(value * px_per_unit if parameter.is_length else value)


def _compute_mode_order(kind: str, values: Mapping[str, float]) -> float:
    if kind == "hg":
        return max(values["m"], values["n"])
    return 2 * values["p"] + abs(values["l"]) if kind == "lg" else 0


def _compute_defaults(kind: str, values: Mapping[str, float], spot_waist_px: float) -> dict[str, float]:
    indices = {"p": 0, "l": 0 if kind == "bessel" else 1, "m": 1, "n": 0, **values}
    width = values.get("width", 3 * spot_waist_px)
    lengths = {
        "waist": spot_waist_px * max(1.5, 1.05 * np.sqrt(_compute_mode_order(kind, indices) + 1)),
        "radius": max(4, 1.2 * abs(indices["l"])) * spot_waist_px,
        "length": 4 * width,
        "width": width,
        "size": 4 * spot_waist_px,
        "edge": 1.5 * spot_waist_px,
    }
    if kind == "bessel":
        radius = values.get("radius", 2 * spot_waist_px)
        lengths |= {"radius": radius, "waist": (3 + abs(indices["l"]) / 2) * radius}
    return indices | {name: float(length) for name, length in lengths.items()} | {"phase_rad": 0.0, "angle_deg": 0.0}


def _compute_plateau(position: np.ndarray, size: float, edge: float) -> np.ndarray:
    scale = edge / _EDGE_PER_ERF_SCALE
    return (scipy.special.erf((size / 2 + position) / scale) + scipy.special.erf((size / 2 - position) / scale)) / 2


def compute_array_amplitudes(centres_xy: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return complex amplitudes (n,) for beams at `centres_xy` (n, 2) with the powers `weights` (n,).

    Their sum of plane waves has a nearly uniform modulus, by Gerchberg–Saxton, which uses the SLM's beam best.
    """
    moduli, rng = np.sqrt(weights / weights.max()), np.random.default_rng(0)
    if len(centres_xy) == 1:
        return moduli
    sample_count = max(_ARRAY_SAMPLE_COUNT, 4 * len(centres_xy))
    waves = np.exp(2j * np.pi * rng.uniform(-1, 1, (sample_count, 2)) @ centres_xy.T).astype(np.complex64)
    amplitudes = moduli * np.exp(2j * np.pi * rng.random(len(moduli)))
    for _ in range(_ARRAY_ITERATION_COUNT):
        phasors = np.exp(-1j * np.angle(waves @ amplitudes.astype(np.complex64)))
        amplitudes = moduli * np.exp(-1j * np.angle(phasors @ waves))
    return amplitudes
