"""Complex targets and standard beams."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from holo_lab.app.holograms.cost import CostMeter
from holo_lab.app.holograms.methods import METHODS
from holo_lab.app.holograms.pipeline import TargetSource
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.result_files import (
    HOLOGRAM_RESULT,
    find_spot_result,
    list_image_result_files,
    write_result_files,
)
from holo_lab.app.io.field_files import FieldSource, read_fields
from holo_lab.app.io.result_writer import SequenceWriter
from holo_lab.app.io.tables import read_vector
from holo_lab.app.whole_panel.beam_shaping import validate_window
from holo_lab.app.whole_panel.fields.beam_arrays import BeamArray
from holo_lab.app.whole_panel.fields.result import FIELD_FILES, FieldResult
from holo_lab.app.whole_panel.fields.shaper import WindowOptics, compute_field_hologram
from holo_lab.app.whole_panel.fields.targets import (
    compute_beam_window,
    create_beam,
    fit_field_to_window,
)
from holo_lab.app.whole_panel.jobs.spots import ArraySource, SpotJobs, SpotSource
from holo_lab.app.whole_panel.spot_arrays import compute_balance_correction
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.fields.beams import compute_array_amplitudes
from holo_lab.models.whole_panel.traps.state import TrapState


class FieldJobs(SpotJobs):
    """The methods of `Lab.panel` behind `Lab.beam`, and behind `Lab.propose` for a complex target."""

    def get_beam_parameters(self, kind: str, parameters: Mapping[str, float | None]) -> dict[str, float]:
        """Return every parameter of the beam `kind` in px, with this bench's defaults for those not given."""
        return dict(create_beam(self.get_context(offline=True), kind, parameters, um=False).parameters)

    def create_beam_target(
        self,
        kind: str,
        centre_xy: SpotSource | None = None,
        parameters: Mapping[str, float | None] | None = None,
        *,
        window: Roi | None = None,
        um: bool = False,
    ) -> tuple[np.ndarray, Roi]:
        """Return (complex field, its window) of `create_beam_array`."""
        beams = self.create_beam_array(kind, centre_xy, parameters, window=window, um=um)
        return beams.sample_field(), beams.window

    def create_beam_array(
        self,
        kind: str,
        centre_xy: SpotSource | None = None,
        parameters: Mapping[str, float | None] | None = None,
        *,
        window: Roi | None = None,
        um: bool = False,
    ) -> BeamArray:
        """Return a standard beam at each centre. `parameters` and the rest are as in `Lab.beam`."""
        roi, context = self._lab_context.calibration.geometry.readout.roi, self.get_context(offline=True)
        beam = create_beam(context, kind, parameters or {}, um)
        centres = self.read_spots((window or roi).centre_xy if centre_xy is None else centre_xy, offline=True)[0]
        if um and centre_xy is not None and not isinstance(centre_xy, str | Path):  # a file states its own units
            centres = context.convert_from_um(centres)
        bounds = compute_beam_window(context, beam, centres)
        validate_window(context, window := window or bounds)
        if (np.abs(centres.xy - window.centre_xy) > np.array(window[2:]) / 2).any():
            raise InputError(f"A beam's centre is outside the window {tuple(window)}. Move it, or omit the window.")
        amplitudes = compute_array_amplitudes(centres.xy, centres.weight)
        return BeamArray(beam=beam, centres=centres, amplitudes=amplitudes, window=window)

    def compute_beam_result(
        self,
        beams: BeamArray,
        output_directory: str | Path | None,
        request: HologramRequest,
        job: Job,
        source: object = None,
    ) -> FieldResult:
        """Return the result for `beams`, and save it in any `output_directory`, where it must not replace `source`."""
        validate_window(self.get_context(offline=True), beams.window)
        fields = beams.sample_field()[None]
        (result,) = self._iter_results(fields, beams.window, output_directory, [source], request, job, beams)
        return result

    def find_beams(self, result: object = None) -> tuple[BeamArray, float] | None:
        """Return (the beams, their requested fidelity) of a result, its directory, or with None the panel, if any."""
        result = self._lab_context.display.result if result is None else result
        if isinstance(result, str | Path) and not find_spot_result(self._lab_context.workspace, result):
            return BeamArray.read_result(Path(result).expanduser())
        return (result.beams, result.requested_fidelity) if isinstance(result, FieldResult) and result.beams else None

    def balance_beams(
        self,
        values: str | Path | Sequence[float] | np.ndarray,
        result: FieldResult | str | Path | None = None,
        out: str | Path | None = None,
        *,
        exponent: float = 1.0,
        gain: float = 0.8,
        offline: bool = False,
        job: Job | None = None,
    ) -> FieldResult:
        """Equalise a quantity that was measured at each beam of an array. The phases stay fixed.

        The hologram is solved again from the twin, and is not measured.

        Args:
            values: One value for each beam, or a text file of them. NaN leaves a beam unchanged.
            result: A result of `Lab.beam` or of this method, or its directory. By default, the one on the panel.
            out: The output directory, which may be `result`.
            exponent: Each value is proportional to the beam's power raised to this.
            gain: The fraction of the error to correct.
            offline: Use no device.
            job: Reports progress, and can cancel.
        """
        if not (found := self.find_beams(result)):
            raise InputError(f"{'The panel' if result is None else 'The result'} has no beams. Make an array of them.")
        beams, fidelity = found
        request = HologramRequest(METHODS["free"], offline=offline, measure=False, fidelity=fidelity)
        numbers = read_vector(Path(values).expanduser()) if isinstance(values, str | Path) else np.array(values, float)
        is_reachable = np.ones(len(beams.centres), bool)
        correction = compute_balance_correction(beams.centres, is_reachable, numbers, exponent, gain)[0]
        return self.compute_beam_result(beams.scale_powers(-correction), out, request, job or Job(), values)

    def load_traps(self, array: ArraySource | None, offline: bool = False) -> TrapState:
        """Return the traps of a spot result, of its directory or of a stored array, or with None those on the panel."""
        self._reject_beams(array)
        return super().load_traps(array, offline)

    def iter_field_results(
        self,
        source: TargetSource,
        phase: FieldSource | None,
        output_directory: str | Path | None,
        request: HologramRequest,
        job: Job,
    ) -> Iterator[FieldResult]:
        """Yield a result for each field of `read_fields(source, phase)`, and save it in any `output_directory`."""
        fields = read_fields(source, phase)
        request.validate_for_field()
        window = self._select_window(request, fields.shape[1:])
        yield from self._iter_results(fields, window, output_directory, [source, phase], request, job)

    def _iter_results(
        self,
        fields: np.ndarray,
        window: Roi,
        output_directory: str | Path | None,
        sources: list[object],
        request: HologramRequest,
        job: Job,
        beams: BeamArray | None = None,
    ) -> Iterator[FieldResult]:
        lab_context, writer = self._lab_context, None
        if output_directory is not None:
            file_names = [*list_image_result_files(False, request.uses_camera), *FIELD_FILES]
            writer = SequenceWriter(output_directory, HOLOGRAM_RESULT, file_names, sources, len(fields))
        optics = self._open_optics(window, request)

        def iter_results() -> Iterator[FieldResult]:
            for index, field in enumerate(fields):
                job.report_progress("proposing", index, len(fields))
                cost_meter = CostMeter(lab_context.session.connected_bench)
                result = compute_field_hologram(optics, fit_field_to_window(field, window), request, job, beams)
                result = cost_meter.attach_cost(result)
                if not request.offline:
                    lab_context.display.show_result(result)
                yield result

        write_step = partial(write_result_files, lab_context.session)
        yield from writer.write_each(iter_results(), write_step) if writer else iter_results()

    def _select_window(self, request: HologramRequest, shape: tuple[int, ...]) -> Roi:
        """Return the validated window of `request`, or else one of `shape` at the centre of the ROI."""
        roi, (height, width) = self._lab_context.calibration.geometry.readout.roi, shape
        window = request.window or Roi(
            roi.x + (roi.width - width) // 2, roi.y + (roi.height - height) // 2, width, height
        )
        validate_window(self.get_context(offline=True), window)
        return window

    def _require_traps(self) -> TrapState:
        self._reject_beams(None)
        return super()._require_traps()

    def _reject_beams(self, result: object) -> None:
        if self.find_beams(result):
            raise InputError(
                "These beams are one field, not separate traps: they can be shown and balanced (in Python, with "
                "balance_beams), but not moved, edited or stored by name. Make them again at the new centres, or "
                "use spots with a charge for rings that move."
            )

    def _open_optics(self, window: Roi, request: HologramRequest) -> WindowOptics:
        offline = request.offline
        bench = None if offline else self._lab_context.get_compensated_bench(remeasure_displayed=request.measure)
        return WindowOptics(self.get_context(offline), self._lab_context.calibration.geometry.readout, window, bench)
