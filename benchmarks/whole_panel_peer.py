"""slmsuite on the simulated bench. It gets the true phase response, and optionally the true beam and geometry."""

import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks import whole_panel_truth as truth
from holo_lab.core.records import Readout, Roi
from holo_lab.drivers.bench import Bench

with warnings.catch_warnings(action="ignore"):
    from slmsuite.hardware.cameras.camera import Camera
    from slmsuite.hardware.cameraslms import FourierSLM
    from slmsuite.hardware.slms.slm import SLM
    from slmsuite.holography.algorithms import CompressedSpotHologram, SpotHologram

logging.disable(logging.WARNING)
warnings.filterwarnings("ignore", module="slmsuite")
_PHASE_STEP_COUNT = 4096


class _SlmAdapter(SLM):
    def __init__(self, bench: Bench) -> None:
        self.bench, self.is_connected = bench, True
        response = bench.camera.simulation.panel.response_rad
        phase_rad = response[-1] / 2 - np.pi + 2 * np.pi * np.arange(_PHASE_STEP_COUNT) / _PHASE_STEP_COUNT
        self._level_of_step = np.rint(np.interp(phase_rad, response, np.arange(len(response)))).astype(np.uint8)
        pitch_um = bench.settings.slm.pixel_pitch_um or 20
        shape, wavelength_um = bench.identity.panel_shape, bench.identity.wavelength_nm / 1e3
        super().__init__(shape[::-1], wav_um=wavelength_um, pitch_um=(pitch_um, pitch_um), settle_time_s=0, gpu=False)

    def _set_phase_hw(self, display: np.ndarray) -> None:
        if self.is_connected:
            steps = np.rint(self.phase * (_PHASE_STEP_COUNT / 2 / np.pi)).astype(int) % _PHASE_STEP_COUNT
            self.bench.show_levels(self._level_of_step[steps])

    def close(self) -> None:
        pass


class _CameraAdapter(Camera):
    """Its frames have hot pixels repaired and the dark level subtracted.

    Only `window` is exposed, which saves the simulator's time.
    """

    def __init__(self, bench: Bench, readout: Readout) -> None:
        self.bench, self._readout, self._exposure_s = bench, readout, 0.01
        self.window = Roi.from_shape(bench.identity.sensor_shape)
        super().__init__(bench.identity.sensor_shape[::-1], pitch_um=(3.75, 3.75), exposure_bounds_s=(1e-5, 2))

    def _get_exposure_hw(self) -> float:
        return self._exposure_s

    def _set_exposure_hw(self, exposure_s: float) -> None:
        self._exposure_s = exposure_s

    def _get_image_hw(self, timeout_s: float) -> np.ndarray:
        frame = np.zeros(self.bench.identity.sensor_shape, np.uint8)
        image = replace(self._readout, roi=self.window).convert_to_counts(
            self.bench.capture_frame(self.window, self._exposure_s)
        )
        frame[self.window.slices] = np.rint(np.maximum(image, 0))
        return frame

    def flush(self, timeout_s: float = 1) -> None:
        pass

    def close(self) -> None:
        pass


