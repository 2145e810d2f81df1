"""The input of every whole-panel job: the twin in use, and the coordinates of the sample plane."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from holo_lab.app.workspace.calibration_store import load_panel_calibration
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.records import Roi
from holo_lab.core.settings import BenchSettings
from holo_lab.drivers.bench import DEFAULT_SETTLE_S
from holo_lab.models.devices.camera import CameraModel
from holo_lab.models.devices.pixel_response import PixelResponse
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin, extrapolate_aperture_twin
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.twin import FieldOfViewModel, WholePanelTwin
from holo_lab.models.whole_panel.zernike import compute_zernike_surface

_APERTURE_ONLY_NOTE = (
    "Only the aperture is calibrated, so the light will be blurred and non-uniform. "
    "Calibrate the whole panel (calibrate --whole-panel)."
)
_UNCALIBRATED_NOTE = (
    "Nothing is calibrated: positions follow from focal_length_mm in bench.toml, in µm along the panel's axes."
)


def estimate_initial_twin(calibration: ApertureCalibration) -> WholePanelTwin:
    """Return the whole-panel twin extrapolated from an aperture calibration alone."""
    geometry = calibration.geometry
    return extrapolate_aperture_twin(
        geometry.encoder,
        geometry.readout,
        geometry.bench.sensor_shape,
        calibration.response,
        calibration.twin,
        geometry.usable_field,
    )


@dataclass(frozen=True, kw_only=True)
class WholePanelContext:
    """The model and the settings with which whole-panel holograms are computed.

    Attributes:
        settings: The bench's settings.
        panel: The forward model of the twin in use.
        calibration: None on a bench with no camera, whose sensor pixels are then µm in the sample plane.
        panel_calibration: None if only the aperture is calibrated.
    """

    settings: BenchSettings
    panel: SlmForwardModel
    calibration: ApertureCalibration | None = None
    panel_calibration: PanelCalibration | None = None

    @classmethod
    def from_calibration(cls, workspace: Workspace, settings: BenchSettings, calibration: ApertureCalibration) -> Self:
        """Use the whole-panel part of `calibration`, or extrapolate from the aperture if it has none."""
        record = load_panel_calibration(workspace, calibration)
        twin = record.adapt_twin(calibration) if record else estimate_initial_twin(calibration)
        return cls(settings=settings, panel=SlmForwardModel(twin), calibration=calibration, panel_calibration=record)

    @classmethod
    def create_nominal(cls, settings: BenchSettings, shape: tuple[int, int], bits: int) -> Self:
        """Assume ideal optics behind a panel of `shape` (rows, columns) and `bits`.

        Without a focal length it still serves for patterns, which have no positions.
        """
        um_per_cycle = _compute_um_per_cycle(settings) if settings.sample.focal_length_mm else 1000.0
        radius_um = int(um_per_cycle / 2) + 1
        extent = Roi(-radius_um, -radius_um, 2 * radius_um, 2 * radius_um)
        field = FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), um_per_cycle * np.eye(2), extent)
        return cls(settings=settings, panel=SlmForwardModel(create_nominal_twin(shape, bits, field)))

    @property
    def camera(self) -> CameraModel | None:
        """The aperture twin's camera model, if there is one."""
        return self.calibration.twin.camera if self.calibration and self.calibration.twin else None

    @property
    def pixel_response(self) -> PixelResponse | None:
        """How uneven the camera's response is, if the whole-panel calibration measured it."""
        return self.panel_calibration.pixel_response if self.panel_calibration else None

    @property
    def blur_px(self) -> float:
        """The camera's blur, or 0 if it is unknown."""
        return self.camera.blur_px if self.camera else 0.0

    @property
    def sensor_shape(self) -> tuple[int, int] | None:
        """The sensor's (rows, columns). None on a bench with no camera."""
        return self.calibration.geometry.bench.sensor_shape if self.calibration else None

    @property
    def settle_s(self) -> float:
        """The panel's settle time: from bench.toml, else measured, else the default."""
        if (settle_ms := self.settings.slm.settle_ms) is not None:
            return settle_ms / 1e3
        return self.calibration.geometry.settle_s if self.calibration else DEFAULT_SETTLE_S

    @property
    def dynamics(self) -> SlmDynamics:
        """The liquid crystal's time constants: each from bench.toml, else measured, else from the settle time."""
        slm, measured = self.settings.slm, self.panel_calibration and self.panel_calibration.dynamics
        default = measured or SlmDynamics.estimate_from_settle_time(self.settle_s)
        return SlmDynamics(
            rise_s=slm.rise_ms / 1e3 if slm.rise_ms else default.rise_s,
            fall_s=slm.fall_ms / 1e3 if slm.fall_ms else default.fall_s,
        )

    @property
    def has_known_dynamics(self) -> bool:
        """Whether `dynamics` is measured or given, rather than estimated from the settle time."""
        slm = self.settings.slm
        return bool((slm.rise_ms and slm.fall_ms) or (self.panel_calibration and self.panel_calibration.dynamics))

    @property
    def notes(self) -> tuple[str, ...]:
        """A warning for every result, if the whole panel is not calibrated."""
        return () if self.panel_calibration else (_APERTURE_ONLY_NOTE if self.calibration else _UNCALIBRATED_NOTE,)

    @property
    def um_per_px(self) -> float | None:
        """The size of a sensor pixel in the sample plane, if bench.toml determines it."""
        sample = self.settings.sample
        if sample.um_per_px and self.calibration:
            return sample.um_per_px
        return _compute_um_per_cycle(self.settings) / self._px_per_cycle if sample.focal_length_mm else None

    def convert_from_um(self, spots: Spots, lateral: bool = True, depth: bool = True) -> Spots:
        """Convert `spots` to sensor pixels and waves.

        Args:
            spots: The spots to convert.
            lateral: Whether `spots.xy` is in µm from the zero order, along the camera's axes.
            depth: Whether `spots.z` is in µm.
        """
        if (um_per_px := self.um_per_px) is None:
            raise InputError("Positions in µm need the sample's scale.", Remedy.SET_SAMPLE_SCALE)
        twin, wavelength_um = self.panel.twin, self.settings.wavelength_nm / 1e3
        numerical_aperture = twin.radius_px * wavelength_um / (um_per_px * self._px_per_cycle)
        waves_per_um = numerical_aperture**2 / (2 * self.settings.sample.refractive_index * wavelength_um)
        xy = twin.field.zero_order_xy + spots.xy / um_per_px if lateral else spots.xy
        return Spots.at(xy, spots.z * waves_per_um if depth else spots.z, spots.weight, spots.charge)

    def encode_levels(self, steps: ArrayOrTensor) -> np.ndarray:
        """Return the gray levels for the quantised phase `steps` (rows, columns), plus the sample's Zernike terms."""
        return self.panel.encode_levels(steps, self.sample_phase_steps)

    def decode_levels(self, levels: np.ndarray) -> ArrayOrTensor:
        """Invert `encode_levels`."""
        return self.panel.decode_levels(levels, self.sample_phase_steps)

    @cached_property
    def sample_phase_steps(self) -> ArrayOrTensor | None:
        """The sample's Zernike terms as phase steps, or None if there are none."""
        if not (terms_rad := self.settings.sample.zernike_rad):
            return None
        panel = self.panel
        return panel.quantize_phase(panel.backend.to_device(compute_zernike_surface(terms_rad, panel.twin.shape)))

    @property
    def _px_per_cycle(self) -> float:
        return self.panel.twin.lobe_px * min(self.panel.twin.shape)


def _compute_um_per_cycle(settings: BenchSettings) -> float:
    if not (settings.sample.focal_length_mm and settings.slm.pixel_pitch_um):
        raise InputError("bench.toml: focal_length_mm under [sample] needs pixel_pitch_um under [slm]. Add it.")
    return settings.wavelength_nm * settings.sample.focal_length_mm / settings.slm.pixel_pitch_um
