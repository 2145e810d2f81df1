"""The forward model, and its derivatives with respect to all of its parameters.

    amplitude = √(gain · Σ_sources |F⁻¹[pupil(k) · spectrum(k + shift)]|² + background + stray light)

A source is a coherent plane wave: an LED, or a quarter of an extended one. The sum is averaged over a pixel's area.

A window is extracted at the nearest integer pixel, and the pupil is shifted by the remainder. The unscattered light
thus stays one sharp peak, as in a microscope. Spectra and pupils are centred; a flat object of 1 gives frames of 1.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.ptychography.blur import QUADRATURE_NODES, IncoherentBlur
from holo_lab.models.ptychography.geometry import ScanGeometry

INTENSITY_EPSILON = np.float32(1e-12)
_INTERPOLATION_TAPS = np.arange(-2, 3)
_CHUNK_PIXEL_COUNT = 2**17
"""Frames are processed in chunks that fit in the CPU cache."""


def to_spectrum(sample: np.ndarray) -> np.ndarray:
    """Return the centred complex64 spectrum of `sample`, whose zero frequency is the sample's mean."""
    return fft.fftshift(fft.fft2(sample.astype(np.complex64, copy=False), norm="forward"))


def to_sample(spectrum: np.ndarray) -> np.ndarray:
    """Invert `to_spectrum`."""
    return fft.ifft2(fft.ifftshift(spectrum), norm="forward", overwrite_x=True)


def crop_or_pad_centred(array: np.ndarray, size: int) -> np.ndarray:
    """Return the centred square `array`, cropped or zero-padded to (size, size)."""
    before = size // 2 - len(array) // 2
    if size <= len(array):
        return array[-before : size - before, -before : size - before]
    return np.pad(array, (before, size - len(array) - before))


def _evaluate_cubic_kernel(distance: np.ndarray) -> np.ndarray:
    """Evaluate Keys' cubic interpolation kernel."""
    d = np.abs(distance)
    return np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, np.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))


def _compute_scaling_matrix(width: int, factor: float) -> np.ndarray:
    """Return the (width, width) matrix that magnifies a centred vector by `factor`."""
    axis = np.arange(width) - width // 2
    return _evaluate_cubic_kernel(axis[:, None] / factor - axis).astype(np.complex64)


def _transform_in_place(transform: Callable[..., np.ndarray], lines: np.ndarray, axis: int) -> None:
    result = transform(lines, axis=axis, norm="forward", overwrite_x=True)
    if not np.may_share_memory(result, lines):  # scipy may overwrite its input, but does not guarantee it
        lines[...] = result


def _view_as_real_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).view(np.float32)


@dataclass(frozen=True, kw_only=True)
class MicroscopeGradients:
    """The gradients of a real loss. For a complex quantity, the gradient is ∂/∂real + i ∂/∂imaginary."""

    spectrum: ArrayOrTensor
    log_gain: np.ndarray
    background: np.ndarray
    stray_light: np.ndarray
    pupil: np.ndarray
    window_centres: np.ndarray
    """(LEDs, 2) of `ScanGeometry.window_centres`."""
    blur_widths: np.ndarray


