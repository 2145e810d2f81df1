"""The operations of `FrameOperator` in torch, with all frames in one batch. On a CPU they are slower than numpy's."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from holo_lab.models.ptychography.forward_model import INTENSITY_EPSILON, MicroscopeGradients, MicroscopeModel
from holo_lab.models.ptychography.solvers.frame_operator import FrameOperator
from holo_lab.models.whole_panel.array_backend import ArrayBackend

_PROJECTION_BATCH_COUNT, _MIN_PROJECTION_BATCH_SIZE = 12, 4
"""A pass of projections takes the frames in up to this many batches, because each kernel launch has a fixed cost."""


class _DeviceOptics(NamedTuple):
    """A model's sources. Spectra are padded by the pupil's width on each side, so that they contain every window."""

    window_indices: torch.Tensor
    """(sources, width, width) indices into the flattened padded spectrum."""
    pupils: torch.Tensor
    """(sources, width, width) as `MicroscopeModel.shifted_pupils`."""
    frame_indices: torch.Tensor
    """(sources,) as `MicroscopeModel.source_frame_index`."""


class _DeviceFrames(NamedTuple):
    """A model's frames. Each field has them along its first axis."""

    measured: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor
    """The intensity of the background and of stray light."""


def _scatter_add(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Add the complex `values` to the flattened `target` at `indices`, in place, and return `target`."""
    torch.view_as_real(target).view(-1, 2).index_add_(0, indices.view(-1), torch.view_as_real(values).view(-1, 2))
    return target


class TorchFrameOperator(FrameOperator):
    """A `FrameOperator` on the torch `backend`, for a `MicroscopeModel` that is not of a subclass."""

    fft = torch.fft

    def __init__(self, measured: np.ndarray, backend: ArrayBackend) -> None:
        super().__init__(measured)
        self.backend = backend
        self._constants: dict[str, tuple[np.ndarray, torch.Tensor]] = {}
        self._optics: tuple[MicroscopeModel, _DeviceOptics, torch.Tensor, torch.Tensor] | None = None

    def _to_index(self, indices: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(indices, dtype=torch.int64, device=self.backend.device)

    def _get_constant(self, name: str, array: np.ndarray) -> torch.Tensor:
        """Return `array` on the device. It is copied only if it is not the last one of this `name`."""
        if name not in self._constants or self._constants[name][0] is not array:
            self._constants[name] = array, self.backend.to_device(array)
        return self._constants[name][1]

    def _get_optics(self, microscope: MicroscopeModel) -> tuple[_DeviceOptics, torch.Tensor, torch.Tensor]:
        """Return the sources, the interpolation weights and their basis, cached while the optics are fixed."""
        if self._optics and self._optics[0].window_centres is microscope.window_centres:
            return self._optics[1:]
        width, padded_px = len(microscope.pupil), microscope.object_px + 2 * len(microscope.pupil)
        corners = np.clip(microscope.window_corners + width, 0, padded_px - width) @ [padded_px, 1]
        first_indices, frame_indices = self._to_index(np.stack([corners, microscope.source_frame_index]))
        steps = torch.arange(width, device=self.backend.device)
        indices = first_indices[:, None, None] + (steps[:, None] * padded_px + steps)
        padded = functional.pad(self.backend.to_device(microscope.scaled_pupils), (2,) * 4)
        basis = torch.view_as_real(padded.unfold(1, width, 1).unfold(2, width, 1)).reshape(-1, 2 * width**2)
        weights = self.backend.to_device(microscope.compute_interpolation_weights())
        pupils = torch.view_as_complex((weights @ basis).view(-1, width, width, 2))
        self._optics = microscope, _DeviceOptics(indices, pupils, frame_indices), weights, basis
        return self._optics[1:]

    def _get_frames(self, microscope: MicroscopeModel) -> _DeviceFrames:
        measured = self._get_constant("measured", self.get_measured(microscope))
        columns = np.column_stack([microscope.gain, microscope.background + INTENSITY_EPSILON, microscope.stray_light])
        values = self.backend.to_device(columns)
        offset = values[:, 1, None, None]
        if microscope.stray_light.any():
            offset = offset + (values[:, 2:] @ self._get_constant("stray", microscope.stray_patterns)).view_as(measured)
        return _DeviceFrames(measured, values[:, 0, None, None], offset)

    def _predict_amplitudes(
        self, microscope: MicroscopeModel, waves: torch.Tensor, frame_indices: torch.Tensor, frames: _DeviceFrames
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the sources' fields, and the frames' intensities times their gains, and their amplitudes."""
        fields = torch.fft.ifft2(waves, (microscope.grid_px,) * 2, norm="forward")
        fields = fields[:, : microscope.frame_px, : microscope.frame_px]
        intensity = fields.abs().square_()
        if len(intensity) > len(frames.measured):
            intensity = torch.zeros_like(frames.measured).index_add_(0, frame_indices, intensity)
        intensity = microscope.blur.average_over_pixel(intensity) * frames.gain
        return fields, intensity, (intensity + frames.offset).sqrt_()

    def _propagate_to_pupil(
        self, microscope: MicroscopeModel, fields: torch.Tensor, factor: torch.Tensor, frame_indices: torch.Tensor
    ) -> torch.Tensor:
        fields = fields * (factor[frame_indices] if len(fields) > len(factor) else factor)
        waves = torch.fft.fft2(fields, (microscope.grid_px,) * 2, norm="forward")
        return waves[:, : len(microscope.pupil), : len(microscope.pupil)]

    def _sum_windows(self, microscope: MicroscopeModel, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Return the padded spectrum that is the sum of the real windows `values`."""
        padded_px = microscope.object_px + 2 * len(microscope.pupil)
        return values.new_zeros(padded_px**2).index_add_(0, indices.view(-1), values.view(-1)).view(padded_px, -1)

    def to_spectrum(self, sample: torch.Tensor) -> torch.Tensor:
        """Return the centred spectrum of `sample`."""
        return torch.fft.fftshift(torch.fft.fft2(sample, norm="forward"))

    def to_sample(self, spectrum: torch.Tensor) -> torch.Tensor:
        """Invert `to_spectrum`."""
        return torch.fft.ifft2(torch.fft.ifftshift(spectrum), norm="forward")

    def compute_coverage(self, microscope: MicroscopeModel, weights: np.ndarray) -> torch.Tensor:
        """Return `MicroscopeModel.compute_coverage` for `weights` (frames,)."""
        optics, width = self._get_optics(microscope)[0], len(microscope.pupil)
        source_weights = (weights * microscope.gain)[microscope.source_frame_index] * microscope.source_powers
        power = self.backend.to_device(source_weights)[:, None, None] * self.backend.to_device(
            abs(microscope.pupil) ** 2
        )
        return self._sum_windows(microscope, optics.window_indices, power)[width:-width, width:-width]

    def compute_loss(
        self, microscope: MicroscopeModel, spectrum: torch.Tensor, weights: np.ndarray, include_optics: bool
    ) -> tuple[np.ndarray, MicroscopeGradients]:
        """Return the frame errors and the gradients, as `compute_amplitude_loss` does."""
        (optics, interpolation, basis), frames = self._get_optics(microscope), self._get_frames(microscope)
        width, blur, to_numpy = len(microscope.pupil), microscope.blur, self.backend.to_numpy
        padded = functional.pad(spectrum, (width,) * 4)
        windows = padded.take(optics.window_indices)
        fields, intensity, amplitudes = self._predict_amplitudes(
            microscope, windows * optics.pupils, optics.frame_indices, frames
        )
        difference = amplitudes - frames.measured
        gradient = difference / amplitudes * self._get_constant("weights", weights)[:, None, None]
        factor = blur.average_over_pixel(gradient * frames.gain)
        waves = self._propagate_to_pupil(microscope, fields, factor, optics.frame_indices)
        spectrum_gradient = _scatter_add(torch.zeros_like(padded), optics.window_indices, waves * optics.pupils.conj())
        sums = torch.stack([image.sum((1, 2)) for image in (difference.square_(), gradient * intensity, gradient)])
        if microscope.stray_light.any():
            sums = torch.cat([sums, self._get_constant("stray", microscope.stray_patterns) @ gradient.flatten(1).T])
        values, scale = to_numpy(sums), 0.5 / microscope.grid_px**2
        has_pixel_gradient = include_optics and blur.pixel_width
        pixel_gradient = float(blur.differentiate_pixel_width(gradient, intensity)) if has_pixel_gradient else 0.0
        errors = 2 * scale * values[0].astype(float)
        gradients = MicroscopeGradients(
            spectrum=spectrum_gradient[width:-width, width:-width],
            log_gain=scale * values[1],
            background=scale * values[2],
            stray_light=scale * values[3:].T if len(values) > 3 else np.zeros_like(microscope.stray_light),
            pupil=np.zeros_like(microscope.pupil),
            window_centres=np.zeros_like(microscope.scan.positions_m),
            blur_widths=np.array([0, 0, scale * pixel_gradient]),
        )
        if not include_optics:
            return errors, gradients
        rows = torch.view_as_real(waves * windows.conj()).reshape(len(waves), -1)
        shifted_gradients = torch.view_as_complex((interpolation.T @ rows).view(-1, 2))
        pupil_gradients = shifted_gradients.new_zeros(len(microscope.scaled_pupils), width + 4, width + 4)
        indices = torch.arange(pupil_gradients.numel(), device=self.backend.device).view(pupil_gradients.shape)
        _scatter_add(pupil_gradients, indices.unfold(1, width, 1).unfold(2, width, 1).contiguous(), shifted_gradients)
        return errors, microscope.add_optics_gradients(
            gradients, to_numpy(pupil_gradients)[:, 2:-2, 2:-2], to_numpy(rows @ basis.T)
        )

    def project_frames(
        self, microscope: MicroscopeModel, spectrum: np.ndarray, order: np.ndarray, steps: tuple[float, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the complex object and its frame errors after projections, averaged within each batch of frames."""
        optics, frames, width = self._get_optics(microscope)[0], self._get_frames(microscope), len(microscope.pupil)
        padded = functional.pad(self.backend.to_device(spectrum), (width,) * 4)
        batch_size = max(_MIN_PROJECTION_BATCH_SIZE, -(-len(order) // _PROJECTION_BATCH_COUNT))
        max_power, batches = float(np.abs(microscope.pupil).max()) ** 2, []
        for start in range(0, len(order), batch_size):
            batch = np.sort(order[start : start + batch_size])
            sources = np.flatnonzero(np.isin(microscope.source_frame_index, batch))
            indices = np.concatenate([batch, sources, np.searchsorted(batch, microscope.source_frame_index[sources])])
            frame_rows, source_rows, frame_indices = self._to_index(indices).split([len(batch), *[len(sources)] * 2])
            window_indices, pupils = optics.window_indices[source_rows], optics.pupils[source_rows]
            coverage = self._sum_windows(microscope, window_indices, pupils.abs().square_()).clamp_(min=max_power)
            batch_frames = _DeviceFrames(*(values[frame_rows] for values in frames))
            batches.append((_DeviceOptics(window_indices, pupils, frame_indices), batch_frames, coverage))
        for step in steps:
            for (window_indices, pupils, frame_indices), batch_frames, coverage in batches:
                waves = padded.take(window_indices) * pupils
                fields, _, amplitudes = self._predict_amplitudes(microscope, waves, frame_indices, batch_frames)
                waves = self._propagate_to_pupil(
                    microscope, fields, batch_frames.measured / amplitudes - 1, frame_indices
                )
                update = _scatter_add(torch.zeros_like(padded), window_indices, waves * pupils.conj())
                padded.add_(update / coverage, alpha=step)
        waves = padded.take(optics.window_indices) * optics.pupils
        amplitudes = self._predict_amplitudes(microscope, waves, optics.frame_indices, frames)[2]
        errors = self.backend.to_numpy((amplitudes - frames.measured).square_().sum((1, 2))).astype(float)
        return self.backend.to_numpy(self.to_sample(padded[width:-width, width:-width])), errors / microscope.grid_px**2
