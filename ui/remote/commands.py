"""The handlers of the requests. No command can reach the laser, a path or the bench's settings."""

import base64
from collections.abc import Callable
from dataclasses import asdict
from http import HTTPMethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from holo_lab.app.holograms.methods import METHODS
from holo_lab.app.holograms.plots import render_plot_png
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.lab import Lab
from holo_lab.app.whole_panel.motion.playback import ArmedSequence
from holo_lab.app.whole_panel.motion.rearrangement import RearrangementResult
from holo_lab.app.whole_panel.motion.trajectory import DEFAULT_RATE_HZ, TrajectoryStep, check_memory
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import NO_CAMERA_DRIVER, Roi
from holo_lab.models.whole_panel.motion.occupancy import OccupancyDetector
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.ui.remote.request_models import (
    BalanceRequest,
    BeamRequest,
    BinaryRequest,
    DetectorRequest,
    DiagnosticsRequest,
    EditRequest,
    FieldOptions,
    FieldRequest,
    FrameRequest,
    PlayRequest,
    PositionRequest,
    RearrangeRequest,
    RefineRequest,
    RequestModel,
    RestoreArrayRequest,
    SaveArrayRequest,
    SequenceRequest,
    ShapeRequest,
    ShowRequest,
    SpotModel,
    SpotsRequest,
    TrajectoryRequest,
    ZStackRequest,
)

Reply = dict[str, Any] | np.ndarray
"""A JSON object, or an array that is sent as a .npy file."""


