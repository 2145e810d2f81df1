"""The microscope's free parameters as one real vector, scaled so that the loss has similar curvature along each."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.polynomial import legendre
from scipy import ndimage
from scipy.special import expit, logit

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.ptychography.forward_model import MicroscopeGradients, MicroscopeModel
from holo_lab.models.ptychography.geometry import BRIGHT_FIELD_MAX_RADII, LedArrayPose
from holo_lab.models.ptychography.solvers.loss import compute_frame_errors, sum_squares_per_frame

_MIN_LED_CURVATURE = 0.01
"""Per squared pupil radius. It keeps an LED in position if its frame is too dark to locate it."""


@dataclass(frozen=True, kw_only=True)
class FreeParameters:
    """The parameters of the microscope that a fit may change."""

    phase_order: int = 0
    """The polynomial order of the pupil's phase; 0 fixes it."""
    amplitude_order: int = 0
    """The polynomial order of the pupil's log amplitude; 0 fixes it."""
    pupil_pixels: bool = False
    pose: bool = False
    led_positions: bool = False
    """Each LED's own displacement, in addition to the array's pose."""
    blur: bool = False
    """The LEDs' size and bandwidth, and the pixel's width. A width that is zero stays zero."""
    gain: bool = False
    background: bool = False
    """Each frame's constant background and its stray light."""
    has_fitted_optics: bool = False
    """Whether the optics, although fixed, come from a fit and so are inexact at the pupil's edge."""

    @property
    def includes_optics(self) -> bool:
        """Whether the pupil, the LEDs or the blur are free."""
        return any(
            (self.phase_order, self.amplitude_order, self.pupil_pixels, self.pose, self.led_positions, self.blur)
        )


def compute_pupil_modes(microscope: MicroscopeModel, order: int) -> np.ndarray:
    """Return polynomials (modes, width²) up to `order`, orthonormal on the pupil.

    Piston and tilt are excluded, because they are degenerate with the object's global phase and position.
    """
    return _compute_polynomials(len(microscope.pupil), microscope.scan.pupil_radius * microscope.grid_px, order)


@lru_cache(maxsize=8)
def _compute_polynomials(width: int, radius_px: float, order: int) -> np.ndarray:
    y, x = (np.indices((width, width)).reshape(2, -1) - width // 2) / radius_px
    radius = np.hypot(y, x)
    y, x = (axis / np.maximum(1, radius / 1.03) for axis in (y, x))
    y_terms, x_terms = legendre.legvander(y, order), legendre.legvander(x, order)
    terms = np.stack([y_terms[:, i] * x_terms[:, n - i] for n in range(order + 1) for i in range(n + 1)], axis=1)
    interior = terms[radius <= 1]
    triangular = np.linalg.qr(interior / np.sqrt(len(interior)), mode="r")
    return (terms @ np.linalg.pinv(triangular)).T[3:].astype(np.float32)


def _compute_whitening_matrix(curvature: np.ndarray) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + 1e-6 * eigenvalues.max(initial=0) + 1e-20)


