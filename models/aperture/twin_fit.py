"""Fitting a twin to frames: phase retrieval with known holograms, by L-BFGS on a few nodes per spot width."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from holo_lab.core.errors import OpticalSignalError
from holo_lab.models.aperture.frame_set import FrameSet
from holo_lab.models.aperture.grids import ImageGrid, PupilGrid
from holo_lab.models.aperture.propagation import AperturePropagator
from holo_lab.models.aperture.twin import (
    WAVEFRONT_DEGREE,
    ApertureTwin,
    compute_pupil_bases,
    compute_pupil_field,
    evaluate_correction,
)
from holo_lab.models.devices.camera import CameraModel
from holo_lab.models.numerics.polynomials import evaluate_legendre_basis
from holo_lab.models.numerics.torch_backend import minimize_lbfgs_torch, select_torch_device

_MAP_DEGREE = 3
_TABLE_INTENSITY = np.linspace(0, 2.5, 600) ** 2
_MIN_RELATIVE_DECREASE = 0.002
"""A fit ends at this decrease in 15 steps. By then, the loss is mostly camera noise."""
_COARSE_PARAMETERS = ("wavefront", "log_gain", "background")


@dataclass(frozen=True)
class ApertureTwinFit:
    """A twin with the gain of the last frame set, and the refined `HologramEncoder.px_per_cycle`."""

    twin: ApertureTwin
    px_per_cycle: np.ndarray


class _ParameterSpec(NamedTuple):
    shape: tuple[int, ...]
    scale: float
    """The preconditioner: a change that alters the images about as much as that of any other parameter."""
    prior_width: float | np.ndarray


class _TwinFitModel:
    """The twin's parameters as torch tensors, with each frame's power and pointing as nuisance parameters.

    With `anchor_priors`, the priors are narrower, and centred on `initial_twin`.
    """

    def __init__(
        self,
        frame_sets: Sequence[FrameSet],
        px_per_cycle: np.ndarray,
        initial_twin: ApertureTwin | None,
        anchor_priors: bool,
    ) -> None:
        self.frame_sets, self.device = frame_sets, select_torch_device()
        self.encoder = encoder = replace(frame_sets[-1].encoder, px_per_cycle=px_per_cycle)
        self.full_scale = frame_sets[-1].readout.full_scale
        self.image_grid = ImageGrid.from_roi(encoder.roi_px, ImageGrid.compute_node_count(encoder, 4))
        self.images = np.concatenate([frames.images for frames in frame_sets]) / np.float32(self.full_scale)
        self.set_index = np.repeat(np.arange(len(frame_sets)), [len(frames) for frames in frame_sets])
        self.in_last_set = self.set_index == self.set_index[-1]
        dark_counts = np.array([frames.readout.dark_counts for frames in frame_sets])
        self.dark_level = self.to_tensor(dark_counts[self.set_index, None] / self.full_scale)
        self.softplus_width = max(0.6 * frame_sets[-1].readout.dark_noise_counts / self.full_scale, 5e-4)
        self.fringes = np.ones(self.images.shape[1:], np.float32)
        self.dark_variance, self.shot_variance = self._estimate_noise(self.images)
        self.blur_basis, self.blur_decay = map(self.to_tensor, self.image_grid.compute_blur_basis())
        self.unit_nodes = self.image_grid.offsets_px / (encoder.roi_px / 2)
        unit_xy = np.stack(np.meshgrid(*[self.unit_nodes] * 2), axis=-1)
        self.map_basis = self.to_tensor(evaluate_legendre_basis(unit_xy, _MAP_DEGREE))
        default_mode_count = int(np.clip(3.5 * encoder.roi_px / encoder.finest_spot_px, 16, 32))
        self.mode_count = len(initial_twin.beam_modes) if initial_twin else default_mode_count
        self.specs = self._create_specs()
        self.variables = {name: torch.zeros(spec.shape, device=self.device) for name, spec in self.specs.items()}
        self.prior_widths = {
            name: self.to_tensor(np.array(spec.prior_width / spec.scale)) for name, spec in self.specs.items()
        }
        self.set_values(pedestal=0.03, blur=0.05)
        if initial_twin:
            modes, camera = initial_twin.beam_modes, initial_twin.camera
            self.set_values(
                wavefront=initial_twin.wavefront_rad,
                beam=np.stack([modes.real, modes.imag], axis=-1) - self._create_flat_beam(),
                log_gamma=np.log(camera.gamma),
                pedestal=camera.pedestal,
                blur=max(camera.blur_px / encoder.spot_px, 0.01),
            )
        self.prior_means = {name: torch.zeros_like(value) for name, value in self.variables.items()}
        if initial_twin and anchor_priors:
            self.fringes = initial_twin.camera.gain_map
            self.prior_means = {name: value.clone() for name, value in self.variables.items()}
            for name in ("beam", "efficiency", "log_gamma", "pedestal", "blur"):
                self.prior_widths[name] = self.prior_widths[name] / 4
        self._update_data()
        self._update_pupil_grid()

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.variables[name] * self.specs[name].scale

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` in single precision on the model's device."""
        dtype = torch.complex64 if np.iscomplexobj(array) else torch.float32
        return torch.tensor(array, dtype=dtype, device=self.device)

    def get_value(self, name: str) -> np.ndarray:
        """Return the parameter `name` in its physical unit."""
        return self[name].detach().cpu().numpy()

    def set_values(self, **values: float | np.ndarray) -> None:
        """Set parameters by name, in their physical units."""
        for name, value in values.items():
            scaled = self.to_tensor(np.array(value / self.specs[name].scale))
            self.variables[name] = torch.zeros_like(self.variables[name]) + scaled

    def minimize_loss(self, step_count: int, on_step: Callable[[], None], names: Collection[str]) -> None:
        """Run L-BFGS on the parameters in `names`, with the others fixed."""
        self.variables = {name: value.detach() for name, value in self.variables.items()}
        parameters = [self.variables[name] for name in self.specs if name in names]
        minimize_lbfgs_torch(self._compute_loss, parameters, step_count, on_step, 25, _MIN_RELATIVE_DECREASE)

    @torch.no_grad()
    def fit_gains(self) -> float:
        """Set each frame set's gain so that its total signal matches, and return the loss."""
        gamma = float(self["log_gamma"].exp())
        measured, predicted = (
            np.maximum(np.bincount(self.set_index, stack.sum(dim=(0, 2)).cpu().numpy()), 1e-6)
            for stack in (self.data, self._predict_nodes())
        )
        self.set_values(log_gain=self.get_value("log_gain") + np.log(measured / predicted) / gamma)
        return float(self._compute_loss())

    def scan_focus(self) -> None:
        """Initialize the wavefront by a grid search over the residual defocus, which L-BFGS alone does not find."""
        candidates, side = [], WAVEFRONT_DEGREE + 1
        for defocus in np.linspace(-5, 5, 11):
            wavefront = -np.pad(self.encoder.correction_rad, (0, side))[:side, :side]
            wavefront[[0, 2], [2, 0]] += defocus
            self.set_values(wavefront=wavefront.ravel())
            candidates.append((self.fit_gains(), wavefront.ravel()))
        self.set_values(wavefront=min(candidates, key=lambda candidate: candidate[0])[1])
        self.fit_gains()

    def absorb_warp(self) -> None:
        """Move the fitted warp, which is modelled to first order, into `px_per_cycle`, where it is exact."""
        transform = np.eye(2) + self.get_value("warp") * self.encoder.spot_px / (self.encoder.roi_px / 2)
        self.encoder = replace(self.encoder, px_per_cycle=transform @ self.encoder.px_per_cycle)
        self.set_values(warp=0.0)
        self._update_pupil_grid()

    def fit_fringes(self) -> None:
        """Estimate the pixel gain that the polynomial cannot represent, from its spectral peaks above the noise."""
        predicted = self._predict_images()
        energy = (predicted**2).sum(axis=0)
        gain_error = (predicted * (self.images - predicted)).sum(axis=0) / (energy + 0.05 * energy.mean())
        spectrum = np.fft.fft2(gain_error)
        power = ndimage.gaussian_filter(np.abs(spectrum) ** 2, 0.7, mode="wrap")
        wiener_filter = np.clip(1 - 3 * np.median(power) / (power + 1e-20), 0, 1)
        self.fringes = np.clip(1 + np.fft.ifft2(spectrum * wiener_filter).real, 0.2, 5).astype(np.float32)
        self._update_noise()
        self._update_data()

    @torch.no_grad()
    def create_twin(self) -> ApertureTwin:
        """Return the twin of the current parameters, with the gain of the last frame set."""
        self._update_noise()
        gain = np.exp(self.get_value("log_gain")[-1] + self.get_value("log_power")[self.in_last_set].mean())
        counts = self._apply_response(self.to_tensor(_TABLE_INTENSITY), self.dark_level[-1]).cpu().numpy()
        log_efficiency, background = (self.image_grid.upsample_values(m.cpu().numpy()) for m in self._evaluate_maps())
        camera = CameraModel(
            intensity=_TABLE_INTENSITY,
            counts=counts.astype(float) * self.full_scale + 1e-6 * np.arange(len(counts)),
            gain_map=np.exp(log_efficiency) * self.fringes,
            background=background * np.float32(self.full_scale),
            blur_px=float(abs(self.get_value("blur")) * self.encoder.spot_px),
            gamma=float(np.exp(self.get_value("log_gamma"))),
            pedestal=float(self.get_value("pedestal")),
            dark_variance=self.dark_variance * self.full_scale**2,
            shot_variance=self.shot_variance * self.full_scale,
        )
        amplitude = np.sqrt(gain).astype(np.float32)
        return ApertureTwin(
            beam_modes=self._compute_beam_modes().cpu().numpy() * amplitude,
            wavefront_rad=self.get_value("wavefront"),
            stray_field=torch.view_as_complex(self["stray"]).cpu().numpy() * amplitude,
            camera=camera,
            jitter_px=float(self.get_value("pointing").std(axis=0).mean() * self.encoder.spot_px),
            power_noise=float(self.get_value("log_power").std()),
        )

    def _create_specs(self) -> dict[str, _ParameterSpec]:
        frame_count, node_count, mode_count = len(self.images), len(self.unit_nodes), self.mode_count
        mode_order = np.hypot(*np.indices((mode_count, mode_count)))[..., None]
        return {
            "wavefront": _ParameterSpec(((WAVEFRONT_DEGREE + 1) ** 2,), 2.0, 3.0),
            "beam": _ParameterSpec((mode_count, mode_count, 2), 1.0, 0.5 / (1 + mode_order) ** 1.6),
            "stray": _ParameterSpec((node_count, node_count, 2), 0.06 * node_count, 0.002),
            "log_gain": _ParameterSpec((len(self.frame_sets),), 2.0, 10.0),
            "log_power": _ParameterSpec((frame_count,), 1.5 * np.sqrt(frame_count), 0.03),
            "pointing": _ParameterSpec((frame_count, 2), 0.5 * np.sqrt(frame_count), 0.03),  # in spot widths
            "warp": _ParameterSpec((2, 2), 0.5, 1.0),  # in spot widths at the ROI's edge
            "efficiency": _ParameterSpec(((_MAP_DEGREE + 1) ** 2,), 4.0, 0.05),
            "background": _ParameterSpec(((_MAP_DEGREE + 1) ** 2,), 0.03, 0.01),
            "log_gamma": _ParameterSpec((), 1.0, 0.3),
            "pedestal": _ParameterSpec((), 0.3, 0.1),
            "blur": _ParameterSpec((), 0.3, 0.3),  # in spot widths
        }

    def _update_data(self) -> None:
        data = self.image_grid.downsample_pixels(self.images / self.fringes).transpose(1, 0, 2)
        signal = np.maximum(data, 0) + 0.02
        variance = (self.dark_variance + self.shot_variance * signal) / self.image_grid.area_px[:, None]
        # The second term is a model error of about 1%, which limits the weights of a low-noise camera.
        self.data, self.weight = self.to_tensor(data), self.to_tensor(1 / np.sqrt(variance + 0.01**2 * 0.1 * signal))

    def _update_pupil_grid(self) -> None:
        grid = PupilGrid.from_encoder(self.encoder, 7)
        phasors = []
        for frames in self.frame_sets:
            cycles = frames.encoder.grid_cycles - frames.encoder.carrier_xy
            waves = np.exp(2j * np.pi * grid.panel_xy @ cycles.T).reshape(-1, len(cycles))
            phase = np.angle(frames.f.reshape(len(frames), -1) @ waves.T).reshape(-1, *grid.area_fraction.shape)
            phasors.append(np.exp(1j * (phase + evaluate_correction(frames.encoder, grid.panel_xy)).astype(np.float32)))
        self.phasor = self.to_tensor(np.ascontiguousarray(np.concatenate(phasors).transpose(1, 0, 2)))
        unit_xy = grid.panel_xy / (self.encoder.aperture.width / 2)
        along_y, along_x, polynomials = map(self.to_tensor, compute_pupil_bases(unit_xy, self.mode_count))
        self.pupil_bases = along_y, along_x, polynomials
        self.area_fraction = self.to_tensor(grid.area_fraction)
        along_v, along_u = grid.compute_plane_waves(self.image_grid.offsets_px)
        self.lens_y, self.lens_x = self.to_tensor(along_v.conj().T.copy()), self.to_tensor(along_u.conj())

    def _create_flat_beam(self) -> np.ndarray:
        modes = np.zeros((self.mode_count, self.mode_count, 2), np.float32)
        modes[0, 0, 0] = 0.8
        return modes

    def _compute_beam_modes(self) -> torch.Tensor:
        return torch.view_as_complex(self["beam"] + self.to_tensor(self._create_flat_beam()))

    def _evaluate_maps(self) -> list[torch.Tensor]:
        """Return the log efficiency and the background on the image grid, without their constant terms."""
        return [self.map_basis[..., 1:] @ self[name][1:] for name in ("efficiency", "background")]

    def _apply_response(self, intensity: torch.Tensor, dark_level: torch.Tensor) -> torch.Tensor:
        """Return counts in full scales. Gamma applies to ambient light too, and raw values are clipped at zero."""
        black_level = self["background"][0]
        gamma, pedestal = self["log_gamma"].exp(), self["pedestal"] ** 2 + 1e-4
        counts = torch.exp(gamma * torch.log(intensity.clamp(min=0) + pedestal)) - pedestal**gamma + black_level
        return torch.nn.functional.softplus(counts + dark_level, beta=1 / self.softplus_width) - dark_level

    def _predict_nodes(self) -> torch.Tensor:
        """Return the counts (nodes, frames, nodes), in full scales."""
        pupil = compute_pupil_field(self.pupil_bases, self._compute_beam_modes(), self["wavefront"])
        pupil, spot_px = pupil * self.area_fraction, self.encoder.spot_px
        blur = self.blur_basis.T * torch.exp(-self.blur_decay * (self["blur"] * spot_px) ** 2) @ self.blur_basis
        propagator = AperturePropagator(
            pupil=pupil[:, None],
            lens_y=self.lens_y,
            lens_x=self.lens_x,
            stray_field=torch.view_as_complex(self["stray"])[:, None],
            blur=blur,
        )
        intensity = propagator.compute_blurred_intensity(propagator.compute_far_field(self.phasor))
        # The pointing and the residual error of the geometry are small, so a first-order expansion suffices.
        slope_y, slope_x = torch.gradient(intensity, spacing=self.image_grid.spacing_px / spot_px, dim=(0, 2))
        unit, warp, pointing = self.to_tensor(self.unit_nodes), self["warp"], self["pointing"]
        shift_x, shift_y = (warp[i, 0] * unit + warp[i, 1] * unit[:, None, None] + pointing[:, i, None] for i in (0, 1))
        gain = torch.exp(self["log_gain"][self.set_index] + self["log_power"])[:, None]
        counts = self._apply_response((intensity - shift_x * slope_x - shift_y * slope_y) * gain, self.dark_level)
        log_efficiency, background = self._evaluate_maps()
        return counts * log_efficiency.exp()[:, None] + background[:, None]

    @torch.no_grad()
    def _predict_images(self) -> np.ndarray:
        return self.image_grid.upsample_values(self._predict_nodes().cpu().numpy().transpose(1, 0, 2))

    def _compute_loss(self) -> torch.Tensor:
        residual = (self._predict_nodes() - self.data) * self.weight
        prior = sum(
            (((self.variables[name] - self.prior_means[name]) / width) ** 2).sum()
            for name, width in self.prior_widths.items()
        )
        return ((residual**2).sum() + prior) / ((self.data * self.weight) ** 2).sum()

    def _update_noise(self) -> None:
        """Estimate the noise from the residuals: in the images themselves, narrow spots and fringes inflate it."""
        predicted = self._predict_images() * self.fringes
        self.dark_variance, self.shot_variance = self._estimate_noise(self.images - predicted, predicted)

    def _estimate_noise(self, residuals: np.ndarray, predicted: np.ndarray | None = None) -> tuple[float, float]:
        """Return (a, b) of the pixel variance a + b × signal, in full scales, from the last frame set.

        Given the `predicted` images, it excludes the pixels' gain variation, which is common to all frames.
        """
        dark_variance = (self.frame_sets[-1].readout.dark_noise_counts / self.full_scale) ** 2
        high_passed = np.diff(np.diff(residuals[self.in_last_set], 2, axis=1), 2, axis=2) / 6
        variance = float(np.mean(high_passed**2))
        if predicted is not None:
            signal = predicted[self.in_last_set, 1:-1, 1:-1].astype(float)
            covariance, weight = (np.sum(x.sum(axis=0) ** 2) - np.sum(x**2) for x in (high_passed * signal, signal**2))
            variance -= float(np.clip(covariance / (weight + 1e-30) * np.mean(signal**2), 0, 0.9 * variance))
        mean_signal = max(float(self.images[self.in_last_set, 1:-1, 1:-1].mean()), 1e-4)
        return min(dark_variance, variance), max(variance - dark_variance, 0) / mean_signal