class RemoteCommands:
    """The handlers of `ENDPOINTS`. Those that change the panel return after it has settled."""

    def __init__(self, lab: Lab, job: Job) -> None:
        self._lab, self._panel, self._job = lab, lab.panel, job
        self._sequence: list[TrajectoryStep] = []
        self._path_start_levels: np.ndarray | None = None
        """The hologram from which `_sequence` was planned, if it is a path."""
        self._armed: ArmedSequence | None = None
        self._detector: OccupancyDetector | None = None

    def run_command(self, endpoint: "Endpoint", request: RequestModel) -> Reply:
        """Return the reply of `endpoint`. Unless that only reads, an armed sequence is disarmed first."""
        if not endpoint.keeps_armed:
            self.disarm_sequence(request)
        return endpoint.handler(self, request)

    def get_status(self, request: RequestModel) -> dict[str, Any]:
        """Return the displayed traps, the sequence's length, the sensor's shape, the settle time and the drift."""
        bench, traps = self._lab.session.bench, self._lab.display.traps
        return {
            "idle": self._lab.display.is_idle,
            "spots": traps.requested.xy.tolist() if traps else [],
            "sequence": len(self._sequence),
            "triggered": self._armed.get_position() if self._armed else None,
            "sensor_shape": None if bench.identity.camera_driver == NO_CAMERA_DRIVER else bench.identity.sensor_shape,
            "settle_s": self._panel.get_context().settle_s,
            "drift": self._lab.drift,
        }

    def set_spots(self, request: SpotsRequest) -> dict[str, Any]:
        """Compute and display a spot hologram, and return its metrics."""
        spots, measure = self._convert_spots(request.spots, request), request.measure or request.feedback > 0
        result = self._prepare_spots(spots, method=request.method, feedback=request.feedback, measure=measure)
        self._panel.show(result)
        return self._reply_when_settled(result.to_metrics_dict())

    def set_beams(self, request: BeamRequest) -> dict[str, Any]:
        """Compute and display a standard beam or an array of them, and return the metrics."""
        options = _create_field_request(request)
        beams = self._panel.create_beam_array(
            request.kind,
            _create_spots(request.centres) if request.centres else None,
            request.parameters,
            window=options.window,
            um=request.unit == "um",
        )
        result = self._panel.compute_beam_result(beams, None, options, self._job)
        return self._reply_when_settled(result.to_metrics_dict())

    def set_field(self, request: FieldRequest) -> dict[str, Any]:
        """Compute and display the hologram of a complex field, and return its metrics."""
        _check_array(request.pixels, "c", 2, "a complex field (rows, columns)")
        (result,) = self._panel.iter_field_results(
            request.pixels, None, None, _create_field_request(request), self._job
        )
        return self._reply_when_settled(result.to_metrics_dict())

    def set_shape(self, request: ShapeRequest) -> dict[str, Any]:
        """Compute, display and measure the brightest hologram of an image, or of one for each plane."""
        options: dict[str, Any] = {"window": request.window, "feedback": request.feedback, "job": self._job}
        if request.z is None:
            _check_array(request.pixels, "biuf", 2, "a real image (rows, columns), or z for a stack")
            metrics = self._lab.propose(request.pixels, method="free", shape_only=True, **options)[0].to_metrics_dict()
        else:
            _check_array(request.pixels, "biuf", 3, "a real stack (planes, rows, columns)")
            metrics = self._panel.planes(
                request.pixels, request.z, um=request.unit == "um", **options
            ).to_metrics_dict()
        return self._reply_when_settled(metrics)

    def capture_z_stack(self, request: ZStackRequest) -> np.ndarray:
        """Return the displayed hologram's images (planes, rows, columns) in counts: predicted, or measured."""
        stack = self._panel.z_stack(
            request.z, window=request.window, um=request.unit == "um", measure=request.measure, job=self._job
        )
        self._panel.wait_until_settled()
        return (stack.predicted if stack.measured is None else stack.measured).astype(np.float32)

    def load_sequence(self, request: SequenceRequest) -> dict[str, Any]:
        """Compute one hologram for each pattern, and load them as the sequence. The panel is unchanged."""
        check_memory(self._panel.get_context(), len(request.patterns))
        patterns = [self._convert_spots(pattern, request) for pattern in request.patterns]
        results = [self._prepare_spots(spots, method=request.method) for spots in patterns]
        self._sequence = [TrajectoryStep(result.levels, result.traps) for result in results]
        self._path_start_levels = None
        return {"sequence": len(results), "results": [result.to_metrics_dict() for result in results]}

    def load_trajectory(self, request: TrajectoryRequest) -> dict[str, Any]:
        """Compute the steps from the displayed traps to `request.to`, and load them as the sequence."""
        trajectory = self._panel.plan_trajectory(
            self._convert_spots(request.to, request),
            request.rate_hz,
            request.steps,
            request.match,
            max_dip=request.max_dip,
        )
        self._sequence = trajectory.precompute_steps(self._job)
        self._path_start_levels = self._lab.display.levels
        return {
            "sequence": trajectory.step_count,
            "predicted_dip": trajectory.predicted_dip,
            "notes": trajectory.notes,
        }

    def show_step(self, request: ShowRequest) -> dict[str, Any]:
        """Display one hologram of the loaded sequence."""
        if not 0 <= request.index < len(self._require_sequence()):
            raise InputError(f"There is no hologram {request.index}. The sequence has 0 to {len(self._sequence) - 1}.")
        self._find_path_index()
        self._panel.show(self._sequence[request.index])
        return self._reply_when_settled({"index": request.index})

    def play_sequence(self, request: PlayRequest) -> dict[str, Any]:
        """Display the loaded sequence, or the rest of a path, at `request.rate_hz`, and return the timing."""
        steps, index = self._require_sequence(), self._find_path_index()
        if index and index == len(steps) - 1:
            raise InputError("The traps are at the end of the path. Send /path again, or /show index 0 to jump back.")
        planned_hz = steps[0].prediction.rate_hz if steps[0].prediction else DEFAULT_RATE_HZ
        rate_hz = planned_hz if request.rate_hz is None else request.rate_hz
        return self._reply_when_settled(asdict(self._panel.play_steps(steps[index:], rate_hz, self._job)))

    def arm_sequence(self, request: RequestModel) -> dict[str, Any]:
        """Upload the loaded sequence, or the rest of a path, to an SLM that advances on a hardware trigger."""
        steps, index = self._require_sequence(), self._find_path_index()
        if self._path_start_levels is not None and self._lab.display.is_showing(steps[index].levels):
            steps = steps[index + 1 :]
        if not steps:
            raise InputError("The traps are at the end of the path. Send /path or /rearrange again.")
        self._armed = self._panel.arm_steps(steps)
        return {"armed": len(steps)}

    def disarm_sequence(self, request: RequestModel) -> dict[str, Any]:
        """Ignore further triggers, and return the number of holograms that they have shown."""
        armed, self._armed = self._armed, None
        return {"triggered": armed.disarm_sequence() if armed else None}

    def rearrange_atoms(self, request: RearrangeRequest) -> dict[str, Any]:
        """Move the atoms of an array to a target, or load those steps as the sequence. Returns the metrics."""
        panel, display = self._panel, self._lab.display
        target: Spots | Path
        if request.to is not None and request.to_array is None:
            target = self._convert_spots(request.to, request)
        elif request.to_array is not None and request.to is None:
            target = panel.get_array_directory(request.to_array)
        else:
            raise InputError("Give the target as either to or to_array.")
        array = None if request.array is None else panel.get_array_directory(request.array)
        options = request.model_dump(include={"rate_hz", "max_dip", "min_distance_waists"})
        options["dump"] = self._convert_dump(request.dump, request)
        if request.play:
            result = panel.rearrange(array, request.occupancy, target, live=request.live, job=self._job, **options)
            return self._reply_when_settled(result.to_metrics_dict())
        trajectory = panel.plan_rearrangement(array, request.occupancy, target, **options)
        if display.traps is None or display.traps.amplitudes is not trajectory.plan.traps.amplitudes:
            raise InputError(f'The array "{request.array}" is not on the panel. Send /restore-array first.')
        self._sequence, self._path_start_levels = trajectory.precompute_steps(self._job), display.levels
        metrics = RearrangementResult.from_trajectory(trajectory, self._sequence[-1]).to_metrics_dict()
        return metrics | {"sequence": len(self._sequence)}

    def fit_detector(self, request: DetectorRequest) -> dict[str, Any]:
        """Fit the detector of `/occupancy` to a stack of fluorescence frames, and return its values."""
        array = None if request.array is None else self._panel.get_array_directory(request.array)
        self._detector = self._panel.fit_detector(
            array, request.pixels, angle_deg=request.angle_deg, mirrored=request.mirrored
        )
        return self._detector.to_metrics_dict()

    def detect_atoms(self, request: BinaryRequest) -> dict[str, Any]:
        """Return a 0 or 1 for each trap of the detector's array, from one fluorescence frame."""
        if self._detector is None:
            raise InputError("There is no detector. Send a stack of fluorescence frames to /detector first.")
        return {"occupancy": self._detector.detect_atoms(request.pixels).astype(int).tolist()}

    def balance_traps(self, request: BalanceRequest) -> dict[str, Any]:
        """Adjust the displayed traps' or beams' powers so that `request.values` become equal."""
        values = np.array(request.values, float)
        balance = self._panel.balance_beams if self._panel.find_beams() else self._panel.balance
        return self._reply_when_settled(
            balance(values, exponent=request.exponent, gain=request.gain, job=self._job).to_metrics_dict()
        )

    def list_arrays(self, request: RequestModel) -> dict[str, Any]:
        """Return the names of the workspace's arrays."""
        return {"arrays": self._panel.list_arrays()}

    def save_array(self, request: SaveArrayRequest) -> dict[str, Any]:
        """Store the displayed traps in the workspace."""
        self._panel.save_array(request.name, overwrite=request.overwrite)
        return {"name": request.name}

    def restore_array(self, request: RestoreArrayRequest) -> dict[str, Any]:
        """Display a stored array, steered for drift, and return its metrics."""
        directory, options = self._panel.get_array_directory(request.name), request.model_dump(exclude={"name"})
        return self._reply_when_settled(
            self._panel.restore_array(directory, job=self._job, **options).to_metrics_dict()
        )

    def edit_traps(self, request: EditRequest) -> dict[str, Any]:
        """Add, remove and reweight displayed traps, while the others keep their phases."""
        result = self._panel.edit_array(
            add=self._convert_spots(request.add, request) if request.add else None,
            remove=request.remove,
            weights=request.weights,
            dump=self._convert_dump(request.dump, request),
            job=self._job,
        )
        return self._reply_when_settled(result.to_metrics_dict())

    def refine_traps(self, request: RefineRequest) -> dict[str, Any]:
        """Correct the displayed traps from the camera, with their phases and their balance held."""
        return self._reply_when_settled(self._panel.retouch(request.feedback, job=self._job).to_metrics_dict())

    def measure_traps(self, request: DiagnosticsRequest) -> dict[str, Any]:
        """Return the metrics of the displayed traps, with each trap's power, waists and position error."""
        result = self._panel.measure_traps(self._job)
        reply = result.to_metrics_dict() | {"traps": result.diagnostics.to_rows()}
        if request.map:
            reply["map_png"] = base64.b64encode(render_plot_png(result.diagnostics)).decode()
        return self._reply_when_settled(reply)

    def show_idle_pattern(self, request: RequestModel) -> dict[str, Any]:
        """Replace the displayed hologram with the idle pattern."""
        self._lab.idle()
        return self._reply_when_settled({})

    def capture_frame(self, request: FrameRequest) -> Reply:
        """Return a raw camera frame: as nested lists with its window, or as an array for a .npy file."""
        row_count, column_count = shape = self._lab.session.bench.identity.sensor_shape
        width = column_count - request.x if request.width is None else request.width
        window = Roi(request.x, request.y, width, row_count - request.y if request.height is None else request.height)
        if not window.is_within(shape):
            raise InputError(f"The window {tuple(window)} does not lie on the sensor of {column_count}x{row_count} px.")
        pixels = self._lab.grab(window, request.exposure_s)
        return pixels if request.format == "npy" else {"window": window, "pixels": pixels.tolist()}

    def _convert_spots(self, spot_models: list[SpotModel], request: PositionRequest) -> Spots:
        spots = _create_spots(spot_models)
        return self._panel.get_context().convert_from_um(spots) if request.unit == "um" else spots

    def _convert_dump(self, xy: tuple[float, float] | None, request: PositionRequest) -> list[float] | None:
        return None if xy is None else self._convert_spots([SpotModel(x=xy[0], y=xy[1])], request).xy[0].tolist()

    def _prepare_spots(self, spots: Spots, **options: Any) -> SpotResult:
        """Reject a list without a reachable spot: it is a client error, and must not replace the displayed traps."""
        result = self._panel.prepare_spots(spots, job=self._job, **options)
        if not result.traps.is_reachable.any():
            raise InputError(f"{' '.join(result.notes)} Check the unit.")
        return result

    def _require_sequence(self) -> list[TrajectoryStep]:
        if not self._sequence:
            raise InputError("No sequence is loaded. Send /sequence or /path first.")
        return self._sequence

    def _find_path_index(self) -> int:
        """Return the index of the loaded path's step on the panel: 0 at its start, and for a sequence of patterns."""
        display = self._lab.display
        if self._path_start_levels is None or display.is_showing(self._path_start_levels):
            return 0
        for index, step in enumerate(self._sequence):
            if display.is_showing(step.levels):
                return index
        raise InputError(
            "The hologram has changed since the path was planned, so the traps would jump. Send /path again."
        )

    def _reply_when_settled(self, reply: dict[str, Any]) -> dict[str, Any]:
        self._panel.wait_until_settled()
        return reply


