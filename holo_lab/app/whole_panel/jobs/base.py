"""The state that the whole-panel jobs share."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from holo_lab.app.context import LabContext
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.snapshot import WholePanelSnapshot
from holo_lab.app.workspace.calibration_store import CalibrationMismatchError
from holo_lab.core.errors import BeamBlockedError, InputError
from holo_lab.core.records import Roi
from holo_lab.drivers.options import has_camera

_logger = logging.getLogger(__name__)


class WholePanelJobs:
    """Provides the current `WholePanelContext` to its subclasses.

    Attributes:
        sample_zernike_rad: If set, it overrides `zernike_rad` under [sample] in bench.toml, from the next hologram on.
    """

    def __init__(self, lab_context: LabContext) -> None:
        self._lab_context = lab_context
        self._context_cache: tuple[object, WholePanelContext] | None = None
        self.sample_zernike_rad: Mapping[str, float] | None = None

    def get_context(self, offline: bool = False) -> WholePanelContext:
        """Return the twin in use. Unless `offline`, the devices are opened, and must match its calibration."""
        lab_context, workspace = self._lab_context, self._lab_context.workspace
        settings, calibration = lab_context.session.settings, None
        try:
            calibration = lab_context.calibration
        except InputError as error:
            # After a mismatch, the nominal twin would take positions in camera pixels as µm.
            if isinstance(error, CalibrationMismatchError) or (offline and has_camera(settings)):
                raise
            if not settings.sample.focal_length_mm:
                raise InputError(
                    f"{error.message} A calibration is needed, or with no camera, focal_length_mm under [sample].",
                    error.remedy,
                ) from error
        if calibration and not offline:
            calibration = lab_context.connect_calibrated_bench()
        panel_format = None if calibration else lab_context.get_panel_format(offline)
        if self.sample_zernike_rad is not None:
            settings = replace(settings, sample=replace(settings.sample, zernike_rad=dict(self.sample_zernike_rad)))
        key = settings, calibration and calibration.name, panel_format
        if self._context_cache is None or self._context_cache[0] != key:
            if calibration:
                self._context_cache = key, WholePanelContext.from_calibration(workspace, settings, calibration)
            else:
                assert panel_format is not None
                self._context_cache = key, WholePanelContext.create_nominal(settings, *panel_format)
        return self._context_cache[1]

    def read_snapshot(self) -> WholePanelSnapshot:
        """Return the geometry with which holograms are computed. No device is opened."""
        context = self.get_context(offline=self._is_disconnected)
        field, sensor_shape = context.panel.twin.field, context.sensor_shape
        x, y = field.zero_order_xy.tolist()
        return WholePanelSnapshot(
            extent=Roi.from_shape(sensor_shape) if sensor_shape else field.extent,
            zero_xy=(x, y),
            spot_radius_px=context.panel.psf.radius_px,
            um_per_px=context.um_per_px,
            has_camera=bool(sensor_shape),
            measured=bool(context.panel_calibration),
        )

    def wait_until_settled(self) -> None:
        """Block until the panel has settled on its last hologram. Raises `DeviceError` if the panel has failed."""
        bench = self._lab_context.session.bench
        bench.clock.sleep(max(bench.shown_at_s + self.get_context().settle_s - bench.clock.now(), 0))
        bench.check_panel()

    def check_drift(self) -> str | None:
        """Measure drift, for holograms that will not be measured. Returns a warning if the beam is blocked."""
        try:
            if self.get_context().calibration:
                self._lab_context.get_compensated_bench()
        except BeamBlockedError as error:
            _logger.warning("Drift was not measured: %s", error)
            return "There is no light on the camera, so drift has not been checked: spots may be slightly displaced."
        return None

    @property
    def _is_disconnected(self) -> bool:
        return self._lab_context.session.connected_bench is None
