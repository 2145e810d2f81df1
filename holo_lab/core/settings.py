"""The schema of `bench.toml`."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from holo_lab.core.records import SIMULATED_DRIVER

PAPER_APERTURE_PX, PAPER_ROI_PX = 200, 100
"""The sizes of Gladrow 2019."""

PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Percent = Annotated[float, Field(ge=0, le=100)]
DriverName = Annotated[str, AfterValidator(lambda name: name if ":" in name else name.strip().lower())]
"""A built-in driver's name may be typed in any case, as in "GenICam"."""


@dataclass(frozen=True)
class SlmSettings:
    """The [slm] section."""

    driver: DriverName
    pixel_pitch_um: PositiveFloat | None = None
    settle_ms: Annotated[float, Field(ge=0, le=600_000)] | None = None
    """Calibration measures it when it is not given."""
    rise_ms: Annotated[float, Field(ge=0.001, le=10_000)] | None = None
    fall_ms: Annotated[float, Field(ge=0.001, le=10_000)] | None = None
    """The liquid crystal's 1/e times for a rising and a falling grey level. Calibration measures those not given."""
    flatness_file: str | None = None
    """The maker's flatness correction, an image file. A relative path starts at the workspace."""
    two_pi_level: Annotated[int, Field(ge=16, le=65535)] | None = None
    """The grey level that delays the light by one wave, as the maker gives it."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CameraSettings:
    """The [camera] section."""

    driver: DriverName
    exposure_ms: PositiveFloat = 10.0
    """A starting point; calibration picks the working exposure."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LaserSettings:
    """The [laser] section."""

    driver: DriverName
    max_power_w: PositiveFloat | None = None
    max_current_percent: Percent | None = None
    """Emission is never started, nor the current raised, without one of these two limits."""
    low_current_percent: Percent = 10.0
    """Emission starts at this current, and a first calibration searches for the beam at it."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HologramSettings:
    """The [hologram] section: the sizes that the aperture methods use.

    A size that is None stays as calibrated. In a new workspace it is fitted to the bench if the whole section is
    unset, and is the paper's otherwise.
    """

    aperture_px: Annotated[int, Field(ge=16, le=2048)] | None = None
    grid: Annotated[int, Field(ge=2, le=32)] = 8
    roi_px: Annotated[int, Field(ge=16, le=512)] | None = None
    roi_xy: tuple[int, int] | None = None
    """The ROI's first column and row on the sensor. Calibration finds a free position when it is not given."""


@dataclass(frozen=True)
class CalibrationThresholds:
    """The [calibration] section: the limits at which a calibration stops, or rejects a twin."""

    max_search_exposure_ms: PositiveFloat = 1000.0
    """The longest exposure while the light is searched for."""
    max_search_cycles: Annotated[float, Field(gt=0, le=0.7)] = 0.45
    """The largest deflection at which it is searched for, in cycles per panel pixel."""
    max_anisotropy: Annotated[float, Field(ge=1, le=100)] = 8.0
    """The ratio of the camera's scales along its two principal axes."""
    min_px_per_cycle: PositiveFloat = 20.0
    """The smaller of those scales."""
    min_peak_fraction: NonNegativeFloat = 0.005
    """The peak of each frame for the aperture's twin beyond its noise, as a fraction of full scale."""
    max_model_error: PositiveFloat = 0.09
    """The aperture twin's NRMSE beyond noise."""
    max_instability: PositiveFloat = 0.2
    """The NRMSE between two frames of one hologram, beyond noise."""
    max_noise_floor: PositiveFloat = 0.5
    """The same, with noise."""
    max_drift_px: PositiveFloat = 2.0
    """The beam's movement during a calibration."""
    max_power_change: Annotated[float, Field(gt=1, le=100)] = 1.5
    """The factor by which the power may rise or fall during a calibration."""
    min_speckle_contrast: NonNegativeFloat = 1.0
    """The standard deviation of a speckle frame over the camera's noise."""
    max_speckle_residual: PositiveFloat = 0.5
    """The fraction of the speckle's contrast that the fitted wavefront does not explain."""
    min_peak_snr: NonNegativeFloat = 3.0
    """The signal-to-noise ratio of a probe spot's peak."""
    min_power_snr: NonNegativeFloat = 8.0
    """That of its power."""
    max_position_error_px: PositiveFloat = 2.0
    """The position error of test spots. It is relaxed for spots that are wider than this."""

    def format_limit(self, name: str) -> str:
        """Return the threshold `name` for an error message, with its value and its location in bench.toml."""
        return f"the limit is {getattr(self, name):g} ({name} under [calibration] in bench.toml)"


@dataclass(frozen=True)
class SampleSettings:
    """The plane in which the traps are used, where that is not the camera's."""

    um_per_px: PositiveFloat | None = None
    """Micrometres in the sample for one camera pixel."""
    focal_length_mm: PositiveFloat | None = None
    """The effective focal length from the panel to the sample: the same scale, for a bench with no camera."""
    refractive_index: Annotated[float, Field(ge=1, le=5)] = 1.0
    zernike_rad: dict[str, Annotated[float, Field(ge=-1000, le=1000)]] = field(default_factory=dict)
    """Added to whole-panel holograms, but not while the camera measures them."""


@dataclass(frozen=True)
class BenchSettings:
    """The defaults are the simulated bench."""

    __pydantic_config__ = ConfigDict(extra="forbid")  # the sections inherit it

    wavelength_nm: Annotated[float, Field(ge=100, le=20_000)] = 1064.0
    slm: SlmSettings = field(default_factory=lambda: SlmSettings(SIMULATED_DRIVER))
    camera: CameraSettings = field(default_factory=lambda: CameraSettings(SIMULATED_DRIVER))
    laser: LaserSettings | None = None
    hologram: HologramSettings = field(default_factory=HologramSettings)
    calibration: CalibrationThresholds = field(default_factory=CalibrationThresholds)
    sample: SampleSettings = field(default_factory=SampleSettings)
