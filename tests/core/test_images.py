"""Image files are read at their stored bit depth."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from holo_lab.core.errors import InputError
from holo_lab.core.images import iter_image_pages, read_gray_levels, read_image

LEVELS = np.arange(0, 60_000, 500, dtype=np.uint16).reshape(10, 12)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("image", [LEVELS, np.dstack([LEVELS] * 3)], ids=["grey", "colour"])
def test_sixteen_bit_values_are_exact(tmp_path, suffix, image):
    path = tmp_path / f"image{suffix}"
    (tifffile if suffix == ".tif" else imagecodecs).imwrite(path, image)
    np.testing.assert_array_equal(read_image(path), image)
    np.testing.assert_array_equal(list(iter_image_pages(path)), [image])
    np.testing.assert_array_equal(read_gray_levels(path), LEVELS)


def test_tiff_stack_yields_every_page(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", stack := np.array([LEVELS + index for index in range(5)]))
    np.testing.assert_array_equal(list(iter_image_pages(tmp_path / "stack.tif")), stack)


def test_exif_orientation_is_applied_only_on_request(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(levels := (LEVELS >> 8).astype(np.uint8)).save(path := tmp_path / "rotated.png", exif=exif)
    np.testing.assert_array_equal(read_gray_levels(path), levels)
    np.testing.assert_array_equal(read_image(path, apply_orientation=True), np.rot90(levels, -1))


@pytest.mark.parametrize("name", ["text.png", "text.tif"])
def test_file_that_is_not_an_image_is_rejected_by_name(tmp_path, name):
    (tmp_path / name).write_text("text")
    with pytest.raises(InputError, match=f"{name}.*not an image"):
        list(iter_image_pages(tmp_path / name))
