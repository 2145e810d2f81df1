"""Creating, retouching and balancing spot arrays."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from holo_lab.app.holograms.cost import CostMeter
from holo_lab.app.holograms.methods import METHODS, MethodFamily, get_method
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.result_files import (
    HOLOGRAM_RESULT,
    SPOT_FILES,
    TRAPS_FILE,
    find_spot_result,
    load_traps,
    write_result_files,
)
from holo_lab.app.io.result_writer import SequenceWriter, create_step_directory
from holo_lab.app.io.spot_table import read_spot_table
from holo_lab.app.io.tables import read_vector
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.jobs.base import WholePanelJobs
from holo_lab.app.whole_panel.spot_arrays import balance_traps, compute_spot_hologram, retouch_traps
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.app.workspace.array_store import list_array_names
from holo_lab.app.workspace.calibration_store import list_calibrations
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState

SpotSource = str | Path | Spots | SpotResult | np.ndarray | Sequence[Sequence[float]]
ArraySource = str | Path | SpotResult | TrapState


class SpotJobs(WholePanelJobs):
    """The spot methods of `Lab.panel`."""

    @property
    def traps(self) -> TrapState | None:
        """The traps on the panel, if any."""
        return self._lab_context.display.traps

    def spots(
        self,
        spots: SpotSource,
        out: str | Path | None = None,
        *,
        method: str = "wgs",
        feedback: int = 0,
        offline: bool = False,
        measure: bool = True,
        seed: int = 0,
        job: Job | None = None,
    ) -> SpotResult:
        """Compute, show and save a hologram of `spots`. `Lab.spots` describes the arguments."""
        writer = create_spot_writer(out, spots)
        result = self.prepare_spots(
            spots, method=method, feedback=feedback, offline=offline, measure=measure, seed=seed, job=job
        )
        return self._show_and_save(result, writer, offline)

    def prepare_spots(
        self,
        spots: SpotSource,
        *,
        method: str = "wgs",
        feedback: int = 0,
        offline: bool = False,
        measure: bool = False,
        seed: int = 0,
        job: Job | None = None,
    ) -> SpotResult:
        """Like `spots`, for a later `show`. The panel is unchanged unless `measure` is true."""
        request = HologramRequest(
            get_method(method, MethodFamily.SPOTS), feedback=feedback, seed=seed, offline=offline, measure=measure
        )
        spots, file_notes = self.read_spots(spots, offline)
        context = self.get_context(offline)
        is_drift_current = self._lab_context.display.is_idle  # it is measured only on an idle panel
        bench = self._get_measuring_bench(context, request)
        cost_meter = CostMeter(self._lab_context.session.connected_bench)
        drift_xy = np.zeros(2) if offline else self._get_drift_xy()
        result = compute_spot_hologram(context, spots, request, drift_xy, bench, job or Job())
        traps = replace(result.traps, carrier_xy=context.panel.twin.field.carrier_xy)
        if is_drift_current and traps.is_reachable.any():
            residual_x, residual_y = (traps.offset_xy.mean(axis=0) - drift_xy).tolist()
            traps = replace(traps, residual_xy=(residual_x, residual_y))
        return cost_meter.attach_cost(replace(result, traps=traps, notes=(*file_notes, *result.notes)))

    def retouch(self, feedback: int = 0, measure: bool = False, job: Job | None = None) -> SpotResult:
        """Equalise the traps on the panel with their phases fixed, and show them with the current sample terms.

        Args:
            feedback: The maximum number of corrections from the camera.
            measure: Measure the traps even if `feedback` is 0.
            job: Reports progress, and can cancel.
        """
        traps, context = self._require_traps(), self.get_context()
        request = self._create_feedback_request(feedback, measure)
        bench = self._get_measuring_bench(context, request)
        cost_meter = CostMeter(self._lab_context.session.connected_bench)
        result = cost_meter.attach_cost(retouch_traps(context, traps, bench, feedback, job or Job()))
        return self._show_and_save(result, None, offline=False)

    def balance(
        self,
        values: str | Path | Sequence[float] | np.ndarray,
        result: ArraySource | None = None,
        out: str | Path | None = None,
        *,
        exponent: float = 1.0,
        gain: float = 0.8,
        offline: bool = False,
        job: Job | None = None,
    ) -> SpotResult:
        """Equalise a quantity that was measured at each trap. The phases stay fixed, and no frame is captured.

        Args:
            values: One value for each trap, or a text file of them. NaN leaves a trap unchanged.
            result: A spot result, its directory, or a stored array's name. By default, the traps on the panel.
            out: The output directory, which may be `result`.
            exponent: Each value is proportional to the trap's power raised to this.
            gain: The fraction of the error to correct.
            offline: Use no device.
            job: Reports progress, and can cancel.
        """
        writer = create_spot_writer(out, values)
        if isinstance(values, str | Path):
            values = read_vector(Path(values).expanduser())
        traps, context = self.load_traps(result, offline), self.get_context(offline)
        cost_meter = CostMeter(self._lab_context.session.connected_bench)
        balanced = balance_traps(context, traps, np.array(values, float), exponent, gain, job or Job())
        return self._show_and_save(cost_meter.attach_cost(balanced), writer, offline)

    def load_traps(self, array: ArraySource | None, offline: bool = False) -> TrapState:
        """Return the traps of a spot result, of its directory or of a stored array, or with None those on the panel."""
        if array is None:
            return self._require_traps()
        if isinstance(array, SpotResult | TrapState):
            traps = array.traps if isinstance(array, SpotResult) else array
        elif not isinstance(array, str | Path):
            raise InputError(
                f"array is of type {type(array).__name__}. Give a result of spots or balance, its directory, a stored "
                "array's name, or None for the traps on the panel."
            )
        elif directory := find_spot_result(self._lab_context.workspace, array):
            traps = load_traps(directory)
        else:
            names = ", ".join(list_array_names(self._lab_context.workspace)) or "none"
            raise InputError(
                f"{array} is neither the directory of a spot result, with {TRAPS_FILE}, nor a stored array. "
                f"This workspace has: {names}."
            )
        if not traps.is_reachable.any():
            raise InputError("The result has no traps. Make spots within the panel's reach first.")
        return self.adapt_traps(traps, self.get_context(offline))

    def adapt_traps(self, traps: TrapState, context: WholePanelContext) -> TrapState:
        """Return `traps` for the twin of `context`. If that is newer, it already contains the drift in `offset_xy`."""
        carrier_xy = context.panel.twin.field.carrier_xy
        if traps.carrier_xy is None:
            traps = replace(traps, carrier_xy=self._find_format_1_carrier(context))
        if traps.carrier_xy is None or np.array_equal(traps.carrier_xy, carrier_xy) or not traps.is_reachable.any():
            return traps
        if traps.carrier_xy.any() != carrier_xy.any():  # only the nominal twin has no carrier
            stored_unit, unit = ("camera pixels", "µm") if traps.carrier_xy.any() else ("µm", "camera pixels")
            raise InputError(f"These traps are in {stored_unit}, and this bench now works in {unit}. Make them again.")
        return replace(traps.with_drift(self._get_drift_xy()), carrier_xy=carrier_xy)

    def _find_format_1_carrier(self, context: WholePanelContext) -> np.ndarray | None:
        """Return the carrier of the last format 1 calibration, since format 1 traps do not record theirs."""
        workspace = self._lab_context.workspace
        for calibration in reversed(list_calibrations(workspace) if context.calibration else []):
            if calibration.geometry.slm_correction is None:
                return WholePanelContext.from_calibration(
                    workspace, context.settings, calibration
                ).panel.twin.field.carrier_xy
        return None

    def _get_drift_xy(self) -> np.ndarray:
        return np.array((self._lab_context.drift or (0.0, 0.0))[:2])

    def read_spots(self, source: SpotSource, offline: bool = False) -> tuple[Spots, tuple[str, ...]]:
        """Return (the spots of `source` in sensor px and waves, notes on what else a file contained)."""
        if isinstance(source, SpotResult):
            return source.traps.requested, ()
        if not isinstance(source, str | Path):
            return source if isinstance(source, Spots) else Spots.at(source), ()
        table, sample = read_spot_table(Path(source).expanduser()), self._lab_context.session.settings.sample
        has_scale = bool(sample.um_per_px or sample.focal_length_mm)
        is_lateral_um = table.lateral_unit == "um"
        is_depth_um = table.depth_unit == "um" or (has_scale and not table.depth_unit)
        if is_lateral_um or is_depth_um:
            return self.get_context(offline).convert_from_um(table.spots, is_lateral_um, is_depth_um), table.notes
        return table.spots, table.notes

    @staticmethod
    def _create_feedback_request(feedback: int, measure: bool, offline: bool = False) -> HologramRequest:
        return HologramRequest(METHODS["wgs"], feedback=feedback, measure=measure or bool(feedback), offline=offline)

    def _get_measuring_bench(
        self, context: WholePanelContext, request: HologramRequest
    ) -> DriftCompensatedBench | None:
        if context.calibration:
            return self._lab_context.get_compensated_bench() if request.uses_camera else None
        if request.feedback:
            raise InputError(f"feedback is {request.feedback}, but it needs a calibrated camera.", Remedy.CALIBRATE)
        return None

    def _require_traps(self) -> TrapState:
        if (traps := self.traps) is None or not traps.is_reachable.any():
            raise InputError("There are no traps on the panel. Make spots first.")
        return self.adapt_traps(traps, self.get_context())

    def _show_and_save(self, result: SpotResult, writer: SequenceWriter | None, offline: bool) -> SpotResult:
        """Stage, show, then commit: if either the disk or the panel fails, a retry starts from the same traps."""
        with writer.open_transaction() if writer else nullcontext() as staging_directory:
            if staging_directory:
                write_result_files(self._lab_context.session, result, create_step_directory(staging_directory, 0))
            if not offline:
                self._lab_context.display.show_result(result)
        return result


def create_spot_writer(output_directory: str | Path | None, source: object) -> SequenceWriter | None:
    """Return the writer of a spot result that was made from `source`, or None without an `output_directory`."""
    if output_directory is None:
        return None
    return SequenceWriter(output_directory, HOLOGRAM_RESULT, SPOT_FILES, [source], step_count=1)