class MicroscopeParameterVector:
    """Maps a real vector of length `size` to a microscope.

    Args:
        microscope: The microscope at the zero vector.
        spectrum: The current estimate of the object's spectrum, which sets the scaling of free optics.
        measured: Amplitudes (frames, frame_px, frame_px).
        weights: (frames,) the weight of each frame in the loss.
        free: The parameters that the vector contains.
    """

    def __init__(
        self,
        microscope: MicroscopeModel,
        spectrum: np.ndarray | None,
        measured: np.ndarray,
        weights: np.ndarray,
        free: FreeParameters,
    ) -> None:
        self._initial, self._free = microscope, free
        visible_fraction = (microscope.frame_px / microscope.grid_px) ** 2
        self._phase_basis = self._amplitude_basis = np.zeros((0, microscope.pupil.size), np.float32)
        self._pixel_scale, self._pose_basis = np.zeros(0, np.float32), np.zeros((4, 0))
        self._led_scale, self._blur_scale = np.zeros((0, 1)), np.zeros(0)
        if free.includes_optics:
            assert spectrum is not None
            self._scale_optics(spectrum, weights * microscope.gain * visible_fraction / 2)
            if free.blur:
                self._blur_scale = _compute_blur_scale(microscope, spectrum, weights)
        mean = np.zeros(len(measured))
        if free.gain or free.background:
            mean = sum_squares_per_frame(measured) / measured[0].size
        mean += 1e-12
        self._gain_scale = (2 / np.sqrt(weights * visible_fraction * mean))[: len(mean) * free.gain]
        self._max_background = estimate_max_background(microscope, measured) if free.background else np.zeros(0)
        count = len(self._max_background)
        self._background_logit = logit(np.clip(microscope.background[:count] / self._max_background, 1e-3, 0.99))
        self._background_scale = (
            4
            * np.sqrt(mean[:count] / (weights[:count] * visible_fraction))
            / np.maximum(self._max_background, 0.3 * mean[:count])
        )
        # Stray light is the square of its variable, and so never negative. A frame that has none keeps none.
        self._stray_root = np.sqrt(microscope.stray_light[:count])
        stray_fraction = np.clip(microscope.stray_light[:count] / mean[:count, None], 0.1, 1)
        self._stray_scale = 3 * (self._stray_root > 0) / np.sqrt(weights[:count, None] * stray_fraction)
        pupil_sizes = len(self._phase_basis), len(self._amplitude_basis), 2 * self._pixel_scale.size
        frame_sizes = len(self._gain_scale), count, self._stray_root.size, 2 * len(self._led_scale)
        self._split_indices = np.cumsum([*pupil_sizes, self._pose_basis.shape[1], *frame_sizes, len(self._blur_scale)])
        self.size = int(self._split_indices[-1])

    def _scale_optics(self, spectrum: np.ndarray, frame_weights: np.ndarray) -> None:
        microscope, free = self._initial, self._free
        scan, pupil = microscope.scan, microscope.pupil
        power = np.abs(microscope.extract_windows(spectrum, slice(None))) ** 2
        power = power * frame_weights[microscope.source_frame_index, None, None]
        transmitted = (power * np.abs(microscope.shifted_pupils) ** 2).reshape(len(power), -1)
        # A frame's global phase is unobservable, so its strongest frequency constrains the pupil's phase only relative
        # to the other frequencies.
        other_power = transmitted.sum(axis=1) - transmitted.max(axis=1)
        phase_curvature = np.minimum(transmitted, other_power[:, None]).sum(axis=0)
        if free.phase_order:
            basis = compute_pupil_modes(microscope, free.phase_order)
            whitening = _compute_whitening_matrix((basis * phase_curvature) @ basis.T)
            self._phase_basis = (3 * whitening.T @ basis).astype(np.float32)
        if free.amplitude_order:
            basis = compute_pupil_modes(microscope, free.amplitude_order)
            whitening = _compute_whitening_matrix((basis * transmitted.sum(axis=0)) @ basis.T)
            self._amplitude_basis = (whitening.T @ basis).astype(np.float32)
        power *= microscope.source_powers[:, None, None]
        if free.pupil_pixels:
            pixel_curvature = ndimage.maximum_filter(power.sum(axis=0), 2)
            support = np.hypot(*microscope.pupil_yx) < 1.02 + 1.5 / (scan.pupil_radius * microscope.grid_px)
            self._pixel_scale = (support / np.sqrt(pixel_curvature + 1e-20)).astype(np.float32)
        if free.pose or free.led_positions:
            edge_power = np.sum(np.abs(np.gradient(pupil)) ** 2, axis=0) * microscope.grid_px**2
            shift_curvature = np.bincount(
                microscope.source_led_index, power.reshape(len(power), -1) @ edge_power.ravel()
            )
        if free.led_positions:
            min_curvature = np.median(frame_weights) * _MIN_LED_CURVATURE / scan.pupil_radius**2
            self._led_scale = 1 / np.sqrt(shift_curvature + min_curvature)[:, None]
        if free.pose:
            units = np.diag([scan.metres_per_cycle, scan.metres_per_cycle, 1, 1])
            jacobian = self._compute_pose_jacobian(np.zeros(4), units)
            pose_curvature = np.einsum("asd,s,bsd->ab", jacobian, shift_curvature, jacobian)
            self._pose_basis = units @ _compute_whitening_matrix(pose_curvature)

    def _compute_pose_jacobian(self, pose_vector: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return (directions, sources, 2): the derivative of the window centres along each column of `directions`."""
        scan, steps = self._initial.scan, 1e-7 / np.linalg.norm(directions, axis=0)
        centres = scan.apply_pose(_decode_pose(pose_vector)).window_centres
        return np.array(
            [
                (scan.apply_pose(_decode_pose(pose_vector + h * direction)).window_centres - centres) / h
                for direction, h in zip(directions.T, steps, strict=True)
            ]
        )

    def _compute_pupil_factor(self, x: np.ndarray) -> np.ndarray:
        phase, amplitude = np.split(x, self._split_indices)[:2]
        modulus = np.exp(np.clip(amplitude @ self._amplitude_basis, -5, 5))
        return (modulus * compute_phasor(phase @ self._phase_basis)).reshape(self._initial.pupil.shape)

    def to_microscope(self, x: np.ndarray) -> MicroscopeModel:
        """Return the microscope at the float32 vector `x` (size,)."""
        if not self.size:
            return self._initial
        initial, free = self._initial, self._free
        _, _, x_pixels, x_pose, x_gain, x_background, x_stray, x_leds, x_blur, _ = np.split(x, self._split_indices)
        pupil, gain, background, stray_light = initial.pupil, initial.gain, initial.background, initial.stray_light
        if free.pupil_pixels:
            pupil = pupil + x_pixels.view(np.complex64).reshape(pupil.shape) * self._pixel_scale
        if free.gain:
            gain = gain * np.exp(np.clip(x_gain * self._gain_scale, -8, 8))
        if free.background:
            background = self._max_background * expit(self._background_logit + x_background * self._background_scale)
            stray_light = (self._stray_root + x_stray.reshape(stray_light.shape) * self._stray_scale) ** 2
        microscope = initial.with_detector(gain, background, stray_light)
        if not free.includes_optics:
            return microscope
        scan = initial.scan.apply_pose(_decode_pose(self._pose_basis @ x_pose))
        if free.led_positions:
            displacements_m = x_leds.reshape(-1, 2) * self._led_scale * initial.scan.metres_per_cycle
            scan = replace(scan, positions_m=scan.positions_m + displacements_m)
        blur = initial.blur.with_widths(initial.blur.widths + x_blur * self._blur_scale) if free.blur else initial.blur
        return replace(microscope, pupil=pupil * self._compute_pupil_factor(x), scan=scan, blur=blur)

    def compute_gradient(
        self, x: np.ndarray, microscope: MicroscopeModel, gradients: MicroscopeGradients
    ) -> np.ndarray:
        """Return the gradient (size,) at `x`, from the `gradients` at `microscope`, which is `to_microscope(x)`."""
        free = self._free
        log_pupil_gradient = (gradients.pupil * microscope.pupil.conj()).ravel()
        parts = [self._phase_basis @ log_pupil_gradient.imag, self._amplitude_basis @ log_pupil_gradient.real]
        if free.pupil_pixels:
            pixel_gradient = gradients.pupil * self._compute_pupil_factor(x).conj() * self._pixel_scale
            parts.append(pixel_gradient.ravel().view(np.float32))
        if free.pose:
            pose_vector = self._pose_basis @ np.split(x, self._split_indices)[3]
            jacobian = self._compute_pose_jacobian(pose_vector, self._pose_basis)
            parts.append(np.einsum("asd,sd->a", jacobian, gradients.window_centres))
        if free.gain:
            parts.append(gradients.log_gain * self._gain_scale)
        if free.background:
            fraction = microscope.background / self._max_background
            parts.append(gradients.background * microscope.background * (1 - fraction) * self._background_scale)
            x_stray = np.split(x, self._split_indices)[6].reshape(self._stray_root.shape)
            stray_root = self._stray_root + x_stray * self._stray_scale
            parts.append((2 * gradients.stray_light * stray_root * self._stray_scale).ravel())
        if free.led_positions:  # the paraxial derivative
            parts.append((gradients.window_centres * self._led_scale).ravel())
        if free.blur:
            parts.append(gradients.blur_widths * self._blur_scale)
        return np.concatenate(parts, dtype=np.float32)


def _compute_blur_scale(microscope: MicroscopeModel, spectrum: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (3,) the inverse square root of the loss's curvature along each width, by finite differences."""
    blur, predicted, scale = microscope.blur, microscope.predict_amplitudes(spectrum), np.zeros(3)
    for index in np.flatnonzero(blur.widths):
        step = 0.3 * blur.widths * np.eye(3)[index]
        changed = replace(microscope, blur=blur.with_widths(blur.widths + step))
        if change := weights @ compute_frame_errors(changed, spectrum, predicted):
            scale[index] = step[index] / np.sqrt(change)
    return scale


def _decode_pose(vector: np.ndarray) -> LedArrayPose:
    """`vector` is (row_m, column_m, rotation_rad, log of height_ratio)."""
    return LedArrayPose(vector[0], vector[1], vector[2], float(np.exp(np.clip(vector[3], -1, 1))))


def estimate_max_background(microscope: MicroscopeModel, measured: np.ndarray) -> np.ndarray:
    """Return (frames,) bounds on stray light: a frame's mean intensity, capped by the highest dark-field median."""
    intensities, is_dark_field = subsample_intensities(measured), microscope.scan.off_axis_radii > 1.1
    limit = np.median(intensities[is_dark_field], axis=1).max() if is_dark_field.any() else intensities.min()
    return (np.minimum(intensities.mean(axis=1), limit) + 1e-10).astype(np.float32)


def subsample_intensities(measured: np.ndarray) -> np.ndarray:
    """Return the intensities (frames, n) at up to 2,000 pixels of the amplitudes `measured`."""
    return measured.reshape(len(measured), -1)[:, :: measured[0].size // 2000 * 2 + 1] ** 2


def compute_typical_gain(microscope: MicroscopeModel) -> np.ndarray:
    """Return (frames,) the median gain of the innermost bright-field or dark-field frames, by each frame's group.

    The groups are separate because the dark field often has a different exposure.
    """
    radii, typical_gain = microscope.scan.off_axis_radii, np.empty_like(microscope.gain)
    for group in (radii <= BRIGHT_FIELD_MAX_RADII, radii > BRIGHT_FIELD_MAX_RADII):
        if group.any():
            typical_gain[group] = np.median(microscope.gain[group][np.argsort(radii[group])[:16]])
    return typical_gain
