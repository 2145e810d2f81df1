"""Target images from files or arrays of any size, scaled to the ROI."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from holo_lab.app.io.tables import open_npy, read_text_matrix
from holo_lab.core.errors import InputError
from holo_lab.core.images import check_pixel_count, convert_to_luminance, read_image_stack
from holo_lab.core.tables import TEXT_SUFFIXES
from holo_lab.models.aperture.solver import Target

_MAX_MAGNITUDE = 1e12
_MAX_PEAK_COUNTS = 1e9


@dataclass(frozen=True)
class TargetStack:
    """One or more targets. Each is validated and scaled to `roi_px` square when it is iterated over."""

    images: np.ndarray
    """(n, rows, columns), possibly memory-mapped."""
    source: str
    """The name for error messages."""
    shape_only: bool
    peak_counts: float | None
    roi_px: int
    invert: bool = False
    """Whether each image is subtracted from its maximum."""

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[Target]:
        for index, stored in enumerate(self.images):
            image = np.asarray(stored, np.float32)
            name = self.source if len(self) == 1 else f"Target {index} of {self.source}"
            if not np.isfinite(image).all() or np.abs(image).max() > _MAX_MAGNITUDE:
                raise InputError(f"{name} has NaN or values beyond ±{_MAX_MAGNITUDE:g}. Replace them, with 0 for dark.")
            image = _scale_to_roi(image.max() - image if self.invert else image, self.roi_px)
            if self.invert and image.max() <= 0:
                raise InputError(f"{name} is uniform, so its inverse is all black. Draw the target dark on white.")
            if image.max() <= 0 or image.sum() < -image.max():
                raise InputError(f"{name} is all black. Draw the target bright on a dark background.")
            if self.peak_counts or self.shape_only:
                image = image / image.max() * np.float32(self.peak_counts or 1)
            yield Target(image, self.shape_only)


def read_targets(
    source: str | Path | np.ndarray | Target,
    roi_px: int,
    peak_counts: float | None = None,
    shape_only: bool = False,
    invert: bool = False,
) -> TargetStack:
    """Open one target or a stack. Arrays, .npy files and text are in counts; an image file gives only a shape.

    A TIFF file with several pages is a stack.

    Args:
        source: A file, or an array of shape (rows, columns), (rows, columns, channels) or (n, rows, columns).
        roi_px: The side of the square that the targets are scaled to.
        peak_counts: If given, each target is scaled to this peak, in camera counts.
        shape_only: Whether the absolute brightness is free. `peak_counts` overrides it.
        invert: Whether the target is dark on a bright background. Transparent pixels are background either way.
    """
    if peak_counts is not None and not 0 < peak_counts < _MAX_PEAK_COUNTS:
        raise InputError(f"The brightness is {peak_counts}. Give the target's peak in camera counts, above 0.")
    is_stack = False
    if isinstance(source, Target):
        array, name, shape_only = source.image, "The target", shape_only or source.shape_only
    elif isinstance(source, str | Path):
        path = Path(source).expanduser()
        suffix, name = path.suffix.lower(), str(path)
        if not path.is_file():
            raise InputError(f"There is no file {path}. Check the name.")
        if suffix in TEXT_SUFFIXES:
            array = read_text_matrix(path)
        elif suffix == ".npy":
            array = open_npy(path)
        else:
            pages = np.array([_composite_alpha(np.atleast_3d(page), invert) for page in read_image_stack(path)])
            array, shape_only, is_stack = pages, True, True
    else:
        array, name = np.asarray(source), "The target"
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or array.size == 0:
        raise InputError(
            f"{name} is a {array.dtype} array of shape {array.shape}. Give real numbers as (height, width), "
            "(height, width, 3) for colour, or (n, height, width) for a stack."
        )
    has_channels = array.ndim == 3 and array.shape[2] <= 4 and not is_stack
    check_pixel_count(name, array.shape[:2] if has_channels else array.shape[-2:])
    return TargetStack(
        images=_composite_alpha(array, invert)[None] if has_channels else array.reshape(-1, *array.shape[-2:]),
        source=name,
        shape_only=shape_only and peak_counts is None,
        peak_counts=peak_counts,
        roi_px=roi_px,
        invert=invert,
    )


def _composite_alpha(image: np.ndarray, invert: bool) -> np.ndarray:
    """Return the luminance of `image` (rows, columns, channels) over the background: white if `invert`, else black.

    If everything opaque has the background's colour, the result is the opaque shape.
    """
    luminance = convert_to_luminance(image)
    if image.shape[2] not in (2, 4) or np.ptp(alpha := image[..., -1].astype(np.float32)) == 0:
        return luminance
    white = alpha.max()
    if invert:
        luminance = luminance + (white - alpha)
        return luminance if np.ptp(luminance) > 1e-4 * white else white - alpha
    return luminance if luminance.any() else alpha


def _scale_to_roi(image: np.ndarray, roi_px: int) -> np.ndarray:
    """Scale `image` to fit the ROI at its own aspect ratio, and centre it on zeros."""
    if image.shape == (roi_px, roi_px):
        return image
    height, width = (max(1, round(side * roi_px / max(image.shape))) for side in image.shape)
    scaled = np.asarray(Image.fromarray(np.ascontiguousarray(image)).resize((width, height), Image.Resampling.BILINEAR))
    top, left = (roi_px - height) // 2, (roi_px - width) // 2
    return np.pad(scaled, ((top, roi_px - height - top), (left, roi_px - width - left)))
