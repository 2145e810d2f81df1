"""The base class of all hologram results, and the results for target images."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from holo_lab.app.holograms.plots import plot_images
from holo_lab.core.records import Roi
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.aperture.feasibility import InfeasibilityReport
from holo_lab.models.whole_panel.traps.state import TrapState

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, repr=False)
class HologramResult(ABC):
    """A hologram with its metrics. `Lab.show` and `Lab.save` accept any subclass.

    Attributes:
        levels: The gray levels of the whole panel, (rows, columns), compensated for the drift at the time.
        panel_bits: The bit depth of `levels`.
        reachable: Whether the hologram produces what was requested. None if there is no twin to decide it.
        frames: The number of camera frames that it took.
        seconds: The computing time, without the time spent in the devices.
    """

    levels: np.ndarray
    panel_bits: int
    reachable: bool | None
    frames: int = 0
    seconds: float = 0.0

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.summary()}>"

    @abstractmethod
    def summary(self) -> str:
        """Return the main metrics and any warnings, as a few lines of text."""

    @abstractmethod
    def plot(self) -> "Figure":
        """Return a matplotlib figure of the hologram, and of what it is predicted and measured to produce."""

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the metrics under their JSON keys."""
        return {"reachable": self.reachable, "frames": self.frames, "seconds": self.seconds}

    def get_traps(self) -> TrapState | None:
        """Return the traps that the hologram makes, if it is a spot array."""
        return None

    def get_provenance(self) -> dict[str, Any]:
        """Return the keys that `result.json` has besides the metrics."""
        return {}

    def encode_holograms(self) -> list[np.ndarray]:
        """Return `levels`, followed by the gray levels of any alternatives."""
        return [self.levels]

    @abstractmethod
    def get_data_files(self) -> dict[str, np.ndarray | bytes]:
        """Return the content of the files to save beside the hologram, by file name."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ImageResult(HologramResult):
    """The result for a target image. Its images have the shape of `window`, in counts above the dark level.

    Attributes:
        method: The name of the method.
        window: The rectangle of the sensor that the images cover, in px.
        target: The target. If only its shape was requested, it is scaled to the achieved brightness.
        predicted: The twin's image, if there is a twin.
        measured: The camera's image, if one was captured.
        shortfall: Why the target is not reachable, if it is not.
        predicted_nrmse: The expected `measured_nrmse`, camera noise included.
        measured_nrmse: The NRMSE of `measured` against `target`.
        measured_e_i: The intensity error E_I of Gladrow 2019.
        resolved_nrmse: For a reachable target with sharp edges: the NRMSE against the target blurred to the
            diffraction limit, without camera noise. It is of `measured`, or else of `predicted`.
        predicted_ripple: For a flat top: the rms over the mean of `predicted` on the plateau.
        measured_ripple: The same of `measured`, without camera noise.
        notes: Warnings for the user.
    """

    method: str
    window: Roi
    target: np.ndarray
    predicted: np.ndarray | None
    measured: np.ndarray | None
    shortfall: InfeasibilityReport | None
    predicted_nrmse: float | None
    measured_nrmse: float | None
    measured_e_i: float | None
    resolved_nrmse: float | None = None
    predicted_ripple: float | None = None
    measured_ripple: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_good(self) -> bool:
        """Whether the hologram meets its target, with no warning."""
        return bool(self.reachable and not self.notes)

    @property
    def verdict(self) -> str:
        """Whether the target is reachable, followed by `list_remarks`, as one paragraph."""
        return " ".join(["Within reach of this bench."] * self.is_good + self.list_remarks())

    def list_remarks(self) -> list[str]:
        """Return the shortfall's message, the notes, and the figures that only some targets have, as sentences."""
        remarks = [*([self.shortfall.message] if self.shortfall else []), *self.notes]
        if self.resolved_nrmse is not None:
            remarks.append(f"With its edges at the diffraction limit, the NRMSE is {self.resolved_nrmse:.3f}.")
        if self.predicted_ripple is not None or self.measured_ripple is not None:
            remarks.append(f"Ripple: {format_estimates(self.predicted_ripple, self.measured_ripple, '.1%')}.")
        return remarks

    def summary(self) -> str:
        """Return the method, the errors and any warnings, as a few lines of text."""
        errors = format_estimates(self.predicted_nrmse, self.measured_nrmse, ".3f")
        heading = f"{self.method}  NRMSE {errors}  frames {self.frames}  {self.seconds:.2f} s"
        return "\n".join([heading, *self.list_remarks()])

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the hologram, and of the target, predicted and measured images."""
        return plot_images(self.summary().splitlines()[0], self.levels, self.window, self._get_images())

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the metrics under their JSON keys."""
        return {
            "method": self.method,
            **super().to_metrics_dict(),
            "predicted_nrmse": self.predicted_nrmse,
            "measured_nrmse": self.measured_nrmse,
            "measured_e_i": self.measured_e_i,
            "peak_counts": float(self.target.max()),
            "shortfall": self.shortfall and asdict(self.shortfall),
            "resolved_nrmse": self.resolved_nrmse,
            "predicted_ripple": self.predicted_ripple,
            "measured_ripple": self.measured_ripple,
            "notes": self.notes,
        }

    def get_data_files(self) -> dict[str, np.ndarray | bytes]:
        """Return the images, by file name."""
        return {f"{name}.npy": image for name, image in self._get_images().items()}

    def _get_images(self) -> dict[str, np.ndarray]:
        images = {"target": self.target, "predicted": self.predicted, "measured": self.measured}
        return {name: image for name, image in images.items() if image is not None}


@dataclass(frozen=True, kw_only=True, repr=False)
class ApertureResult(ImageResult):
    """The result of a method that returns an f-matrix. Its `window` is the ROI.

    Attributes:
        f: The complex f-matrix, (grid, grid).
        alternatives: Other f-matrices for the same target: further solutions, or a sampler's other samples.
        encoder: The encoder of f-matrices, compensated for the drift at the time.
        calibration_name: The calibration that it was computed with.
        latent: For a trained generator in live mode: the latent vector that gave `f`.
    """

    f: np.ndarray
    alternatives: tuple[np.ndarray, ...]
    encoder: HologramEncoder
    calibration_name: str
    latent: np.ndarray | None = None

    def get_provenance(self) -> dict[str, Any]:
        """Return the calibration's name and the ROI."""
        return {"calibration": self.calibration_name, "roi": self.window}

    def encode_holograms(self) -> list[np.ndarray]:
        """Return `levels`, followed by the gray levels of `alternatives`."""
        return [self.levels, *map(self.encoder.encode_gray_levels, self.alternatives)]

    def get_data_files(self) -> dict[str, np.ndarray | bytes]:
        """Return the images and the f-matrices, by file name."""
        files = super().get_data_files() | {"f.npy": self.f}
        if self.alternatives:
            files["alternatives.npy"] = np.array(self.alternatives)
        return files


def format_estimates(predicted: float | None, measured: float | None, format_spec: str) -> str:
    """Return text such as "0.050 predicted, 0.052 measured", without the values that are None."""
    values = {"predicted": predicted, "measured": measured}
    parts = [f"{value:{format_spec}} {name}" for name, value in values.items() if value is not None]
    return ", ".join(parts) or "unknown"
