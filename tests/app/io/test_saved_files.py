"""Files as spreadsheets, ImageJ, drawing programs and the SLMs' makers save them."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from holo_lab.app.io.spot_table import read_spot_table
from holo_lab.app.io.tables import read_vector
from holo_lab.app.io.targets import read_targets
from holo_lab.core.errors import InputError
from holo_lab.core.images import read_image

INPUTS = Path(__file__).parents[2] / "inputs"


@pytest.mark.parametrize(
    ("name", "expected_xy"),
    [
        ("labels_with_hash.csv", [[300, 300], [340, 300], [320, 350]]),
        ("summary_row.csv", [[300, 300], [380, 300], [340, 390]]),
        ("imagej_results.csv", [[300, 300], [380, 300], [340, 390]]),
        ("width_column.csv", [[300, 300], [380, 300]]),
        ("traps.npy", [[200, 200], [260, 210], [230, 280]]),
    ],
)
def test_spot_list_gives_equal_traps_at_the_expected_positions(name, expected_xy):
    spots = read_spot_table(INPUTS / name).spots
    assert spots.xy.tolist() == expected_xy and (spots.weight == 1).all()


def test_omitted_statistics_are_named_in_a_note():
    assert "lines: 5, 6, 7, 8" in read_spot_table(INPUTS / "imagej_results.csv").notes[-1]


def test_point_as_thousands_separator_is_ambiguous():
    with pytest.raises(InputError, match=r'line 2: "1\.020" may have a decimal point or thousands separator'):
        read_spot_table(INPUTS / "thousands_separator.csv")


def test_one_column_may_have_decimal_commas():
    assert read_vector(INPUTS / "values_decimal_comma.csv").tolist() == [1.05, 0.93, 2.1]


def test_tiff_pages_are_a_stack():
    targets, pages = read_targets(INPUTS / "three_pages.tif", 200), tifffile.imread(INPUTS / "three_pages.tif")
    np.testing.assert_allclose([target.image for target in targets], [page / page.max() for page in pages], atol=1e-6)
    assert targets.shape_only and len(targets) == 3


def test_tiff_thumbnail_is_not_a_page(tmp_path):
    tifffile.imwrite(path := tmp_path / "photo.tif", np.eye(32, dtype=np.uint8))
    tifffile.imwrite(path, np.eye(8, dtype=np.uint8), append=True, subfiletype=1)
    assert len(read_targets(path, 32)) == 1
    tifffile.imwrite(path, np.eye(8, dtype=np.uint8), append=True)
    with pytest.raises(InputError, match="differ in size"):
        read_targets(path, 32)


@pytest.mark.parametrize("invert", [False, True])
def test_black_on_transparent_is_the_opaque_shape(invert):
    (target,) = read_targets(path := INPUTS / "black_on_transparent.png", 200, invert=invert)
    np.testing.assert_allclose(target.image, read_image(path)[..., 3] / 255, atol=1e-6)


def test_inverted_target_is_padded_with_dark():
    image = np.full((4, 8), 250.0)
    image[1, 2] = 10
    (target,) = read_targets(image, 8, invert=True)
    assert target.image[3, 2] == target.image.sum() == 240
