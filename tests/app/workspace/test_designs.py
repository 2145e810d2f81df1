import pytest
from PIL import Image, ImageDraw

from holo_lab.app.workspace.designs import Design, load_design, save_design

TRANSPARENT = (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("background", "colors", "is_inverted"),
    [
        ("white", ("black", "red"), True),
        ("lightgray", ("navy", "navy"), True),
        ("black", ("white", "red"), False),
        ("navy", ("white", "white"), False),
        (TRANSPARENT, ("black", "red"), True),
        (TRANSPARENT, ("black", "black"), False),
        (TRANSPARENT, ("white", "yellow"), False),
    ],
)
def test_every_part_of_a_logo_is_brighter_than_its_background(tmp_path, background, colors, is_inverted):
    image = Image.new("RGBA", (60, 40), background)
    for left, color in zip((10, 35), colors, strict=True):
        ImageDraw.Draw(image).rectangle((left, 10, left + 15, 30), color)
    image.save(tmp_path / "logo.png")
    save_design(tmp_path / "logo.holodesign", Design(100).with_image(tmp_path / "logo.png"))
    design = load_design(tmp_path / "logo.holodesign", 100)
    assert design.is_inverted == is_inverted
    assert design.image[0, 0] < 0.1 and design.image[20, [17, 42]].min() > 0.25
