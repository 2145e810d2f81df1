"""Locate the LEDs from the spectra of the bright-field frames.

Unscattered light interferes with all other light that passes the pupil, so a bright-field frame's spectrum shows two
discs of the pupil's radius, at plus and minus its window's centre. Detecting them needs no reconstruction, and
therefore no correct geometry.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, optimize

from holo_lab.models.ptychography.geometry import LedArrayPose, ScanGeometry

_MAX_FRAME_COUNT = 21
_EDGE_WIDTH_PX = 1.0


@dataclass(frozen=True)
class PupilDiscs:
    """The response of a disc-edge detector to the spectra of the brightest frames."""

    frame_indices: np.ndarray
    """The brightest frames, in ascending order."""
    pupil_radius: float
    """In cycles per pixel."""
    edge_scores: np.ndarray
    """(frames, size, size) the response for a disc at each centre, in standard deviations, in FFT order."""

    @classmethod
    def from_amplitudes(cls, measured: np.ndarray, radius: float | None, exact: bool = False) -> "PupilDiscs":
        """Run the detector.

        Args:
            measured: Amplitudes (frames, size, size).
            radius: The nominal pupil radius in cycles per pixel, or None to search all radii.
            exact: If False, radii within 10% of `radius` are searched too.
        """
        size, brightness = measured.shape[-1], np.mean(measured[:, ::3, ::3] ** 2, axis=(1, 2))
        brightest = np.argsort(-brightness)[:_MAX_FRAME_COUNT]
        frame_indices = np.sort(brightest[brightness[brightest] >= 0.3 * brightness.max()])
        taper = np.minimum(1, 4 * np.hanning(size + 2)[1:-1]).astype(np.float32)
        images = measured[frame_indices] ** 2
        images = (images / (images.mean(axis=(1, 2), keepdims=True) + 1e-12) - 1) * np.outer(taper, taper)
        log_spectra = np.log(np.abs(fft.fft2(images)) + np.float32(1e-4 * size))
        cepstra = fft.rfft2(log_spectra - log_spectra.mean(axis=0))  # the mean is the sample's spectrum
        distance = np.hypot(*np.meshgrid(*[fft.fftfreq(size, 1 / size).astype(np.float32)] * 2))

        def compute_edge_scores(radius_px: float, cepstra: np.ndarray) -> np.ndarray:
            offset = (distance - float(radius_px)) / _EDGE_WIDTH_PX
            kernel = -offset * np.exp(-0.5 * np.minimum(offset**2, 60)) / np.maximum(distance, 1)
            responses = fft.irfft2(cepstra * fft.rfft2(kernel), (size, size))
            return responses / (responses.std(axis=(1, 2), keepdims=True) + 1e-3)

        if radius and exact:
            return cls(frame_indices, radius, compute_edge_scores(radius * size, cepstra))
        range_px = int(0.1 * radius * size) if radius else 0
        radii_px = radius * size + np.arange(-range_px, range_px + 1) if radius else np.arange(5.0, size / 2 + 1)
        subset = cepstra[:: 1 + len(cepstra) // 8]
        peaks = np.array([compute_edge_scores(trial_px, subset).max(axis=(1, 2)).mean() for trial_px in radii_px])
        best = int(np.argmax(peaks))
        radius_px = radii_px[best]
        if 0 < best < len(radii_px) - 1:
            before, peak, after = peaks[best - 1 : best + 2]
            radius_px += (before - after) / (2 * (before - 2 * peak + after) - 1e-9)
        return cls(frame_indices, float(radius_px / size), compute_edge_scores(radius_px, cepstra))

    @property
    def max_score(self) -> float:
        """The score if each frame's LED position were fitted independently."""
        return float(self.edge_scores.max(axis=(1, 2)).mean())

    def is_significant(self, score: float) -> bool:
        """Return whether `score` exceeds what a pose search reaches on noise."""
        return len(self.frame_indices) >= 4 and score > max(3.0, 7 / np.sqrt(len(self.frame_indices)))

    def score_scan(self, scan: ScanGeometry) -> float:
        """Return the mean edge score at the window centres of `scan`."""
        centres = scan.window_centres[self.frame_indices]
        coordinates = [np.arange(len(centres)), *(centres.T * self.edge_scores.shape[-1])]
        scores = ndimage.map_coordinates(self.edge_scores, coordinates, order=1, mode="grid-wrap")
        return float(np.mean(scores * (np.hypot(*centres.T) < 1.5 * self.pupil_radius)))

    def fit_pose(self, scan: ScanGeometry) -> ScanGeometry:
        """Return `scan` in its highest-scoring pose within 0.4 pupil radii, 8 degrees and 12% of its height."""
        size = self.edge_scores.shape[-1]
        radius_px, metres_per_px = self.pupil_radius * size, scan.metres_per_cycle / size
        range_px, step = int(0.4 * radius_px) + 1, 1.5 / radius_px
        centres = scan.window_centres[self.frame_indices] @ [1j, 1] * size
        paraxial = np.flatnonzero(np.abs(centres) < 1.5 * radius_px)
        if not len(paraxial):
            return scan
        angles, log_scales = (step * np.arange(-int(limit / step), int(limit / step) + 1) for limit in (0.14, 0.12))
        factors = np.exp(log_scales[:, None] + 1j * angles).ravel()
        candidates = np.rint(factors[:, None] * centres[paraxial])
        padded = np.pad(self.edge_scores, ((0, 0), (range_px, range_px), (range_px, range_px)), "wrap")
        neighbourhoods = sliding_window_view(padded, (2 * range_px + 1,) * 2, axis=(1, 2))
        rows, columns = candidates.imag.astype(int) % size, candidates.real.astype(int) % size
        totals = neighbourhoods[paraxial, rows, columns].sum(axis=1)
        best, row, column = np.unravel_index(np.argmax(totals), totals.shape)

        def apply_parameters(x: np.ndarray) -> ScanGeometry:
            pose = LedArrayPose(
                row_m=x[0] * metres_per_px,
                column_m=x[1] * metres_per_px,
                rotation_rad=x[2] / radius_px,
                height_ratio=np.exp(-x[3] / radius_px),
            )
            return scan.apply_pose(pose)

        log_factor = np.log(factors[best]) * radius_px
        start = np.array([row - range_px, column - range_px, log_factor.imag, log_factor.real])
        solution = optimize.minimize(
            lambda x: -self.score_scan(apply_parameters(x)),
            start,
            method="Nelder-Mead",
            options={"initial_simplex": np.vstack([start, start + 0.7 * np.eye(4)]), "xatol": 0.1, "fatol": 0.05},
        )
        return apply_parameters(solution.x)
