"""Light that reaches the camera through the sample from other directions than a frame's LED.

It adds a bright-field image to a dark-field frame. A coherent model can only explain that by inventing detail.
"""

import numpy as np

from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.geometry import BRIGHT_FIELD_MAX_RADII, ScanGeometry


def compute_stray_patterns(scan: ScanGeometry, measured: np.ndarray) -> np.ndarray:
    """Return (4, frame_px²): the mean bright-field image, times a bilinear weight for each corner of the field.

    `measured` holds the amplitudes of the frames of `scan`. The patterns sum to an image whose mean is 1.
    """
    radii = scan.off_axis_radii
    image = np.mean(measured[radii <= max(1.0, radii.min())] ** 2, axis=0)
    ramp = np.linspace(0, 1, len(image))
    weights = np.array([np.outer(rows, columns) for rows in (ramp, 1 - ramp) for columns in (ramp, 1 - ramp)])
    return (weights * image / (image.mean() + 1e-12)).reshape(4, -1).astype(np.float32)


def flatten_stray_light(microscope: MicroscopeModel) -> MicroscopeModel:
    """Return `microscope` without stray light, whose mean is added to each frame's constant background."""
    background = microscope.background + microscope.stray_light @ microscope.stray_patterns.mean(axis=1)
    return microscope.with_detector(microscope.gain, background, 0 * microscope.stray_light)


def estimate_stray_light(microscope: MicroscopeModel, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return initial values of `background` and `stray_light`, from the darkest pixels of the amplitudes `measured`."""
    stride = measured[0].size // 2000 * 2 + 1
    intensities, patterns = (
        measured.reshape(len(measured), -1)[:, ::stride] ** 2,
        microscope.stray_patterns[:, ::stride],
    )
    image, stray_light = patterns.sum(axis=0), np.zeros_like(microscope.stray_light)
    # The lower envelope, as a linear function of the bright-field image, is extrapolated to an opaque sample. With too
    # low a background there, the fit would fill opaque areas with a texture that scatters the missing light.
    groups = image <= np.percentile(image, 3), image >= np.median(image)
    dark, clear = (np.percentile(intensities[:, group], 15, axis=1) for group in groups)
    dark_level, clear_level = (image[group].mean() for group in groups)
    background = np.clip(clear - (clear - dark) * clear_level / (clear_level - dark_level + 1e-3), 0.1 * clear, clear)
    for index, pattern in enumerate(patterns):
        is_near = pattern >= patterns.max(axis=0)
        is_clear = is_near & (image >= np.median(image[is_near]))
        ratios = (intensities[:, is_clear] - background[:, None]) / (image[is_clear] + 1e-3)
        stray_light[:, index] = np.maximum(np.percentile(ratios, 15, axis=1), 0.01 * intensities.mean(axis=1))
    # In the bright field, stray light is indistinguishable from a frame's own light.
    stray_light[microscope.scan.off_axis_radii <= BRIGHT_FIELD_MAX_RADII] = 0
    return background.astype(np.float32), stray_light