class SlmsuiteRunner:
    """slmsuite's calibrations and solvers, driving `bench`. Positions are in sensor pixels."""

    def __init__(self, bench: Bench, readout: Readout) -> None:
        self.bench, self.simulation = bench, bench.camera.simulation
        self.slm, self.camera = _SlmAdapter(bench), _CameraAdapter(bench, readout)
        self.system = FourierSLM(self.camera, self.slm)

    def calibrate_geometry(self, xy: np.ndarray) -> float:
        """Run slmsuite's Fourier calibration, and return its maximum position error at `xy`, in pixels."""
        self.camera.set_exposure(0.01)
        self.system.fourier_calibrate(array_shape=10, array_pitch=20)
        predicted_xy = self.system.kxyslm_to_ijcam((truth.compute_frequencies(self.simulation, xy) / self.slm.pitch).T)
        return float(np.hypot(*(predicted_xy - xy.T)).max())

    def calibrate_wavefront(self, xy: np.ndarray) -> float:
        """Run slmsuite's superpixel calibration at `xy`, and return the true Strehl ratio that it reaches."""
        self.set_true_parameters(xy + np.array([[0, 0], [50, 0], [0, 50]]))
        self.slm.source.clear()
        self.camera.window = Roi.from_centre(xy, 400, self.bench.identity.sensor_shape)
        self.camera.set_exposure(0.15)
        self.system.wavefront_calibrate_superpixel(xy, 50, field_point=(0.25, 0), field_point_units="freq", plot=-1)
        self.system.wavefront_calibration_superpixel_process(r2_threshold=0.5, smooth=True, plot=False)
        return truth.compute_strehl_ratio(
            truth.compute_pupil(self.simulation, xy) * np.exp(1j * self.slm.source["phase"])
        )

    def set_true_parameters(self, xy: np.ndarray) -> None:
        """Give slmsuite the true beam, the wavefront at the mean of `xy`, and the best affine map for `xy`."""
        field = truth.compute_pupil(self.simulation, xy.mean(axis=0))
        self.slm.source.update(amplitude=np.abs(field), phase=-np.angle(field))
        design = np.column_stack([truth.compute_frequencies(self.simulation, xy) / self.slm.pitch, np.ones(len(xy))])
        affine = np.linalg.lstsq(design, xy)[0]
        self.system.fourier_calibrate_analytic(affine[:2].T, affine[2])

    def create_hologram(self, xy: np.ndarray, grid_size: int | None) -> SpotHologram | CompressedSpotHologram:
        """Create a hologram for `xy` on a square grid of `grid_size`, or a grid-free one with None."""
        np.random.seed(0)
        if grid_size:
            return SpotHologram((grid_size, grid_size), xy.T, basis="ij", cameraslm=self.system)
        return CompressedSpotHologram(xy.T, basis="ij", cameraslm=self.system)

    def optimize_spots(
        self, xy: np.ndarray, grid_size: int | None, correction_count: int, on_levels: Callable[[np.ndarray], None]
    ) -> None:
        """Run weighted Gerchberg–Saxton, then camera feedback. `on_levels` gets the hologram of each iteration."""
        hologram = self.create_hologram(xy, grid_size)
        hologram.optimize("WGS-Kim", 30, verbose=False, fix_phase_iteration=20)
        hologram.spot_integration_width_ij = 2 * int(truth.compute_lobe_radius_px(self.simulation)) + 1
        self.camera.window = truth.compute_window(self.simulation, xy)
        self.camera.window = Roi.from_centre(
            self.camera.window.centre_xy, max(self.camera.window[2:]) + 30, self.camera.shape
        )
        self.slm.set_phase(hologram)
        peak_counts = self.simulation.compute_noise_free_image(self.bench.levels, self.camera.window, 1e-4).max()
        self.camera.set_exposure(1e-4 * 180 / peak_counts)

        def show_hologram(hologram: SpotHologram) -> None:
            self.slm.set_phase(hologram)
            on_levels(self.bench.levels)

        # In one call, as each call sets the spots' phases anew.
        options = {"feedback": "experimental_spot", "feedback_exponent": 1.0}
        hologram.optimize("WGS-Kim", correction_count, verbose=False, callback=show_hologram, **options)
        show_hologram(hologram)

    def time_convergence(self, xy: np.ndarray, grid_size: int | None, tolerance: float) -> tuple[float, int]:
        """Return the CPU seconds and iterations (at most 60) until slmsuite's predicted spread is below `tolerance`."""

        def is_converged(hologram: SpotHologram) -> bool:
            power = np.abs(hologram.farfield[hologram.target > 0]) ** 2
            return bool(hologram.iter and power.std() < tolerance * power.mean())

        self.slm.is_connected, start_s = False, time.process_time()
        hologram = self.create_hologram(xy, grid_size)
        hologram.optimize(
            "WGS-Kim", 60, verbose=False, callback=is_converged, fix_phase_iteration=4, feedback_exponent=1.0
        )
        self.slm.set_phase(hologram)
        self.slm.is_connected = True
        return time.process_time() - start_s, hologram.iter
