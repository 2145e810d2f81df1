"""Simulated ptychograms for tests and benchmarks. The optics here share no code with the forward model."""

import os
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from scipy import fft, ndimage

from holo_lab.models.ptychography.geometry import ScanGeometry

BLOOD_SMEAR = Path(os.environ.get("HOLO_LAB_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "blood-smear"


def create_led_array(led_count=7, pitch_m=4e-3):
    """Return a square array in raster order, under a 0.1 NA objective; neighbours overlap by 72%."""
    cells = np.indices((led_count, led_count)).reshape(2, -1).T - led_count // 2
    return ScanGeometry(
        positions_m=cells * pitch_m,
        height_m=0.09,
        wavelength_m=5.32e-7,
        pixel_m=1.625e-6,
        na=0.1,
        source_frame_index=np.arange(led_count**2),
    )


def create_texture(size_px, rng):
    """Return patches with sharp edges and some shading, from 0 to 1."""
    layers = [
        ndimage.gaussian_filter(rng.standard_normal((size_px, size_px)), sigma, mode="wrap")
        for sigma in (3, 7, 12, 1.2)
    ]
    image = (layers[0] > layers[0].std()) + 1.0 * (layers[1] > 0) + 0.4 * layers[2] / layers[2].std()
    image = ndimage.gaussian_filter(image + 0.1 * layers[3] / layers[3].std(), 0.7, mode="wrap")
    return (image - image.min()) / np.ptp(image)


def create_specimen(size_px, seed=0, phase_rad=1.5):
    """Return a complex (size_px, size_px) object whose phase spans `phase_rad`."""
    rng = np.random.default_rng(seed)
    return ((0.4 + 0.6 * create_texture(size_px, rng)) * np.exp(1j * phase_rad * create_texture(size_px, rng))).astype(
        np.complex64
    )


def create_aberrated_pupil(strength=1.0):
    """Return a pupil with defocus, astigmatism and coma, as a function of (y, x) in its radii."""

    def evaluate_pupil(y, x):
        r2 = y**2 + x**2
        phase = 1.1 * (2 * r2 - 1) + 0.9 * (x**2 - y**2) - 1.2 * x * y + 0.6 * (3 * r2 - 2) * y
        return (r2 <= 1) * (1 - 0.2 * r2 * bool(strength)) * np.exp(1j * strength * phase)

    return evaluate_pupil


def simulate_frames(sample, scan, upsampling=4, pupil=None):
    """Return the intensities (frames, size, size) of a periodic `sample` under plane waves, through `pupil`."""
    pupil, size = pupil or create_aberrated_pupil(0), len(sample) // upsampling
    spectrum, steps = fft.fft2(sample, norm="forward"), np.rint(fft.fftfreq(size, 1 / size)).astype(int)
    frames = np.zeros((scan.frame_count, size, size), np.float32)
    for frame_index, shift in zip(scan.source_frame_index, scan.window_centres * size, strict=True):
        rows, columns = (steps + round(offset) for offset in shift)
        y, x = (
            (axis - offset) / (scan.pupil_radius * size) for axis, offset in zip((rows, columns), shift, strict=True)
        )
        window = spectrum[np.ix_(rows % len(sample), columns % len(sample))] * pupil(y[:, None], x)
        frames[frame_index] += np.abs(fft.ifft2(window, norm="forward")) ** 2
    return frames


def simulate_noisy_frames(
    scan, size=64, seed=0, pupil=None, photons=2e4, gain_log_std=0.0, background=0.0, phase_rad=1.5
):
    """Return frames with shot noise, cropped from a wider field, and the visible part of the sample."""
    rng, upsampling = np.random.default_rng(seed), scan.upsampling
    sample = create_specimen(size * 3 // 2 * upsampling, seed, phase_rad)
    frames = simulate_frames(sample, scan, upsampling, pupil)[:, :size, :size]
    frames = frames * np.exp(gain_log_std * rng.standard_normal((len(frames), 1, 1))) + background
    visible_sample = sample[: size * upsampling, : size * upsampling]
    return (rng.poisson(frames * photons) / photons).astype(np.float32), visible_sample


def simulate_bar_target(size_px, stray_light=0.0, seed=0):
    """Return noisy frames of flat-phase bars, their stated geometry, and the true amplitude.

    Each LED is out of position and emits two wavelengths. `stray_light` passes through the bars into the dark field.
    """
    rng, cells = np.random.default_rng(seed), np.indices((6, 6)).reshape(2, -1).T - 2.5
    scan = replace(create_led_array(6), positions_m=cells * 4.4e-3, pixel_m=1.15e-6)
    amplitude = np.ones((2 * size_px + 48,) * 2)
    for top, left in np.ndindex(len(amplitude) // 44, len(amplitude) // 44):
        width, cell = rng.integers(2, 8), amplitude[44 * top :, 44 * left :][:44, :44]
        for bar in range(3):
            (cell.T if (top + left) % 2 else cell)[(2 * bar + 1) * width : (2 * bar + 2) * width, 6 : 6 + 5 * width] = (
                0.2
            )
    actual = replace(scan, positions_m=scan.positions_m + rng.normal(0, 1.5e-4, cells.shape))
    frames = sum(
        simulate_frames(amplitude, replace(actual, wavelength_m=wavelength_m), 2, create_aberrated_pupil(0.4)) / 2
        for wavelength_m in (5.22e-7, 5.42e-7)
    )
    is_dark_field = scan.off_axis_radii[:, None, None] > 1.1
    frames = (frames + stray_light * is_dark_field * amplitude[::2, ::2] ** 2)[:, :size_px, :size_px]
    return rng.poisson(8000 * frames) / 8000, scan, amplitude[: 2 * size_px, : 2 * size_px]


def simulate_incoherent_frames(
    scan, size_px, led_width_m=0.0, bandwidth_m=0.0, pixel_width=0.0, photons=2e4, pupil=None
):
    """Return noisy frames and the visible sample, for square LEDs with a flat spectrum, and square pixels.

    Twelve random point sources represent an LED. `pixel_width` is 0 or 1, in pixels.
    """
    rng, upsampling = np.random.default_rng(0), scan.upsampling
    sample = create_specimen(size_px * 3 // 2 * upsampling)
    offsets = np.array([rng.permutation(np.arange(12) - 5.5) / 12 for _ in range(3)]).T
    frames = 0
    for *position, wavelength in offsets if led_width_m or bandwidth_m else np.zeros((1, 3)):
        source = replace(
            scan,
            positions_m=scan.positions_m + led_width_m * np.array(position),
            wavelength_m=scan.wavelength_m + bandwidth_m * wavelength,
            pixel_m=scan.pixel_m / 2,
        )
        frames = frames + simulate_frames(sample, source, upsampling // 2, pupil or create_aberrated_pupil(0.5))
    transfer = np.sinc(2 * pixel_width * fft.fftfreq(frames.shape[-1]))
    frames = fft.ifft2(fft.fft2(frames) * np.outer(transfer, transfer)).real[:, : 2 * size_px : 2, : 2 * size_px : 2]
    counts = rng.poisson(photons * np.maximum(frames, 0) / frames.mean(axis=(1, 2)).max())
    return counts.astype(np.float32), sample[: size_px * upsampling, : size_px * upsampling]


def multiplex_dark_field(scan, seed=0):
    """Return `scan` with its dark-field LEDs lit in random pairs."""
    bright = np.flatnonzero(scan.off_axis_radii < 1.05)
    dark = np.random.default_rng(seed).permutation(np.flatnonzero(scan.off_axis_radii >= 1.05))
    frame_indices = np.concatenate([np.arange(len(bright)), len(bright) + np.arange(len(dark)) // 2])
    return replace(scan, positions_m=scan.positions_m[np.concatenate([bright, dark])], source_frame_index=frame_indices)


def write_ptylab_file(path, intensities, scan, **overrides):
    """Write HDF5 in PtyLab's layout and return `path`. An override of None omits that data set."""
    content = {"ptychogram": intensities, "encoder": scan.positions_m, "wavelength": scan.wavelength_m, "NA": scan.na}
    content |= {"dxd": 4 * scan.pixel_m, "magnification": 4, "zled": scan.height_m}
    with h5py.File(path, "w") as file:
        file.update({name: value for name, value in (content | overrides).items() if value is not None})
    return path


def compute_amplitude_psnr_db(estimate, truth):
    """Return the PSNR of the amplitude, after fitting its scale."""
    estimate, truth = np.abs(estimate), np.abs(truth)
    return float(
        -10 * np.log10(np.mean((estimate * np.vdot(estimate, truth) / np.vdot(estimate, estimate) - truth) ** 2))
    )


def compute_phase_error_rad(estimate, truth):
    """Return the RMS phase error, after removing the global phase."""
    product = estimate * truth.conj()
    return float(np.sqrt(np.mean(np.angle(product * product.sum().conj()) ** 2)))


def compute_pupil_correlation(estimate, scan, pupil):
    """Return the correlation with the function `pupil`. `estimate` is centred on a frame's frequency grid."""
    axis = (np.arange(len(estimate)) - len(estimate) // 2) / (scan.pupil_radius * len(estimate))
    truth = pupil(axis[:, None], axis)
    return float(abs(np.vdot(estimate, truth)) / np.linalg.norm(estimate) / np.linalg.norm(truth))