def _create_spots(spot_models: list[SpotModel]) -> Spots:
    table = np.array([(spot.x, spot.y, spot.z, spot.weight, min(max(spot.charge, -1e9), 1e9)) for spot in spot_models])
    return Spots.at(table[:, :2], *table[:, 2:].T)


def _create_field_request(options: FieldOptions) -> HologramRequest:
    return HologramRequest(
        METHODS["free"],
        feedback=options.feedback,
        measure=options.measure or options.feedback > 0,
        window=Roi(*options.window) if options.window else None,
        fidelity=options.fidelity,
    )


def _check_array(array: np.ndarray, dtype_kinds: str, dimension_count: int, expected: str) -> None:
    if array.dtype.kind not in dtype_kinds or array.ndim != dimension_count:
        raise InputError(f"The body is a {array.dtype} array of shape {array.shape}. Give {expected}.")


class Endpoint(NamedTuple):
    """An HTTP method, the model that validates the request, and the `RemoteCommands` method that handles it."""

    http_method: HTTPMethod
    request_model: type[RequestModel]
    handler: Callable[[RemoteCommands, Any], Reply]
    keeps_armed: bool = False


ENDPOINTS = {
    "status": Endpoint(HTTPMethod.GET, RequestModel, RemoteCommands.get_status, keeps_armed=True),
    "spots": Endpoint(HTTPMethod.POST, SpotsRequest, RemoteCommands.set_spots),
    "beam": Endpoint(HTTPMethod.POST, BeamRequest, RemoteCommands.set_beams),
    "field": Endpoint(HTTPMethod.POST, FieldRequest, RemoteCommands.set_field),
    "shape": Endpoint(HTTPMethod.POST, ShapeRequest, RemoteCommands.set_shape),
    "z-stack": Endpoint(HTTPMethod.POST, ZStackRequest, RemoteCommands.capture_z_stack),
    "sequence": Endpoint(HTTPMethod.POST, SequenceRequest, RemoteCommands.load_sequence),
    "path": Endpoint(HTTPMethod.POST, TrajectoryRequest, RemoteCommands.load_trajectory),
    "show": Endpoint(HTTPMethod.POST, ShowRequest, RemoteCommands.show_step),
    "play": Endpoint(HTTPMethod.POST, PlayRequest, RemoteCommands.play_sequence),
    "arm": Endpoint(HTTPMethod.POST, RequestModel, RemoteCommands.arm_sequence),
    "disarm": Endpoint(HTTPMethod.POST, RequestModel, RemoteCommands.disarm_sequence, keeps_armed=True),
    "rearrange": Endpoint(HTTPMethod.POST, RearrangeRequest, RemoteCommands.rearrange_atoms),
    "detector": Endpoint(HTTPMethod.POST, DetectorRequest, RemoteCommands.fit_detector),
    "occupancy": Endpoint(HTTPMethod.POST, BinaryRequest, RemoteCommands.detect_atoms, keeps_armed=True),
    "balance": Endpoint(HTTPMethod.POST, BalanceRequest, RemoteCommands.balance_traps),
    "arrays": Endpoint(HTTPMethod.GET, RequestModel, RemoteCommands.list_arrays, keeps_armed=True),
    "save-array": Endpoint(HTTPMethod.POST, SaveArrayRequest, RemoteCommands.save_array),
    "restore-array": Endpoint(HTTPMethod.POST, RestoreArrayRequest, RemoteCommands.restore_array),
    "edit": Endpoint(HTTPMethod.POST, EditRequest, RemoteCommands.edit_traps),
    "refine": Endpoint(HTTPMethod.POST, RefineRequest, RemoteCommands.refine_traps),
    "diagnostics": Endpoint(HTTPMethod.POST, DiagnosticsRequest, RemoteCommands.measure_traps),
    "idle": Endpoint(HTTPMethod.POST, RequestModel, RemoteCommands.show_idle_pattern),
    "frame": Endpoint(HTTPMethod.GET, FrameRequest, RemoteCommands.capture_frame, keeps_armed=True),
}
