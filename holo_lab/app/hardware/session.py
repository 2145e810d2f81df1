"""The devices of one workspace: opened on first use, closed once."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np

from holo_lab.app.hardware.device_lock import DeviceInUseError, EmissionMarker, acquire_device_lock
from holo_lab.app.hardware.laser import LaserControl, install_signal_handlers
from holo_lab.app.hardware.laser_requests import LaserProxy, serve_off_requests
from holo_lab.app.hardware.panel_format import save_panel_format
from holo_lab.app.workspace.calibration_store import load_current_calibration
from holo_lab.app.workspace.paths import Workspace
from holo_lab.app.workspace.slm_correction import read_correction_identity
from holo_lab.core.errors import DeviceError, HoloLabError, InputError, OpticalSignalError, Remedy, StorageError
from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.records import NO_CAMERA_DRIVER, SIMULATED_DRIVER, SlmCorrectionIdentity
from holo_lab.core.settings import BenchSettings, LaserSettings, SlmSettings
from holo_lab.drivers.bench import Bench, check_slm, translate_device_errors
from holo_lab.drivers.correction import CorrectedSlm, FlatnessCorrection, load_correction
from holo_lab.drivers.flatness_file import FlatnessReading
from holo_lab.drivers.loading import (
    DeviceSettings,
    build_driver,
    get_device_id,
    open_bench,
    open_slm,
    validate_driver_pairing,
)
from holo_lab.drivers.options import has_camera, is_simulated
from holo_lab.drivers.protocols import Slm

_SIMULATED_LASER = LaserSettings(SIMULATED_DRIVER, max_power_w=2.0)


class Session:
    """The bench and the laser, which are opened independently, so that reading the laser does not touch the SLM.

    Emission requires the SLM but not the camera, so a real SLM may be open before the bench is.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.connected_bench: Bench | None = None
        """The bench while it is connected. Reading this connects nothing."""
        self.connected_laser: LaserControl | None = None
        """The laser while it is connected. Reading this connects nothing."""
        self.slm_settings: SlmSettings | None = None
        """The section from which a real SLM was opened, while it is open."""
        self._slm: Slm | None = None
        self._open_correction: SlmCorrectionIdentity | None = None
        self._flatness_reading_override: FlatnessReading | None = None
        self._is_searching = False
        self._bench_lock, self._laser_lock = threading.RLock(), threading.RLock()
        self._device_locks = ExitStack()
        install_signal_handlers()

    @property
    def settings(self) -> BenchSettings:
        """The connected bench's settings, or else the current content of `bench.toml`."""
        return self.connected_bench.settings if self.connected_bench else self.workspace.read_settings()

    @property
    def slm_correction(self) -> SlmCorrectionIdentity:
        """The correction with which the connected bench was opened, or else the one that `bench.toml` specifies."""
        if self.connected_bench and self._open_correction:
            return self._open_correction
        return read_correction_identity(self.workspace, self.settings.slm)

    @property
    def bench(self) -> Bench:
        """The bench, which is locked and opened on first access."""
        with self._bench_lock:
            if self.connected_bench is None:
                settings, root = self.workspace.read_settings(), self.workspace.root
                validate_driver_pairing(settings, root)
                if self.slm_settings not in (None, settings.slm):
                    raise InputError("[slm] in bench.toml has changed since the SLM was opened. Disconnect first.")
                with ExitStack() as locks, ExitStack() as cleanup:
                    locks.enter_context(acquire_device_lock("bench", str(root), root))
                    slm = self._slm
                    if slm is None and not is_simulated(settings.slm):
                        self.lock_device(locks, "SLM", settings.slm)
                        slm = open_slm(settings, root)
                        cleanup.callback(translate_device_errors("SLM")(slm.close))
                    self.lock_device(locks, "camera", settings.camera)
                    self._open_correction = read_correction_identity(self.workspace, settings.slm)
                    self.connected_bench = open_bench(settings, root, slm)
                    self._slm, self.slm_settings = slm, None if slm is None else settings.slm
                    cleanup.pop_all()
                    self._device_locks.push(locks.pop_all())
                self.update_flatness_reading()
                if slm is not None and not has_camera(settings):
                    identity = self.connected_bench.identity
                    save_panel_format(self.workspace, settings, identity.panel_shape, identity.panel_bits)
            return self.connected_bench

    @property
    def laser(self) -> LaserControl | LaserProxy | None:
        """The laser, or None if holo-lab controls none. Connecting does not change its state.

        While another program holds the laser, this is a proxy on which only `off` succeeds.
        """
        try:
            return self.connect_laser()
        except DeviceInUseError:
            section = self.settings.laser
            if section is None or is_simulated(section):
                raise
            return LaserProxy(
                section, self._get_lock_key("laser", section), partial(self._ensure_laser_connected, section)
            )

    def connect_laser(self) -> LaserControl | None:
        """Like `laser`, but raises `DeviceInUseError` while another program holds the laser."""
        if laser := self.connected_laser:
            return laser
        settings = self.settings
        section = settings.laser or (_SIMULATED_LASER if is_simulated(settings.camera) else None)
        return self._ensure_laser_connected(section) if section else None

    def check_panel(self) -> None:
        """Raise if an open SLM no longer displays its last levels. No device is opened."""
        with self._bench_lock:
            if self.connected_bench:
                self.connected_bench.check_panel()
            elif self._slm is not None:
                check_slm(self._slm)

    @contextmanager
    def reduce_laser_current(self) -> Iterator[None]:
        """Limit a controlled laser to `low_current_percent`, for the spot search of a first calibration."""
        if (laser := self.connect_laser()) is None:
            yield
            return
        if not laser.status().emitting:
            raise OpticalSignalError("The laser is off.", Remedy.ENABLE_LASER)
        try:
            with laser.reduce_current(show_safe_pattern=self.bench.show_idle_pattern):
                self._is_searching = True
                try:
                    yield
                finally:
                    self._is_searching = False
        except OpticalSignalError as error:
            if self.settings.laser is None:
                raise
            raise OpticalSignalError(
                f"{error.message} For this search the laser ran at no more than "
                f"low_current_percent = {laser.low_current_percent:g}, which [laser] in bench.toml can "
                f"change.",
                error.remedy,
            ) from error

    def apply_slm_correction(self, levels: np.ndarray, bit_depth: int) -> np.ndarray:
        """Return `levels` as the driver receives them, which is the form to save. No device is opened."""
        correction = self._load_correction(levels, bit_depth)
        return correction.correct_levels(levels) if correction else levels

    def remove_slm_correction(self, levels: np.ndarray, bit_depth: int) -> np.ndarray:
        """Invert `apply_slm_correction`, for the `levels` of a saved hologram."""
        correction = self._load_correction(levels, bit_depth)
        return correction.invert_levels(levels) if correction else levels

    def is_corrected(self, levels: np.ndarray) -> bool:
        """Return whether `levels` is the array of a saved hologram, which reaches the driver unchanged."""
        slm = self.connected_bench and self.connected_bench.slm
        return isinstance(slm, CorrectedSlm) and levels is slm.passthrough_levels

    def _load_correction(self, levels: np.ndarray, bit_depth: int) -> FlatnessCorrection | None:
        section = self.settings.slm
        reading = self._find_flatness_reading() if section.flatness_file else FlatnessReading.DETECTED_WRAP
        return load_correction(section, levels.shape, bit_depth, self.workspace.root, reading)

    def update_flatness_reading(self) -> None:
        """Make the connected SLM read its flatness file as the current calibration did."""
        if bench := self.connected_bench:
            reading = self._find_flatness_reading()
            if isinstance(bench.slm, CorrectedSlm):
                bench.slm.set_flatness_reading(reading)

    @contextmanager
    def override_flatness_reading(self, correction: SlmCorrectionIdentity) -> Iterator[None]:
        """Read the flatness file as `correction` did, for a job that does not use the current calibration."""
        self._flatness_reading_override = FlatnessReading(correction.flatness_reading)
        try:
            self.update_flatness_reading()
            yield
        finally:
            self._flatness_reading_override = None
            self.update_flatness_reading()

    def _find_flatness_reading(self) -> FlatnessReading:
        if self._flatness_reading_override:
            return self._flatness_reading_override
        identity = self.connected_bench.identity if self.connected_bench else None
        with suppress(InputError, StorageError):  # a job that needs the calibration reports these
            geometry = load_current_calibration(self.workspace, self.settings, identity, self.slm_correction).geometry
            if geometry.slm_correction:
                return FlatnessReading(geometry.slm_correction.flatness_reading)
        return FlatnessReading.DETECTED_WRAP

    def lock_device(self, stack: ExitStack, device: str, section: DeviceSettings) -> None:
        """Hold the inter-process lock of a real `device`, which `section` configures, until `stack` is closed."""
        if section.driver not in (SIMULATED_DRIVER, NO_CAMERA_DRIVER):
            stack.enter_context(acquire_device_lock(device, self._get_lock_key(device, section), self.workspace.root))

    def close(self) -> None:
        """Close the laser, then the bench, so that the SLM stays open during emission that this process started.

        If emission off is not confirmed, raise, and keep the idle pattern displayed and every device open and locked.
        Call it again to retry.
        """
        with self._laser_lock, self._bench_lock:
            laser = self.connected_laser
            try:
                if laser:
                    laser.close()
            finally:
                if laser and laser.enabled_by_this_process:
                    self._try_show_idle_pattern()
                else:
                    self._release_devices()

    def _release_devices(self) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._device_locks.close)
            if self.connected_bench:
                cleanup.callback(self.connected_bench.close)
            elif self._slm is not None:
                cleanup.callback(translate_device_errors("SLM")(self._slm.close))
            try:
                self._try_show_idle_pattern()
            finally:
                self.connected_bench = self.connected_laser = self._slm = self.slm_settings = None

    def _try_show_idle_pattern(self) -> None:
        # A failure of the SLM has already been reported by the job that encountered it.
        with suppress_and_log(get_device_logger("SLM"), "showing the idle pattern", DeviceError):
            if self.connected_bench and not self.connected_bench.is_idle:
                self.connected_bench.show_idle_pattern()

    def _get_lock_key(self, device: str, section: DeviceSettings) -> str:
        return f"{device} {get_device_id(device, section, self.workspace.root)}"

    def _protect_panel(self) -> None:
        """Raise unless the panel shows the idle pattern or a hologram. Called before emission starts or rises."""
        if self._is_searching:
            raise InputError(
                "The laser cannot be turned on or up while a calibration searches for the spot at "
                "low_current_percent. Wait for the search to end, or stop the job."
            )
        with self._bench_lock:
            if (laser := self.connected_laser) is None:
                raise DeviceError("The laser has been disconnected. Connect it again.")
            try:
                if self.connected_bench is None and self._slm is None:
                    self._open_slm()
                if self.connected_bench:
                    self.connected_bench.ensure_pattern_shown()
                else:
                    self.check_panel()
                if (hold := getattr(self._slm, "hold_after_exit", None)) and (marker := laser.emission_marker):
                    hold(marker.path)
            except HoloLabError as error:
                raise DeviceError(
                    f"The laser is not turned on or up, because the SLM cannot show the idle pattern. {error.message}",
                    error.remedy,
                ) from error

    def _open_slm(self) -> None:
        settings = self.settings
        section = settings.slm
        if is_simulated(section):  # it exists only as part of the simulated bench
            _ = self.bench
            return
        with ExitStack() as locks:
            self.lock_device(locks, "SLM", section)
            self._slm, self.slm_settings = open_slm(settings, self.workspace.root), section
            self._device_locks.push(locks.pop_all())

    def _ensure_laser_connected(self, section: LaserSettings) -> LaserControl:
        with self._laser_lock:
            if self.connected_laser is None:
                self.connected_laser = (
                    self._open_simulated_laser(section) if is_simulated(section) else self._open_laser(section)
                )
            return self.connected_laser

    def _open_simulated_laser(self, section: LaserSettings) -> LaserControl:
        from holo_lab.drivers.simulated.devices import SimulatedCamera, SimulatedLaser  # deferred: it imports scipy

        camera = self.bench.camera
        if not isinstance(camera, SimulatedCamera):
            raise InputError("bench.toml: the simulated laser works only with the simulated bench. Remove [laser].")
        simulation = camera.simulation
        return LaserControl(SimulatedLaser(simulation), section, simulation.clock, protect_panel=self._protect_panel)

    def _open_laser(self, section: LaserSettings) -> LaserControl:
        with ExitStack() as locks, ExitStack() as cleanup:
            self.lock_device(locks, "laser", section)
            lock_key = self._get_lock_key("laser", section)
            marker = EmissionMarker(lock_key)
            driver = build_driver("laser", section.driver, section.options, self.workspace.root)
            laser = LaserControl(driver, section, protect_panel=self._protect_panel, emission_marker=marker)
            cleanup.callback(laser.close)
            locks.enter_context(serve_off_requests(lock_key, laser.off))
            cleanup.pop_all()
            self._device_locks.push(locks.pop_all())
        return laser
