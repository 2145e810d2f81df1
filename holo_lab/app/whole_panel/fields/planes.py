"""One hologram for target images in several planes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from holo_lab.app.holograms.plots import plot_images
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.results import HologramResult, format_estimates
from holo_lab.app.whole_panel.fields.shaper import WindowOptics
from holo_lab.calibration.whole_panel.depth_scan import correct_planes, predict_planes
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.numerics.metrics import compute_nrmse, fit_brightness_scale
from holo_lab.models.numerics.resolution import TargetCriterion
from holo_lab.models.whole_panel.fields.planes import superpose_plane_pupils
from holo_lab.models.whole_panel.fields.solver import FieldSolver
from holo_lab.models.whole_panel.shaping.propagator import compute_spot_fwhm

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanesResult(HologramResult):
    """The result for targets in several planes. Its images are (planes, rows, columns) of `window`, in counts.

    Attributes:
        window: The rectangle of the sensor that the images cover, in px.
        z_waves: The depth of each plane.
        target: The targets, each scaled to the achieved brightness.
        predicted: The twin's images.
        measured: The camera's images, with defocus added on the SLM, if they were captured.
        predicted_nrmse: Of each plane of `predicted`.
        measured_nrmse: Of each plane of `measured`, camera noise included.
        efficiency: The predicted fraction of the modulated beam that is in the window, as the mean over the planes.
        notes: Why a plane misses its target, and other warnings.
    """

    window: Roi
    z_waves: tuple[float, ...]
    target: np.ndarray
    predicted: np.ndarray
    measured: np.ndarray | None
    predicted_nrmse: tuple[float, ...]
    measured_nrmse: tuple[float, ...] | None
    efficiency: float
    notes: tuple[str, ...]

    def list_remarks(self) -> list[str]:
        """Return the error of each plane, and the notes."""
        planes = zip(self.z_waves, self.predicted_nrmse, self.measured_nrmse or [None] * len(self.z_waves), strict=True)
        return [
            *(f"z {z:g}  NRMSE {format_estimates(predicted, measured, '.3f')}" for z, predicted, measured in planes),
            *self.notes,
        ]

    def summary(self) -> str:
        """Return the errors and any warnings, as a few lines of text."""
        heading = f"{len(self.z_waves)} planes  frames {self.frames}  {self.seconds:.2f} s"
        return "\n".join([heading, *self.list_remarks()])

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the hologram, and of each plane as measured, or else as predicted."""
        name, stack = ("predicted", self.predicted) if self.measured is None else ("measured", self.measured)
        images = {f"{name}, z = {z:g}": image for z, image in zip(self.z_waves, stack, strict=True)}
        return plot_images(self.summary().splitlines()[0], self.levels, self.window, images)

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the metrics under their JSON keys."""
        names = "window", "z_waves", "predicted_nrmse", "measured_nrmse", "efficiency", "notes"
        return {"method": "free", **super().to_metrics_dict(), **{name: getattr(self, name) for name in names}}

    def get_data_files(self) -> dict[str, np.ndarray | bytes]:
        """Return the images, by file name."""
        stacks = {"target": self.target, "predicted": self.predicted, "measured": self.measured}
        return {f"{name}.npy": stack for name, stack in stacks.items() if stack is not None}


def compute_planes_hologram(
    optics: WindowOptics, targets: np.ndarray, z_waves: tuple[float, ...], request: HologramRequest, job: Job
) -> PlanesResult:
    """Return the result for the intensities `targets` (planes, rows, columns) of the window, at `z_waves`."""
    propagator, context = optics.propagator, optics.context
    # The same light passes through every plane.
    targets = np.maximum(targets, 0) / np.maximum(targets, 0).sum(axis=(1, 2), keepdims=True)
    grid_targets = np.array([propagator.resample_from_window(target) for target in targets]).clip(0)
    if not grid_targets[:, propagator.window_mask].any(axis=1).all():
        raise InputError("A target has no bright part as wide as a spot. Enlarge its features.")
    solver = FieldSolver(propagator, np.sqrt(grid_targets), z_waves, job.run_checkpoint)
    initial_pupil = superpose_plane_pupils(propagator, grid_targets, z_waves, solver.positions_yx)
    state, obstruction = solver.solve_field(request.fidelity, initial_pupil), optics.describe_obstruction(targets)
    measured = None
    if optics.camera and request.measure and not obstruction:
        state, measured = correct_planes(optics.camera, solver, state, z_waves, targets, request.feedback, job)
    predicted = predict_planes(propagator, state.fields + state.model_error) * optics.usable_mask

    def scale_targets(images: np.ndarray) -> np.ndarray:
        return np.array([t * fit_brightness_scale(image, t) for image, t in zip(images, targets, strict=True)])

    def compute_errors(images: np.ndarray) -> tuple[float, ...]:
        return tuple(compute_nrmse(*map(optics.convert_to_counts, (images, scale_targets(images)))).tolist())

    images, fwhm_xy = (
        predicted if measured is None else measured,
        compute_spot_fwhm(context.panel.twin, context.blur_px),
    )
    scaled_targets = scale_targets(images)
    missed = [
        f"{z:g}"
        for z, image, target in zip(z_waves, images, scaled_targets, strict=True)
        if not TargetCriterion(target, fwhm_xy, 0.0, True).is_met_by(image)
    ]
    problems = [f"Out of reach: {obstruction}."] if obstruction else []
    if missed and not obstruction:
        problems.append(
            f"Out of reach at z = {', '.join(missed)}: the light of each plane passes through the others. "
            "Move the planes further apart, make the window smaller, or enlarge the features."
        )
    return PlanesResult(
        levels=context.encode_levels(state.steps),
        panel_bits=context.panel.bits,
        reachable=not problems,
        window=optics.window,
        z_waves=z_waves,
        target=optics.convert_to_counts(scaled_targets),
        predicted=optics.convert_to_counts(predicted),
        measured=None if measured is None else optics.convert_to_counts(measured),
        predicted_nrmse=compute_errors(predicted),
        measured_nrmse=None if measured is None else compute_errors(measured),
        efficiency=float(predicted.sum() / len(predicted) / propagator.panel.psf.total_power),
        notes=(*problems, *context.notes),
    )
