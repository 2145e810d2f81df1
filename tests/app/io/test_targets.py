import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from holo_lab.app.io.targets import read_targets
from holo_lab.core.errors import InputError
from holo_lab.models.numerics.metrics import compute_nrmse


def create_gaussian(size):
    """Off centre on both axes, so that a rotation or reflection is detected."""
    y, x = (np.indices((size, size)) + 0.5) / size
    return np.exp(-((x - 0.3) ** 2 + (y - 0.6) ** 2) / 0.01)


GRAY_LEVELS = (create_gaussian(240) * 255).astype(np.uint8)


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAY_LEVELS)).save(path, exif=exif, quality=98)


WRITERS = {
    "grey.png": lambda path: Image.fromarray(GRAY_LEVELS).save(path),
    "small.PNG": lambda path: Image.fromarray((create_gaussian(37) * 255).astype(np.uint8)).save(path),
    "16-bit.png": lambda path: Image.fromarray((create_gaussian(240) * 65535).astype(np.uint16)).save(path),
    "green.png": lambda path: Image.fromarray(np.dstack([0 * GRAY_LEVELS, GRAY_LEVELS, 0 * GRAY_LEVELS])).save(path),
    "alpha.png": lambda path: Image.fromarray(np.dstack([np.full_like(GRAY_LEVELS, 255)] * 3 + [GRAY_LEVELS])).save(
        path
    ),
    "palette.png": lambda path: Image.fromarray(GRAY_LEVELS).convert("P").remap_palette(range(255, -1, -1)).save(path),
    "rotated.jpg": save_with_exif_rotation,
    "16-bit.tif": lambda path: tifffile.imwrite(path, (create_gaussian(240) * 4000).astype(np.uint16)),
    "16-bit colour.tif": lambda path: tifffile.imwrite(
        path, np.dstack([create_gaussian(240) * 4000] * 3).astype(np.uint16)
    ),
    "16-bit colour.png": lambda path: imagecodecs.imwrite(
        path, np.dstack([create_gaussian(240) * 4000] * 3).astype(np.uint16)
    ),
    "lzw.tif": lambda path: tifffile.imwrite(path, create_gaussian(240), compression="lzw"),
    "float.tiff": lambda path: tifffile.imwrite(path, create_gaussian(240).astype(np.float32)),
    "double.tif": lambda path: tifffile.imwrite(path, create_gaussian(240)),
    "array.npy": lambda path: np.save(path, create_gaussian(100)),
    "text.csv": lambda path: np.savetxt(path, create_gaussian(64), delimiter=";"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_format_gives_the_same_shape(tmp_path, name):
    WRITERS[name](tmp_path / name)
    (target,) = read_targets(tmp_path / name, 100)
    assert compute_nrmse(target.image / target.image.max(), create_gaussian(100)) < 0.03
    assert target.shape_only == (name not in ("array.npy", "text.csv"))


def test_counts_are_preserved_and_brightness_sets_the_peak(tmp_path):
    stack = np.array([create_gaussian(100) * 90 - 1, create_gaussian(100) * 30], np.float32)
    np.testing.assert_array_equal([target.image for target in read_targets(stack, 100)], stack)
    Image.fromarray(GRAY_LEVELS).save(tmp_path / "grey.png")
    (target,) = read_targets(tmp_path / "grey.png", 100, peak_counts=80)
    assert (target.image.max(), target.shape_only) == (80, False)


def test_aspect_ratio_is_preserved():
    (target,) = read_targets(np.ones((20, 40)), 100)
    assert target.image[25:75].min() == pytest.approx(1)
    assert not target.image[:25].any()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((9, 9)), "all black"),
        (np.full((9, 9), np.nan), "NaN"),
        (np.ones(9), "shape"),
        (np.ones((9, 9), complex), "real numbers"),
        (np.broadcast_to(1.0, (10**4, 10**4)), "million pixels"),
    ],
)
def test_invalid_array_is_rejected_with_the_reason(array, message):
    with pytest.raises(InputError, match=message):
        list(read_targets(array, 100))


def test_truncated_and_pickled_files_are_rejected(tmp_path):
    Image.fromarray(GRAY_LEVELS).save(tmp_path / "truncated.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "truncated.png").read_bytes()[:200])
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    (tmp_path / "text.tif").write_text("not an image")
    for name in ("truncated.png", "pickled.npy", "text.tif", "absent.png"):
        with pytest.raises(InputError, match=name):
            read_targets(tmp_path / name, 100)
