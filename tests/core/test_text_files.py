from pathlib import Path

import pytest

from holo_lab.app.config.bench_file import read_bench_file
from holo_lab.app.config.editing import read_bench_text, save_sample_zernike_terms
from holo_lab.app.io.spot_table import read_spot_table
from holo_lab.app.ptychography.geometry_file import read_geometry
from holo_lab.core.errors import InputError
from holo_lab.core.text_files import read_text_file

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_is_decoded_exactly(tmp_path, encoding):
    for title in ("", "µ", "x (µm);y (µm)", "# 20 °C ± 0,5", "Größe ×2 ½ €", "# coding: ascii, für"):
        for text in (title, f"{title}\n1;2\n", "300;400\n" * 900 + title):
            (tmp_path / "table.csv").write_bytes(text.replace("\n", "\r\n").encode(encoding))
            assert read_text_file(tmp_path / "table.csv") == text


@pytest.mark.parametrize("content", [b"PK\x03\x04\x14\x00\x00\x00", b"\x81\x8d\xff", "x,y".encode("utf-16-le")])
def test_binary_file_is_rejected(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(InputError, match="is not text"):
        read_text_file(tmp_path / "table.csv")


@pytest.mark.parametrize(("name", "second_x"), [("cp1252_title.csv", 340.5), ("utf16.txt", 340)])
def test_spot_list_from_excel_is_read(name, second_x):
    spots = read_spot_table(Path(__file__).parents[1] / "inputs" / name).spots
    assert spots.xy.tolist() == [[300, 300], [second_x, 300]]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_bench_file_and_geometry_file_are_read(tmp_path, encoding):
    (path := tmp_path / "bench.toml").write_text("# 8 µm\n[slm]\ndriver='screen'\nflatness_file='Maß.bmp'\n", encoding)
    assert read_bench_text(path).startswith("# 8 µm\n")
    save_sample_zernike_terms(path, {"spherical": 0.5})
    assert read_bench_file(path).slm.flatness_file == "Maß.bmp" and "8 µm" in path.read_text("utf-8")
    path.write_text("# in µm\npixel_um=2\nwavelength_nm=500\nheight_mm=80\nleds=3\npitch_mm=4\n", encoding)
    assert read_geometry(path, {})[0].pixel_um == 2