def fit_twin(
    frame_sets: Sequence[FrameSet],
    on_step: Callable[[], None],
    initial_fit: ApertureTwinFit | None = None,
    step_count: int = 300,
) -> ApertureTwinFit:
    """Fit a twin.

    Args:
        frame_sets: Frames with one aperture and one ROI.
        on_step: Called at every evaluation of the loss.
        initial_fit: The starting point. Without one, the fit begins with a search over defocus.
        step_count: The number of L-BFGS iterations of the last stage.
    """
    px_per_cycle = initial_fit.px_per_cycle if initial_fit else frame_sets[-1].encoder.px_per_cycle
    initial_twin = initial_fit.twin if initial_fit else None
    model = _TwinFitModel(_drop_saturated_frames(frame_sets), px_per_cycle, initial_twin, anchor_priors=False)
    if initial_fit:
        model.fit_gains()
    else:
        model.scan_focus()
        model.minimize_loss(30, on_step, _COARSE_PARAMETERS)
    model.minimize_loss(step_count // 2, on_step, model.specs.keys() - {"stray"})
    model.absorb_warp()
    model.fit_fringes()
    model.minimize_loss(step_count, on_step, model.specs.keys() - {"warp"})
    return ApertureTwinFit(model.create_twin(), model.encoder.px_per_cycle)


def update_twin(frame_sets: Sequence[FrameSet], on_step: Callable[[], None], previous: ApertureTwin) -> ApertureTwin:
    """Fit a few frames as `fit_twin` does. Parameters that they do not constrain keep their `previous` values."""
    px_per_cycle = frame_sets[-1].encoder.px_per_cycle
    model = _TwinFitModel(_drop_saturated_frames(frame_sets), px_per_cycle, previous, anchor_priors=True)
    model.fit_gains()
    model.minimize_loss(30, on_step, _COARSE_PARAMETERS)
    model.minimize_loss(150, on_step, model.specs.keys() - {"warp"})
    return model.create_twin()


def _drop_saturated_frames(frame_sets: Sequence[FrameSet]) -> list[FrameSet]:
    unsaturated = [frames.select_unsaturated() for frames in frame_sets]
    usable_count, total_count = len(unsaturated[-1]), len(frame_sets[-1])
    if usable_count < total_count / 2:
        raise OpticalSignalError(
            f"{total_count - usable_count} of {total_count} frames for the twin are saturated; the limit is half. "
            "Check that the laser power is stable, and try again."
        )
    return [frames for frames in unsaturated if len(frames)]
