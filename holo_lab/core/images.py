"""The reader for image files of every format and bit depth."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from holo_lab.core.errors import HoloLabError, InputError

MAX_PIXEL_COUNT = 80_000_000
TIFF_SUFFIXES = (".tif", ".tiff")
_SIXTEEN_BIT_RAW_MODE = re.compile(";16[BLN]")
# In thousandths: sums of 8-bit values are then exact, and the digests of training photographs depend on them.
_LUMA_WEIGHTS = np.array([299, 587, 114], np.float32)

# Damage that tifffile only logs shows as missing pages, which the caller reports.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_image(path: Path, apply_orientation: bool = False, draft_px: int | None = None) -> np.ndarray:
    """Return the first image of a file at its full bit depth, as (rows, columns) or (rows, columns, channels).

    Args:
        path: A file in any format that Pillow or tifffile reads. A palette is expanded to RGB or RGBA.
        apply_orientation: Whether to rotate and mirror the image as its EXIF tag specifies.
        draft_px: If given, a JPEG is decoded faster: in grey, and scaled down to no less than this size.
    """
    with _translate_decoder_errors(path):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
                if draft_px:
                    image.draft("L", (draft_px, draft_px))
                check_pixel_count(str(path), image.size)
                if image.mode[0] not in "IF" and _SIXTEEN_BIT_RAW_MODE.search(str(image.tile)):
                    import imagecodecs  # Pillow keeps only the upper 8 bits of a colour channel

                    return imagecodecs.imread(path)
                return _convert_to_array(ImageOps.exif_transpose(image) if apply_orientation else image)
        except UnidentifiedImageError:
            import tifffile  # Pillow has no mode for TIFFs of float64, or of floats in colour

            with tifffile.TiffFile(path) as tiff:
                check_pixel_count(str(path), tiff.pages[0].shape[:2])
                return tiff.pages[0].asarray()


def iter_image_pages(path: Path) -> Iterator[np.ndarray]:
    """Yield each page of the TIFF stack at `path`, or the one image of another format, as `read_image` does."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        yield read_image(path)
        return
    import tifffile

    with _translate_decoder_errors(path), tifffile.TiffFile(path) as tiff:
        if len(tiff.pages) == 1 and tiff.series[0].ndim > tiff.pages[0].ndim:  # ImageJ's large stacks have one page
            yield from tiff.asarray(out="memmap")
        else:
            yield from (page.asarray() for page in tiff.pages)


def read_image_stack(path: Path) -> list[np.ndarray]:
    """Return the pages of a TIFF stack without its thumbnails, or else the one image at `path` in its orientation."""
    first_page = read_image(path, apply_orientation=True)
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return [first_page]
    import tifffile

    with _translate_decoder_errors(path), tifffile.TiffFile(path) as tiff:
        indices = [index for index, page in enumerate(tiff.pages) if not page.aspage().is_reduced]
        if len({tiff.pages[index].shape for index in indices}) > 1:
            raise InputError(f"The pages of {path} differ in size. Give a stack whose pages have one size.")
        is_contiguous_stack = len(tiff.pages) == 1 and tiff.series[0].size > tiff.pages[0].size
        check_pixel_count(
            str(path), (tiff.series[0].size,) if is_contiguous_stack else (len(indices), *first_page.shape[:2])
        )
    if len(indices) <= 1 and not is_contiguous_stack:
        return [first_page]
    return [page for index, page in enumerate(iter_image_pages(path)) if is_contiguous_stack or index in indices]


def read_gray_levels(path: Path) -> np.ndarray:
    """Return the grey levels at `path` exactly as stored, as uint8 or uint16 of shape (rows, columns)."""
    values = np.atleast_3d(read_image(path))
    values = values[..., :3] if values.shape[2] >= 3 else values[..., :1]
    with np.errstate(invalid="ignore"):
        levels = values[..., 0].astype(np.uint8 if values.dtype == np.uint8 else np.uint16)
    if np.any(values != levels[..., None]):
        raise InputError(f"{path} does not hold integer grey levels. Save it as a greyscale image of 8 or 16 bits.")
    return levels


def convert_to_luminance(image: np.ndarray) -> np.ndarray:
    """Return the float32 luminance (rows, columns) of an `image` with up to 4 channels, composited over black."""
    image = np.atleast_3d(image)
    channel_count = image.shape[2]
    luminance = image[..., :3] @ _LUMA_WEIGHTS / 1000 if channel_count >= 3 else image[..., 0].astype(np.float32)
    if channel_count in (2, 4):
        luminance *= image[..., -1] / np.float32(image[..., -1].max() or 1)
    return luminance.astype(np.float32, copy=False)


def check_pixel_count(name: str, shape: Sequence[int]) -> None:
    """Raise an InputError that names the image `name` if its `shape` exceeds `MAX_PIXEL_COUNT`."""
    if (pixel_count := np.prod(shape, dtype=float)) > MAX_PIXEL_COUNT:
        raise InputError(
            f"{name} has {pixel_count / 1e6:.0f} million pixels; the limit is {MAX_PIXEL_COUNT // 10**6}. Resize it."
        )


def _convert_to_array(image: Image.Image) -> np.ndarray:
    if image.mode[0] in "IF":
        return np.asarray(image)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


@contextmanager
def _translate_decoder_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except HoloLabError:
        raise
    except Exception as error:  # decoders fail on a damaged file with exceptions of every type
        reason = getattr(error, "strerror", None) or f"it is damaged, or not an image ({error})"
        raise InputError(f"Cannot read {path}: {reason}. Give a complete PNG, BMP, JPEG or TIFF file.") from error
