"""The measurements of an evaluation, and their summary as the paper's Table 1."""

from dataclasses import dataclass

import numpy as np

from holo_lab.app.workspace.model_store import ModelInfo
from holo_lab.core.records import BenchIdentity

TEST, SYNTHETIC = "test", "synthetic"
REPEAT = "repeat"
"""The pseudo-method that displays a test target's true hologram again. Its error is the measurement noise floor."""
EXAMPLE_COUNT = 12


@dataclass(frozen=True)
class EvaluationTrial:
    """One method's samples `f` (n, grid, grid) for one target, with each error measure as (n,)."""

    f: np.ndarray
    nrmse: np.ndarray
    intensity_error: np.ndarray
    f_error: np.ndarray | None
    seconds: float
    """The computation time."""
    image: np.ndarray | None
    """The best sample's measured image, kept only for the last `EXAMPLE_COUNT` targets."""

    @property
    def best_f(self) -> np.ndarray:
        """The sample (grid, grid) with the lowest measured NRMSE."""
        return self.f[self.nrmse.argmin()]


@dataclass(frozen=True)
class TargetSet:
    """Target `images` (n, roi_px, roi_px) in counts, and each method's n `trials` on them."""

    name: str
    images: np.ndarray
    f: np.ndarray | None
    """The f-matrices that produced the images. None for synthetic targets."""
    trials: dict[str, list[EvaluationTrial]]


@dataclass(frozen=True)
class InvarianceFrame:
    """An f-matrix, its hologram and its measured `image` in counts."""

    label: str
    f: np.ndarray
    levels: np.ndarray
    """The gray levels within the aperture."""
    image: np.ndarray


@dataclass(frozen=True)
class Invariances:
    """Fig. 2: frames before and after a change of f, and one spot's `power` (mean 1) at each global `phase_rad`."""

    pairs: list[tuple[InvarianceFrame, InvarianceFrame]]
    phase_rad: np.ndarray
    power: np.ndarray


@dataclass(frozen=True)
class EvaluationRow:
    """One method on one target set: means over the targets, and their standard errors as `*_se`.

    Errors are those of the best sample, except `worst_*`. The field names are the keys of the CSV and JSON output.
    """

    method: str
    set: str
    targets: int
    nrmse: float
    nrmse_se: float
    worst_nrmse: float
    worst_nrmse_se: float
    e_i_percent: float
    e_i_percent_se: float
    worst_e_i_percent: float
    worst_e_i_percent_se: float
    e_f_percent: float | None
    e_f_percent_se: float | None
    draws: float
    seconds_per_target: float
    learning_frames: int
    """The calibration's frames, and a network's training pairs."""
    training_seconds: float


@dataclass(frozen=True)
class Evaluation:
    """All measurements of one evaluation, which took `frames` frames and `seconds` of wall time."""

    created: str
    bench: BenchIdentity
    calibration: str
    calibration_frames: int
    full_scale: float
    seed: int
    sets: list[TargetSet]
    invariances: Invariances
    models: dict[str, ModelInfo]
    skipped_methods: dict[str, str]
    """The methods that could not be evaluated, and why."""
    frames: int
    seconds: float

    def __repr__(self) -> str:
        lines = [f"  {row.method} on {row.targets} {row.set} targets: NRMSE {row.nrmse:.3f}" for row in self.rows]
        return "\n".join([f"Evaluation of calibration {self.calibration} ({self.bench})", *lines])

    @property
    def rows(self) -> list[EvaluationRow]:
        """One row for each target set and method."""
        return [self._compute_row(method, targets) for targets in self.sets for method in targets.trials]

    def _compute_row(self, method: str, targets: TargetSet) -> EvaluationRow:
        trials, model = targets.trials[method], self.models.get(method)
        f_errors = [100 * trial.f_error[trial.nrmse.argmin()] for trial in trials if trial.f_error is not None]
        e_f, e_f_se = _compute_mean_and_standard_error(f_errors) if f_errors else (None, None)
        nrmse, nrmse_se = _compute_mean_and_standard_error([trial.nrmse.min() for trial in trials])
        worst_nrmse, worst_nrmse_se = _compute_mean_and_standard_error([trial.nrmse.max() for trial in trials])
        e_i, e_i_se = _compute_mean_and_standard_error([100 * trial.intensity_error.min() for trial in trials])
        worst_e_i, worst_e_i_se = _compute_mean_and_standard_error(
            [100 * trial.intensity_error.max() for trial in trials]
        )
        return EvaluationRow(
            method=method,
            set=targets.name,
            targets=len(trials),
            nrmse=nrmse,
            nrmse_se=nrmse_se,
            worst_nrmse=worst_nrmse,
            worst_nrmse_se=worst_nrmse_se,
            e_i_percent=e_i,
            e_i_percent_se=e_i_se,
            worst_e_i_percent=worst_e_i,
            worst_e_i_percent_se=worst_e_i_se,
            e_f_percent=e_f,
            e_f_percent_se=e_f_se,
            draws=float(np.mean([len(trial.f) for trial in trials])),
            seconds_per_target=float(np.mean([trial.seconds for trial in trials])),
            learning_frames=self.calibration_frames + (model.frames if model and model.data else 0),
            training_seconds=model.seconds if model else 0.0,
        )


def _compute_mean_and_standard_error(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values)))
