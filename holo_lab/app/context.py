"""The state that services share: workspace, devices, current calibration, drift and display."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from holo_lab.app.hardware.panel_format import read_panel_format
from holo_lab.app.hardware.session import Session
from holo_lab.app.holograms.display_state import DisplayState
from holo_lab.app.workspace.calibration_store import load_current_calibration
from holo_lab.app.workspace.model_store import ModelCompatibility, ModelInfo
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.records import ApertureCalibration, BenchGeometry
from holo_lab.core.errors import InputError, Remedy, StorageError
from holo_lab.core.record_store import list_record_directories
from holo_lab.core.storage import encode_record
from holo_lab.drivers.options import is_simulated

if TYPE_CHECKING:
    from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench


class LabContext:
    """The shared state of one workspace. Constructing it opens no device.

    Attributes:
        workspace: The paths of stored data.
        session: The devices, which open on first use.
        display: What the panel shows.
        compensated_bench: The drift tracker, once drift has been measured. Reading it opens no device.
        selected_models: By kind, the networks that replace the best ones, most recently selected last.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.session = Session(workspace)
        self.display = DisplayState(self.session)
        self.compensated_bench: DriftCompensatedBench | None = None
        self.selected_models: dict[str, ModelInfo] = {}
        self._calibration_cache: tuple[object, ApertureCalibration] | None = None

    def select_model(self, info: ModelInfo) -> None:
        """Use the network `info` instead of the best of its kind. Raises `InputError` if it is for another bench."""
        if info.scope != (scope := ModelCompatibility.from_geometry(self.calibration.geometry)):
            raise InputError(
                f"The model {info.name} was trained for {info.scope}; this is {scope}.", Remedy.TRAIN_MODEL
            )
        self.selected_models.pop(info.kind, None)
        self.selected_models[info.kind] = info

    def get_selected_models(self) -> dict[str, ModelInfo]:
        """Return those of `selected_models` that fit the current calibration."""
        if not self.selected_models:
            return {}
        scope = ModelCompatibility.from_geometry(self.calibration.geometry)
        return {kind: info for kind, info in self.selected_models.items() if info.scope == scope}

    @property
    def simulated(self) -> bool:
        """Whether the camera is the simulator's."""
        return is_simulated(self.session.settings.camera)

    @property
    def calibration(self) -> ApertureCalibration:
        """The newest valid calibration for this bench. Raises `InputError` if there is none."""
        settings, bench = self.session.settings, self.session.connected_bench
        identity = bench.identity if bench else None
        correction = self.session.slm_correction
        key = settings, identity, correction, list_record_directories(self.workspace.calibrations)
        if self._calibration_cache is None or self._calibration_cache[0] != key:
            self._calibration_cache = key, load_current_calibration(self.workspace, settings, identity, correction)
            self.session.update_flatness_reading()
            self._rebind_compensated_bench(self._calibration_cache[1].geometry)
        return self._calibration_cache[1]

    @property
    def drift(self) -> tuple[float, float, float] | None:
        """The last measured (x in px, y in px, relative power) since the calibration, or None."""
        if self.compensated_bench:
            with suppress(InputError, StorageError):
                _ = self.calibration  # a new one discards the estimate
        return self.cached_drift

    @property
    def cached_drift(self) -> tuple[float, float, float] | None:
        """`drift`, without the check for a new calibration, which reads the disk."""
        if (bench := self.compensated_bench) is None:
            return None
        return float(bench.drift_xy[0]), float(bench.drift_xy[1]), bench.relative_power

    def get_panel_format(self, offline: bool) -> tuple[tuple[int, int], int]:
        """Return the panel's (rows, columns) and its bit depth, without a calibration."""
        if offline and self.session.connected_bench is None:
            panel_format = read_panel_format(self.workspace, self.session.settings)
            return panel_format.shape, panel_format.bits
        identity = self.session.bench.identity
        return identity.panel_shape, identity.panel_bits

    def connect_calibrated_bench(self) -> ApertureCalibration:
        """Open the devices, and return the calibration that matches them. A missing one raises before they open."""
        if self.session.connected_bench is None:
            _ = self.calibration, self.session.bench
        return self.calibration

    def get_compensated_bench(self, remeasure_displayed: bool = True) -> DriftCompensatedBench:
        """Open the devices, measure drift, and return the bench that compensates for it.

        The reference pattern is shown only on an idle panel. A user's hologram serves as its own reference, and is
        measured only if `remeasure_displayed` is true.
        """
        from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench  # imports scipy

        geometry, bench = self.connect_calibrated_bench().geometry, self.session.bench
        compensated = self.compensated_bench
        if compensated is None or compensated.geometry is not geometry or compensated.bench is not bench:
            compensated = self.compensated_bench = DriftCompensatedBench(bench, geometry)
        if bench.is_idle:
            with bench.show_idle_on_exit():
                compensated.acquire_reference()
        elif remeasure_displayed:
            compensated.measure_displayed_hologram()
        return compensated

    @contextmanager
    def open_compensated_bench(self) -> Iterator[DriftCompensatedBench]:
        """Yield the bench with drift measured on the reference pattern. The panel is idle before and afterwards."""
        self.connect_calibrated_bench()
        with self.session.bench.show_idle_on_exit():
            self.session.bench.show_idle_pattern()
            yield self.get_compensated_bench()

    def update_drift(self) -> None:
        """Update `drift` from the displayed hologram, if its image is known. The panel is not changed."""
        if self.compensated_bench and self.compensated_bench.bench is self.session.connected_bench:
            self.compensated_bench.measure_displayed_hologram()

    def close(self) -> None:
        """Close the devices, and discard the drift estimate."""
        self.compensated_bench = None
        self.session.close()

    def _rebind_compensated_bench(self, geometry: BenchGeometry) -> None:
        """Keep the drift estimate only if `geometry` is a copy of the one that it is relative to."""
        if bench := self.compensated_bench:
            if encode_record(bench.geometry) == encode_record(geometry):
                bench.geometry = geometry
            else:
                self.compensated_bench = None
