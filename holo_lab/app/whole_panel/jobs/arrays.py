"""Arrays that a lab keeps: storing, restoring, editing and inspecting them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from holo_lab.app.holograms.cost import CostMeter
from holo_lab.app.holograms.result_files import SPOT_FILES, save_result
from holo_lab.app.whole_panel.array_edits import ArrayEdit, edit_traps
from holo_lab.app.whole_panel.jobs.spots import ArraySource, SpotJobs, SpotSource, create_spot_writer
from holo_lab.app.whole_panel.spot_arrays import render_traps
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.app.workspace import array_store
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.traps.state import TrapState

_MIN_STEERING_PX = 0.1
"""A smaller drift may be the noise of its measurement, so the array is restored with exactly its stored hologram."""
_logger = logging.getLogger(__name__)


class ArrayJobs(SpotJobs):
    """The methods of `Lab.panel` for stored arrays."""

    def list_arrays(self) -> list[str]:
        """Return the names of the workspace's arrays."""
        return array_store.list_array_names(self._lab_context.workspace)

    def get_array_directory(self, name: str) -> Path:
        """Return the result directory of the workspace's array `name`. Unlike a path, a name reaches nothing else."""
        return array_store.find_array_directory(self._lab_context.workspace, name)

    def save_array(self, name: str, array: ArraySource | None = None, overwrite: bool = False) -> Path:
        """Store an array in the workspace with its phases, feedback and balancing, and return its directory.

        Args:
            name: Up to 80 letters, digits, spaces and . _ + -
            array: A spot result, its directory, or a stored array's name. By default, the traps on the panel.
            overwrite: Replace an array of this name.
        """
        directory = array_store.get_array_directory(self._lab_context.workspace, name)
        if directory.joinpath("result.json").exists() and not overwrite:
            raise InputError(f'There is an array "{name}" already. Choose another name, or ask to overwrite it.')
        if array is None and isinstance(displayed := self._lab_context.display.result, SpotResult):
            array = displayed
        if not isinstance(array, SpotResult):
            offline = self._is_disconnected
            array = render_traps(self.get_context(offline), self.load_traps(array, offline), None, 0, Job())
        save_result(self._lab_context.session, array, directory)
        return directory

    def delete_array(self, name: str) -> None:
        """Delete the workspace's array `name`."""
        array_store.delete_array(self._lab_context.workspace, name, SPOT_FILES)

    def restore_array(
        self,
        array: ArraySource,
        out: str | Path | None = None,
        *,
        feedback: int = 0,
        measure: bool = False,
        measure_drift: bool = True,
        offline: bool = False,
        job: Job | None = None,
    ) -> SpotResult:
        """Show a stored array with its phases, feedback and balancing, steered for the present drift.

        Args:
            array: A spot result, its directory, or a stored array's name.
            out: An output directory for the restored array.
            feedback: The maximum number of corrections from the camera. They keep the balance.
            measure: Measure the traps even if `feedback` is 0.
            measure_drift: Measure drift first, which briefly replaces the hologram on the panel. Otherwise the last
                measurement is used, unless the panel is idle.
            offline: Use no device, and keep the stored drift.
            job: Reports progress, and can cancel.
        """
        writer, request = create_spot_writer(out, None), self._create_feedback_request(feedback, measure, offline)
        stored, context = self.load_traps(array, offline), self.get_context(offline)
        traps, notes = (stored, ()) if offline else self._steer_traps(stored, measure_drift)
        bench = self._get_measuring_bench(context, request)
        cost_meter = CostMeter(self._lab_context.session.connected_bench)
        result = render_traps(context, traps, bench, feedback, job or Job(), has_moved=traps is not stored)
        result = cost_meter.attach_cost(replace(result, notes=(*result.notes, *notes)))
        return self._show_and_save(result, writer, offline)

    def edit_array(
        self,
        array: ArraySource | None = None,
        out: str | Path | None = None,
        *,
        add: SpotSource | None = None,
        remove: Sequence[int] = (),
        weights: Mapping[int, float] | None = None,
        dump: Sequence[float] | None = None,
        offline: bool = False,
        job: Job | None = None,
    ) -> SpotResult:
        """Add, remove and reweight traps. The others keep their phases, feedback and balancing.

        Args:
            array: A spot result, its directory, or a stored array's name. By default, the traps on the panel.
            out: The output directory, which may be `array`.
            add: Spots to append, in any form that `spots` accepts.
            remove: The indices of traps to remove, from 0.
            weights: New weights, by index.
            dump: The sensor (x, y) of a spot that takes the spare light or gives what is needed, so that the others
                keep their depths. It is appended unless the array has a spot there. Without it they share the change.
            offline: Use no device.
            job: Reports progress, and can cancel.
        """
        writer = create_spot_writer(out, add)
        added, notes = (None, ()) if add is None else self.read_spots(add, offline)
        traps, context = self.load_traps(array, offline), self.get_context(offline)
        if array is not None and not offline and self._lab_context.display.is_idle:
            traps, drift_notes = self._steer_traps(traps, measure_drift=True)
            notes += drift_notes
        cost_meter = CostMeter(self._lab_context.session.connected_bench)
        edit = ArrayEdit(add=added, remove=remove, weights=weights or {}, dump_xy=dump)
        result = cost_meter.attach_cost(edit_traps(context, traps, edit, job or Job()))
        return self._show_and_save(replace(result, notes=(*notes, *result.notes)), writer, offline)

    def measure_traps(self, job: Job | None = None) -> SpotResult:
        """Measure the traps on the panel without changing them. The result's `diagnostics` has a row for each."""
        traps, context = self._require_traps(), self.get_context()
        if not context.calibration:
            raise InputError("Measuring the traps needs a calibrated camera.", Remedy.CALIBRATE)
        bench = self._get_measuring_bench(context, self._create_feedback_request(0, measure=True))
        cost_meter = CostMeter(self._lab_context.session.connected_bench)
        result = cost_meter.attach_cost(render_traps(context, traps, bench, 0, job or Job()))
        return self._show_and_save(result, None, offline=False)

    def _steer_traps(self, traps: TrapState, measure_drift: bool) -> tuple[TrapState, tuple[str, ...]]:
        """Return `traps` for the present drift, and a warning if that could not be measured."""
        display, context = self._lab_context.display, self.get_context()
        if not context.calibration:
            return traps, ()
        if measure_drift and not display.is_idle:
            with display.show_idle_temporarily():
                warning = self.check_drift()
        else:
            warning = self.check_drift() if display.is_idle else None
        if warning:  # the drift at which it was stored is the better estimate
            return traps, (warning,)
        steered = traps.with_drift(self._get_drift_xy())
        shift_px = float(np.abs(steered.offset_xy - traps.offset_xy).max())
        _logger.info("The array has drifted by %.2f px since it was stored", shift_px)
        return steered if shift_px > _MIN_STEERING_PX else traps, ()
