"""The result of a reconstruction, and the warnings that qualify it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import LedArrayPose
from holo_lab.models.ptychography.led_check import LedCheckResult, LedCheckStatus
from holo_lab.models.ptychography.solvers.automatic import MIN_CALIBRATION_OVERLAP
from holo_lab.models.ptychography.solvers.holdout import HoldoutScore

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_RELIABLE_OVERLAP = 0.35
_MAX_RELIABLE_RESIDUAL = 0.15
MAX_RELIABLE_UNEXPLAINED_FRACTION = 0.4
_MAX_HEIGHT_LOG_ERROR = 0.15
_MAX_PLOT_PX = 2048


@dataclass(frozen=True, kw_only=True, repr=False)
class ReconstructionResult:
    """A reconstructed object, with the microscope that was fitted to the frames."""

    sample: np.ndarray
    """The complex object over a frame's field of view. Its squared modulus is in the frames' units."""
    pixel_m: float
    """The pixel size of `sample`."""
    pupil: np.ndarray
    """The complex pupil, centred on a frame's frequency grid."""
    residual: float
    """‖model amplitude − √I‖ / ‖√I‖ over all frames."""
    method: str
    microscope: MicroscopeModel
    """The fitted LED positions, and each frame's gain and background."""
    led_check: LedCheckResult
    warnings: tuple[str, ...]
    tile_count: int
    holdout: HoldoutScore | None = None
    """The prediction of frames left out of the first tile's fit. Only the default method has one, from 30% overlap."""

    def __repr__(self) -> str:
        summary = (
            f"ReconstructionResult(method={self.method!r}, shape={self.sample.shape}, residual={self.residual:.4f}, "
            f"overlap={self.overlap:.0%}, led_check={self.led_check.status})"
        )
        return "\n  Warning: ".join([summary, *self.warnings])

    @property
    def pose(self) -> LedArrayPose:
        """The fitted pose of the LED array, relative to the nominal one."""
        return self.microscope.scan.compute_pose_from(self.led_check.nominal_scan)

    @property
    def overlap(self) -> float:
        """The fraction of a window's area that overlaps its nearest neighbour."""
        return self.led_check.fitted_scan.overlap

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the amplitude and phase of the object and of the pupil."""
        from matplotlib.figure import Figure

        figure = Figure((9, 8), layout="constrained")
        figure.suptitle(f"Reconstruction by {self.method}, residual {self.residual:.4f}")
        for row, name, field in zip(figure.subplots(2, 2), ("Object", "Pupil"), (self.sample, self.pupil), strict=True):
            stride = -(-max(field.shape) // _MAX_PLOT_PX)
            extent = (-0.5, field.shape[1] - 0.5, field.shape[0] - 0.5, -0.5)
            field = field[::stride, ::stride]
            panels = (np.abs(field), "amplitude", "gray"), (np.angle(field), "phase (rad)", "twilight")
            for axes, (image, quantity, colour_map) in zip(row, panels, strict=True):
                figure.colorbar(axes.imshow(image, cmap=colour_map, extent=extent), ax=axes)
                axes.set_title(f"{name} {quantity}")
        return figure


def resample_pupil(microscope: MicroscopeModel, shape: tuple[int, int]) -> np.ndarray:
    """Return the microscope's pupil on the centred frequency grid of a frame of `shape`."""
    frequencies = np.meshgrid(*[(np.arange(size) - size // 2) / size for size in shape], indexing="ij")
    pupil = microscope.pupil
    if np.array_equal(pupil, np.hypot(*microscope.pupil_yx) <= 1 + 1e-8):
        return (np.hypot(*frequencies) <= microscope.scan.pupil_radius + 1e-8).astype(np.complex64)
    return ndimage.map_coordinates(pupil, np.multiply(frequencies, microscope.grid_px) + len(pupil) // 2, order=1)


def collect_warnings(
    frames: FrameStack, led_check: LedCheckResult, residual: float, holdout: HoldoutScore | None
) -> tuple[str, ...]:
    """Return a message for each reason to distrust a reconstruction of `frames` that reached `residual`."""
    scan, warnings = led_check.fitted_scan, []
    if led_check.status in (LedCheckStatus.CORRECTED, LedCheckStatus.DOUBTFUL):
        warnings.append(led_check.message)
    height_m = led_check.nominal_scan.height_m
    if abs(np.log(scan.height_m / height_m)) > _MAX_HEIGHT_LOG_ERROR:
        warnings.append(
            f"The frames show the LEDs at a height of {scan.height_m * 1e3:.0f} mm, which was used instead of the "
            f"stated {height_m * 1e3:.0f} mm. Check the height and the pitch in the geometry."
        )
    measurements_per_px = scan.frame_count * min(1, 4 * np.pi * scan.pupil_radius**2)
    if scan.overlap < _MIN_RELIABLE_OVERLAP:
        warnings.append(
            f"The overlap of {scan.overlap:.0%} is too low for the data to determine the object (minimum: "
            f"{_MIN_RELIABLE_OVERLAP:.0%}). The phase in particular comes "
            f"{'largely' if scan.overlap < MIN_CALIBRATION_OVERLAP else 'partly'} from a prior, and a low residual "
            "does not confirm it. Acquire frames that overlap by 50% or more."
        )
    elif measurements_per_px < 2 * np.mean(scan.count_covering_windows(64) > 0) * scan.upsampling**2:
        warnings.append(
            "The frames contain fewer measurements than the object has unknowns, so the result depends partly on a "
            "prior. Acquire more frames, with fewer LEDs in each."
        )
    if residual > _MAX_RELIABLE_RESIDUAL and scan.overlap >= MIN_CALIBRATION_OVERLAP:
        warnings.append(
            f"The model does not explain the frames well (residual {residual:.2f}, limit {_MAX_RELIABLE_RESIDUAL}). "
            "Check the wavelength, the NA, the pixel size and the LED positions, and that the frames are well-exposed "
            "intensities of a thin sample."
        )
    if holdout and holdout.unexplained_fraction > MAX_RELIABLE_UNEXPLAINED_FRACTION:
        warnings.append(
            f"Only {1 - holdout.unexplained_fraction:.0%} of the contrast in frames left out of the fit is predicted "
            f"(expected: {1 - MAX_RELIABLE_UNEXPLAINED_FRACTION:.0%} or more), so fine detail may be wrong. Check the "
            "geometry, the exposure, and that the sample is thin."
        )
    if frames.saturated_frame_count:
        warnings.append(f"{frames.saturated_frame_count} frames appear saturated. Retake them with a shorter exposure.")
    if scan.pupil_radius > 0.52:
        warnings.append(
            f"The camera's pixels are too coarse for this NA (pupil radius {scan.pupil_radius:.2f} cycles per pixel, "
            "limit 0.52), and the model does not include aliasing. Increase the magnification."
        )
    return tuple(warnings)
