"""The standard beams of a result, as they are kept in its `result.json`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from holo_lab.app.holograms.result_files import read_result_metrics
from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.fields.beams import StandardBeam
from holo_lab.models.whole_panel.spots import Spots

_MAX_LOG_BALANCE = 1.5


@dataclass(frozen=True, kw_only=True)
class BeamArray:
    """Copies of one `beam`, which together are one field in `window`.

    Attributes:
        beam: The shape of each copy.
        centres: The position and the requested weight of each copy.
        amplitudes: (n,) the complex amplitude of each copy, balancing included.
        window: Where the field is controlled.
    """

    beam: StandardBeam
    centres: Spots
    amplitudes: np.ndarray
    window: Roi

    @classmethod
    def read_result(cls, directory: Path) -> tuple[Self, float] | None:
        """Return (the beams, the requested fidelity) of the result in `directory`, or None if it has no beams."""
        metrics = read_result_metrics(directory)
        if not (entry := metrics.get("beams")):
            return None
        try:
            balanced = Spots.at(entry["centres_xy"], weight=entry["powers"])
            phases_rad = np.asarray_chkfinite(entry["phases_rad"], float).reshape(len(balanced))
            beams = cls(
                beam=StandardBeam.from_parameters(entry["kind"], entry["parameters"], spot_waist_px=1.0),
                centres=Spots.at(entry["centres_xy"], weight=entry["weights"]),
                amplitudes=np.sqrt(balanced.weight) * np.exp(1j * phases_rad),
                window=Roi(*map(int, metrics["window"])),
            )
            return beams, float(metrics["requested_fidelity"])
        except (AttributeError, KeyError, TypeError, ValueError, InputError) as error:
            raise InputError(
                f"The result.json in {directory} has invalid beams ({error!r}). Make them again."
            ) from error

    def sample_field(self) -> np.ndarray:
        """Return the complex field on `window`, with a peak of 1."""
        return self.beam.sample_array(self.window, self.centres.xy, self.amplitudes)

    def scale_powers(self, log_factors: np.ndarray) -> Self:
        """Return a copy with the powers multiplied by exp(`log_factors`) (n,), and the same phases."""
        log_balance = np.log(np.abs(self.amplitudes) ** 2 / self.centres.weight) + log_factors
        log_balance = np.clip(log_balance - log_balance.mean(), -_MAX_LOG_BALANCE, _MAX_LOG_BALANCE)
        moduli = np.sqrt(self.centres.weight * np.exp(log_balance))
        return replace(self, amplitudes=moduli * np.exp(1j * np.angle(self.amplitudes)))

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the beams under their JSON keys. Lengths are in px."""
        return {
            "kind": self.beam.kind,
            "parameters": dict(self.beam.parameters),
            "centres_xy": self.centres.xy.tolist(),
            "weights": self.centres.weight.tolist(),
            "powers": (np.abs(self.amplitudes) ** 2).tolist(),
            "phases_rad": np.angle(self.amplitudes).tolist(),
        }