@dataclass(frozen=True, kw_only=True, repr=False)
class MicroscopeModel:
    """The illumination, pupil and detector that map an object to square frames of `frame_px` pixels.

    In the methods, `frames` and `sources` are slices of frame indices and of source indices.
    """

    scan: ScanGeometry
    frame_px: int
    grid_px: int
    """The model's field of view, in frame pixels. Any excess over `frame_px` is an unobserved margin; without a
    margin, the field is periodic."""
    upsampling: int
    """Object pixels per frame pixel."""
    pupil: np.ndarray
    """(width, width), in steps of 1 / `grid_px` cycles per pixel, and cropped to its support."""
    gain: np.ndarray
    """(frames,) intensity factors."""
    background: np.ndarray
    """(frames,) constant intensities."""
    stray_light: np.ndarray
    """(frames, patterns) the intensity of each of `stray_patterns` in each frame."""
    stray_patterns: np.ndarray
    """(patterns, frame_px²) images of light that passes through the sample without interfering. There may be none."""
    frame_indices: np.ndarray
    """(frames,) the index of each frame in the dataset."""
    blur: IncoherentBlur = field(default_factory=IncoherentBlur)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(frame_px={self.frame_px}, grid_px={self.grid_px}, upsampling={self.upsampling}, "
            f"scan={self.scan!r})"
        )

    @classmethod
    def create_ideal(
        cls, scan: ScanGeometry, frame_px: int, with_margin: bool = False, upsampling: int | None = None
    ) -> "MicroscopeModel":
        """Return a model with a clear pupil, unit gain and no background. `upsampling` defaults to the scan's."""
        margin_px = max(12, round(3 / scan.pupil_radius))
        grid_px = fft.next_fast_len(frame_px + margin_px, real=True) if with_margin else frame_px
        radius_px = scan.pupil_radius * grid_px
        width = min(grid_px, 2 * int(1.03 * radius_px + 4))
        axis = np.arange(width) - width // 2
        return cls(
            scan=scan,
            frame_px=frame_px,
            grid_px=grid_px,
            upsampling=upsampling or scan.upsampling,
            pupil=(np.hypot(axis[:, None], axis) <= radius_px + 1e-6).astype(np.complex64),
            gain=np.ones(scan.frame_count, np.float32),
            background=np.zeros(scan.frame_count, np.float32),
            stray_light=np.zeros((scan.frame_count, 0), np.float32),
            stray_patterns=np.zeros((0, frame_px**2), np.float32),
            frame_indices=np.arange(scan.frame_count),
        )

    def select_frames(self, indices: np.ndarray) -> "MicroscopeModel":
        """Return the model of the frames `indices`, which must ascend."""
        return replace(
            self,
            scan=self.scan.select_frames(indices),
            gain=self.gain[indices],
            background=self.background[indices],
            stray_light=self.stray_light[indices],
            frame_indices=self.frame_indices[indices],
        )

    def with_scan(self, scan: ScanGeometry) -> "MicroscopeModel":
        """Return the same optics under the LEDs of `scan`, with unit gain and no background."""
        scan = replace(scan, na=self.scan.na)
        return replace(
            self,
            scan=scan,
            upsampling=max(self.upsampling, scan.upsampling),
            gain=np.ones(scan.frame_count, np.float32),
            background=np.zeros(scan.frame_count, np.float32),
            stray_light=np.zeros((scan.frame_count, len(self.stray_patterns)), np.float32),
            frame_indices=np.arange(scan.frame_count),
        )

    def with_detector(self, gain: np.ndarray, background: np.ndarray, stray_light: np.ndarray) -> "MicroscopeModel":
        """Return the same optics, and their cached arrays, with these attributes replaced."""
        model = copy(self)
        for name, value in (("gain", gain), ("background", background), ("stray_light", stray_light)):
            vars(model)[name] = value.astype(np.float32)
        return model

    @property
    def object_px(self) -> int:
        """The width of the object and of its spectrum, including the margin."""
        return self.grid_px * self.upsampling

    @cached_property
    def pupil_yx(self) -> np.ndarray:
        """(2, width, width) the coordinates of the pupil's pixels, in pupil radii."""
        width = len(self.pupil)
        return (np.indices((width, width)) - width // 2) / (self.scan.pupil_radius * self.grid_px)

    @cached_property
    def _led_indices_and_nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each source's LED (sources,), and its row (sources, 3) of `QUADRATURE_NODES`, or zeros for a point LED."""
        is_extended = np.isin(self.frame_indices, self.blur.extended_frame_indices)[self.scan.source_frame_index]
        led_indices = np.repeat(np.arange(len(is_extended)), np.where(is_extended, len(QUADRATURE_NODES), 1))
        nodes = QUADRATURE_NODES[np.arange(len(led_indices)) - np.searchsorted(led_indices, led_indices)]
        return led_indices, nodes * is_extended[led_indices, None]

    @property
    def source_led_index(self) -> np.ndarray:
        """(sources,) the index of each source's LED in `scan`."""
        return self._led_indices_and_nodes[0]

    @cached_property
    def source_frame_index(self) -> np.ndarray:
        """(sources,) the frame that each source illuminates, in ascending order."""
        return self.scan.source_frame_index[self.source_led_index]

    @cached_property
    def source_powers(self) -> np.ndarray:
        """(sources,) each source's fraction of its LED's power."""
        return 1 / np.bincount(self.source_led_index)[self.source_led_index]

    @cached_property
    def window_centres(self) -> np.ndarray:
        """(sources, 2) the centre of each source's window, in cycles per pixel."""
        led_indices, nodes = self._led_indices_and_nodes
        centres = self.scan.window_centres[led_indices] * (1 + self.blur.bandwidth_rms * nodes[:, 2:])
        return centres + self.blur.led_rms * nodes[:, :2]

    @cached_property
    def subpixel_offsets(self) -> np.ndarray:
        """(sources, 2) the offset of each window's centre from the nearest integer pixel."""
        shifts = self.window_centres * self.grid_px
        return shifts - np.rint(shifts)

    @property
    def window_corners(self) -> np.ndarray:
        """(sources, 2) the index in the spectrum of each window's first pixel. It may lie outside the spectrum."""
        return np.rint(self.window_centres * self.grid_px).astype(int) + self.object_px // 2 - len(self.pupil) // 2

    @cached_property
    def window_slices(self) -> list[tuple[tuple[slice, slice], tuple[slice, slice]]]:
        """For each source: its window's slices of the spectrum, and the corresponding slices of the pupil."""
        width, corner = len(self.pupil), self.window_corners
        low, high = np.clip(corner, 0, self.object_px), np.clip(corner + width, 0, self.object_px)
        return [
            ((slice(top, bottom), slice(left, right)), (slice(top - y, bottom - y), slice(left - x, right - x)))
            for top, left, bottom, right, y, x in np.hstack([low, high, corner]).tolist()
        ]

    def _compute_scaling_matrices(self, bandwidth_rms: float) -> np.ndarray:
        """Return (2, width, width): the pupil's magnification at the lower wavenumber and at the higher one."""
        return np.array([_compute_scaling_matrix(len(self.pupil), 1 + sign * bandwidth_rms) for sign in (-1, 1)])

    @cached_property
    def scaled_pupils(self) -> np.ndarray:
        """(1 or 3, width, width) the pupil, and with a bandwidth also those of the lower and the higher wavenumber."""
        pupils = self.pupil.astype(np.complex64)[None]
        if not self.blur.bandwidth_rms:
            return pupils
        matrices = self._compute_scaling_matrices(self.blur.bandwidth_rms)
        return np.concatenate([pupils, matrices @ pupils @ matrices.mT])

    @cached_property
    def interpolation_basis(self) -> np.ndarray:
        """Each of `scaled_pupils` at each integer shift that the interpolation uses, as real rows."""
        shifted = sliding_window_view(np.pad(self.scaled_pupils, ((0, 0), (2, 2), (2, 2))), self.pupil.shape, (1, 2))
        return _view_as_real_rows(np.ascontiguousarray(shifted).reshape(-1, self.pupil.size))

    def compute_interpolation_weights(self, offset_px: tuple[float, float] = (0, 0)) -> np.ndarray:
        """Return (sources, shifts): the weights of `interpolation_basis`, with every window moved by `offset_px`."""
        taps = _evaluate_cubic_kernel((self.subpixel_offsets + offset_px)[..., None] + _INTERPOLATION_TAPS)
        amplitudes = np.sqrt(self.source_powers)[:, None]
        if self.blur.bandwidth_rms:
            amplitudes = amplitudes * (np.sign(self._led_indices_and_nodes[1][:, 2:]) == [0, -1, 1])
        return np.einsum("sp,sy,sx->spyx", amplitudes, taps[:, 0], taps[:, 1]).reshape(len(taps), -1)

    @cached_property
    def shifted_pupils(self) -> np.ndarray:
        """(sources, width, width) the pupil, shifted by each source's subpixel offset."""
        rows = self.compute_interpolation_weights().astype(np.float32) @ self.interpolation_basis
        return rows.view(np.complex64).reshape(-1, *self.pupil.shape)

    @cached_property
    def first_source_indices(self) -> np.ndarray:
        """(frames + 1,): frame j is illuminated by the sources from entry j up to entry j + 1."""
        return np.searchsorted(self.source_frame_index, np.arange(self.scan.frame_count + 1))

    def iter_chunks(self) -> Iterator[tuple[slice, slice]]:
        """Yield (frames, sources) for chunks that together cover the scan."""
        frame_count, first_sources = self.scan.frame_count, self.first_source_indices
        step = max(1, _CHUNK_PIXEL_COUNT * frame_count // (self.grid_px**2 * first_sources[-1]))
        for start in range(0, frame_count, step):
            stop = min(start + step, frame_count)
            yield slice(start, stop), slice(first_sources[start], first_sources[stop])

    def extract_windows(self, spectrum: np.ndarray, sources: slice) -> np.ndarray:
        """Return the windows (sources, width, width) of `spectrum`."""
        slices = self.window_slices[sources]
        windows = np.zeros((len(slices), *self.pupil.shape), np.complex64)
        for window, (spectrum_slices, pupil_slices) in zip(windows, slices, strict=True):
            window[pupil_slices] = spectrum[spectrum_slices]
        return windows

    def add_windows(self, spectrum: np.ndarray, windows: np.ndarray, sources: slice) -> None:
        """Apply the adjoint of `extract_windows` to `windows`, and add the result to `spectrum` in place."""
        for window, (spectrum_slices, pupil_slices) in zip(windows, self.window_slices[sources], strict=True):
            spectrum[spectrum_slices] += window[pupil_slices]

    def propagate_to_camera(self, waves: np.ndarray) -> np.ndarray:
        """Map exit waves (n, width, width) to fields (n, frame_px, frame_px), up to an unobservable tilt."""
        width, grid = len(self.pupil), np.zeros((len(waves), self.grid_px, self.grid_px), np.complex64)
        grid[:, :width, :width] = waves
        for lines, axis in ((grid[:, :, :width], 1), (grid[:, : self.frame_px], 2)):  # other lines are zero or unused
            _transform_in_place(fft.ifft, lines, axis)
        return grid[:, : self.frame_px, : self.frame_px]

    def propagate_to_pupil(self, fields: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Apply the adjoint of `propagate_to_camera` to `fields` times the real `factor`, and divide by grid_px²."""
        width, grid = len(self.pupil), np.zeros((len(fields), self.grid_px, self.grid_px), np.complex64)
        np.multiply(fields, factor, out=grid[:, : self.frame_px, : self.frame_px])
        for lines, axis in ((grid[:, : self.frame_px], 2), (grid[:, :, :width], 1)):
            _transform_in_place(fft.fft, lines, axis)
        return grid[:, :width, :width]

    def compute_intensity(self, fields: np.ndarray, frames: slice) -> np.ndarray:
        """Return the intensity of `frames` from the `fields` of their sources, before gain and background."""
        intensity = np.abs(fields)
        intensity *= intensity
        first_sources = self.first_source_indices[:-1][frames]
        if len(intensity) > len(first_sources):
            groups = np.split(intensity, first_sources[1:] - first_sources[0])
            intensity = np.array([group.sum(axis=0) for group in groups])
        return self.blur.average_over_pixel(intensity)

    def apply_detector(self, intensity: np.ndarray, frames: slice) -> np.ndarray:
        """Return the amplitudes of `frames`: √(gain · intensity + background + stray light)."""
        total = intensity * self.gain[frames, None, None]
        total += self.background[frames, None, None] + INTENSITY_EPSILON
        if self.stray_light[frames].any():
            total += (self.stray_light[frames] @ self.stray_patterns).reshape(total.shape)
        return np.sqrt(total, out=total)

    def predict_amplitudes(self, spectrum: np.ndarray) -> np.ndarray:
        """Return the amplitudes (frames, frame_px, frame_px) for an object's `spectrum` (object_px, object_px)."""
        return np.concatenate([amplitudes for _, amplitudes in self.iter_amplitudes(spectrum)])

    def iter_amplitudes(self, spectrum: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield (frames, amplitudes) for each chunk of `predict_amplitudes`."""
        for frames, sources in self.iter_chunks():
            fields = self.propagate_to_camera(self.extract_windows(spectrum, sources) * self.shifted_pupils[sources])
            yield frames, self.apply_detector(self.compute_intensity(fields, frames), frames)

    def compute_coverage(self, weights: np.ndarray) -> np.ndarray:
        """Return Σ weight · gain · |pupil|² on the spectrum's grid, for `weights` (frames,).

        This measures how strongly the frames constrain each frequency.
        """
        coverage = np.zeros((self.object_px, self.object_px), np.float32)
        # A subpixel shift is negligible here, so all sources share the unshifted pupil.
        power = np.abs(self.pupil) ** 2
        source_weights = ((weights * self.gain)[self.source_frame_index] * self.source_powers).tolist()
        for weight, (spectrum_slices, pupil_slices) in zip(source_weights, self.window_slices, strict=True):
            coverage[spectrum_slices] += weight * power[pupil_slices]
        return coverage

    def compute_gradients(
        self,
        spectrum: np.ndarray,
        differentiate_loss: Callable[[np.ndarray, slice], np.ndarray],
        include_optics: bool = False,
    ) -> MicroscopeGradients:
        """Back-propagate a loss through the model.

        Args:
            spectrum: The object's spectrum (object_px, object_px).
            differentiate_loss: Maps (amplitudes, frames) to grid_px² times the loss's derivative at those amplitudes.
            include_optics: If False, the gradients of the pupil, the window centres and the blur are zero.
        """
        scan, spectrum_gradient, pixel_gradient = self.scan, np.zeros_like(spectrum), 0.0
        gain_gradient, background_gradient = np.zeros((2, scan.frame_count), np.float32)
        stray_gradient = np.zeros_like(self.stray_light)
        shifted_pupil_gradients = np.empty_like(self.shifted_pupils[: None if include_optics else 0])
        for frames, sources in self.iter_chunks():
            windows, pupils = self.extract_windows(spectrum, sources), self.shifted_pupils[sources]
            fields = self.propagate_to_camera(windows * pupils)
            intensity = self.compute_intensity(fields, frames)
            amplitudes = self.apply_detector(intensity, frames)
            gradient = differentiate_loss(amplitudes, frames) / amplitudes
            rows = gradient.reshape(len(gradient), -1)
            background_gradient[frames] = np.einsum("fp->f", rows)
            if self.stray_light[frames].any():
                stray_gradient[frames] = rows @ self.stray_patterns.T
            gain_gradient[frames] = np.vecdot(rows, intensity.reshape(rows.shape)) * self.gain[frames]
            gradient *= self.gain[frames, None, None]
            if include_optics and self.blur.pixel_width:
                pixel_gradient += self.blur.differentiate_pixel_width(gradient, intensity)
            gradient = self.blur.average_over_pixel(gradient)
            if len(fields) > len(gradient):
                gradient = gradient[self.source_frame_index[sources] - frames.start]
            waves = self.propagate_to_pupil(fields, gradient)
            self.add_windows(spectrum_gradient, waves * pupils.conj(), sources)
            if include_optics:
                np.multiply(waves, windows.conj(), out=shifted_pupil_gradients[sources])
        scale = np.float32(0.5 / self.grid_px**2)
        gradients = MicroscopeGradients(
            spectrum=spectrum_gradient,
            log_gain=gain_gradient * scale,
            background=background_gradient * scale,
            stray_light=stray_gradient * scale,
            pupil=np.zeros_like(self.pupil),
            window_centres=np.zeros_like(scan.positions_m),
            blur_widths=np.array([0, 0, pixel_gradient * scale]),
        )
        if not include_optics:
            return gradients
        rows, width, tap_count = _view_as_real_rows(shifted_pupil_gradients), len(self.pupil), len(_INTERPOLATION_TAPS)
        basis_gradients = (self.compute_interpolation_weights().astype(np.float32).T @ rows).view(np.complex64)
        basis_gradients = basis_gradients.reshape(-1, tap_count, tap_count, width, width)
        padded = np.zeros((len(basis_gradients), width + 4, width + 4), np.complex64)
        for y, x in np.ndindex(tap_count, tap_count):
            padded[:, y : y + width, x : x + width] += basis_gradients[:, y, x]
        return self.add_optics_gradients(gradients, padded[:, 2:-2, 2:-2], rows @ self.interpolation_basis.T)

    def add_optics_gradients(
        self, gradients: MicroscopeGradients, scaled_pupil_gradients: np.ndarray, weight_gradients: np.ndarray
    ) -> MicroscopeGradients:
        """Return `gradients` with those of the pupil, the window centres, and the LEDs' size and bandwidth.

        Args:
            gradients: All other gradients.
            scaled_pupil_gradients: The gradient of `scaled_pupils`.
            weight_gradients: The gradient of `compute_interpolation_weights()`.
        """
        compute_weights, h = self.compute_interpolation_weights, 1e-5
        slopes = [(compute_weights((y, x)) - compute_weights((-y, -x))) / (2 * h) for y, x in ((h, 0), (0, h))]
        source_gradients = np.stack([np.vecdot(weight_gradients, slope) for slope in slopes], axis=1) * self.grid_px
        (led_indices, nodes), bandwidth_rms = self._led_indices_and_nodes, self.blur.bandwidth_rms
        centre_gradient, pupil_gradient = np.zeros_like(self.scan.positions_m), scaled_pupil_gradients[0]
        np.add.at(centre_gradient, led_indices, source_gradients * (1 + bandwidth_rms * nodes[:, 2:]))
        bandwidth_gradient = np.vdot(source_gradients, self.scan.window_centres[led_indices] * nodes[:, 2:])
        if bandwidth_rms:
            matrices, h = self._compute_scaling_matrices(bandwidth_rms), 1e-4
            pupil_gradient = pupil_gradient + (matrices.mT @ scaled_pupil_gradients[1:] @ matrices).sum(axis=0)
            changed = self._compute_scaling_matrices(bandwidth_rms + h)
            change = changed @ self.scaled_pupils[0] @ changed.mT - self.scaled_pupils[1:]
            bandwidth_gradient += np.vdot(scaled_pupil_gradients[1:], change).real / h
        source_widths = np.array([np.vdot(source_gradients, nodes[:, :2]), bandwidth_gradient, 0])
        return replace(
            gradients,
            pupil=pupil_gradient,
            window_centres=centre_gradient,
            blur_widths=gradients.blur_widths + source_widths,
        )
