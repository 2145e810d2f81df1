from dataclasses import replace

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import io

from holo_lab.app.ptychography.dataset import PtychographyDataset
from holo_lab.core.errors import InputError, StorageError
from holo_lab.models.ptychography import frame_stack
from tests.support import ptychograms

SCAN = ptychograms.create_led_array(3)
COUNTS = np.random.default_rng(0).integers(0, 4000, (9, 20, 24)).astype(np.uint16)
OPTICS_TOML = "wavelength_nm = 532\nna = 0.1\npixel_um = 6.5\nmagnification = 4\nheight_mm = 90\n"
GRID_TOML = OPTICS_TOML + "leds = 3\npitch_mm = 4\n"


def assert_dataset_equal(dataset, scan=SCAN, counts=COUNTS):
    np.testing.assert_allclose([dataset.frames.read_image(i) for i in range(len(counts))], counts, rtol=1e-5)
    np.testing.assert_allclose(dataset.scan.window_centres, scan.window_centres, atol=1e-9)
    assert dataset.scan.pupil_radius == pytest.approx(scan.pupil_radius)
    np.testing.assert_array_equal(dataset.scan.source_frame_index, scan.source_frame_index)


def write_frame_directory(path, suffix, write=lambda path, frame: Image.fromarray(frame).save(path)):
    path.mkdir()
    for index, frame in enumerate(COUNTS, 5):
        write(path / f"led {index}{suffix}", frame)
    (path / "._led 1.png").write_text("AppleDouble metadata")


def write_matlab_73(path, axes=(0, 2, 1)):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["stack"] = COUNTS.transpose(axes)


WRITERS = {
    "a.tif": lambda path: tifffile.imwrite(path, COUNTS),
    "lzw.TIFF": lambda path: tifffile.imwrite(path, COUNTS, compression="lzw"),
    "large.tif": lambda path: tifffile.imwrite(path, COUNTS, imagej=True, truncate=True),
    "grey in colour.tif": lambda path: tifffile.imwrite(path, np.stack([COUNTS] * 3, -1), photometric="rgb"),
    "a.npy": lambda path: np.save(path, COUNTS),
    "a.mat": lambda path: io.savemat(path, {"stack": COUNTS.transpose(1, 2, 0), "note": 3}),
    "new.mat": write_matlab_73,
    "frames first.mat": lambda path: write_matlab_73(path, (2, 1, 0)),
    "pngs": lambda path: write_frame_directory(path, ".PNG"),
    "pngs in 16-bit colour": lambda path: write_frame_directory(
        path, ".png", lambda path, frame: path.write_bytes(imagecodecs.png_encode(np.stack([frame] * 3, -1)))
    ),
    "tiffs": lambda path: write_frame_directory(path, ".tif"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_stack_format_gives_the_same_dataset(service, run_fp_command, tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    with pytest.raises(InputError, match="--geometry"):
        service.open(path)
    ((path if path.is_dir() else tmp_path) / "geometry.toml").write_text(GRID_TOML.replace("na", "NA"), "utf-8-sig")
    assert run_fp_command("convert", path, tmp_path / "out.hdf5")["frames"] == 9
    assert_dataset_equal(service.open(tmp_path / "out.hdf5"))
    assert "new file" in run_fp_command("convert", path, tmp_path / "out.hdf5", status=1)


@pytest.mark.parametrize("name", ["a.tif", "lzw.TIFF", "a.npy", "a.mat", "new.mat"])
@pytest.mark.parametrize("fraction", [0, 0.0005, 0.02, 0.6])
def test_truncated_file_is_rejected(service, tmp_path, name, fraction):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    (tmp_path / "geometry.toml").write_text(GRID_TOML)
    with pytest.raises(InputError):
        service.open(path)


def test_hdf5_stack_may_have_its_frames_last(service, tmp_path):
    assert_dataset_equal(
        service.open(ptychograms.write_ptylab_file(tmp_path / "a.h5", COUNTS.transpose(1, 2, 0), SCAN))
    )


@pytest.mark.parametrize("name", ["a overview.png", "thumbnail.jpg", "led 14.png"])
def test_error_names_an_extra_image_in_a_directory(service, tmp_path, name):
    write_frame_directory(path := tmp_path / "frames", ".png")
    (path / "geometry.toml").write_text(GRID_TOML)
    Image.new("L", (50, 40)).save(path / name)
    with pytest.raises(InputError, match=f"10 images.*: {name}\\. "):
        service.open(path)


def test_led_axes_give_the_direction_of_the_arrays_axes_in_the_frames(service, tmp_path):
    y, x = SCAN.positions_m.T
    for axes, rows_and_columns in {"+x-y": (-y, x), "+Y, -X": (x, -y)}.items():
        (tmp_path / "g.toml").write_text(f'{GRID_TOML}led_axes = "{axes}"')
        expected = replace(SCAN, positions_m=np.transpose(rows_and_columns))
        assert_dataset_equal(service.open(COUNTS, tmp_path / "g.toml"), expected)


def test_array_is_opened_with_a_geometry_file(service, tmp_path):
    (tmp_path / "g.toml").write_text(GRID_TOML)
    assert_dataset_equal(service.open(COUNTS, tmp_path / "g.toml"))
    assert_dataset_equal(service.open(COUNTS.transpose(1, 2, 0), tmp_path / "g.toml"))
    with pytest.raises(InputError, match="three axes"):
        service.open(COUNTS[0], tmp_path / "g.toml")
    with pytest.raises(InputError, match="no geometry"):
        service.reconstruct(COUNTS)


def test_matlab_file_with_invalid_data_type_is_rejected(service, tmp_path):
    io.savemat(path := tmp_path / "a.mat", {"stack": COUNTS})
    data = bytearray(path.read_bytes())
    data[-COUNTS.nbytes - 8] = 200
    path.write_bytes(data)
    (tmp_path / "geometry.toml").write_text(GRID_TOML)
    with pytest.raises(InputError, match="damaged"):
        service.open(path)


@pytest.mark.parametrize("name", ["a.tif", "a.npy", "a.mat", "a.hdf5", "pngs/led 7.PNG"])
def test_error_names_a_file_in_the_wrong_format(service, tmp_path, name):
    write_frame_directory(tmp_path / "pngs", ".PNG")
    (tmp_path / "g.toml").write_text(GRID_TOML)
    (tmp_path / name).write_bytes(b"%PDF-1.4" + np.random.default_rng(0).bytes(3000))
    with pytest.raises(InputError, match=f"Cannot read .*{name.split('/')[-1]}"):
        service.open(tmp_path / name.split("/")[0], None if "hdf5" in name else tmp_path / "g.toml")


def test_multiplexed_led_table_round_trips_through_hdf5(service, tmp_path):
    scan = replace(SCAN, source_frame_index=np.array([0, 0, 1, 2, 3, 4, 4, 4, 5]))
    rows = [
        f"{frame + 1};{y * 1e3};{x * 1e3}"
        for (y, x), frame in zip(scan.positions_m, scan.source_frame_index, strict=True)
    ]
    (tmp_path / "leds.csv").write_text("\n".join(["My LEDs", "Frame;Y (mm);X (mm)", *rows]))
    (tmp_path / "a.toml").write_text(OPTICS_TOML + 'positions = "leds.csv"\nvalues = "Amplitude"')
    np.save(tmp_path / "a.npy", np.sqrt(COUNTS[:6]))
    service.convert(tmp_path / "a.npy", tmp_path / "a.h5")
    assert_dataset_equal(service.open(tmp_path / "a.h5"), scan, COUNTS[:6])
    for titles in ("frame;y (µm);x (µm)", "x;y;z"):
        (tmp_path / "leds.csv").write_text("\n".join([titles, *rows]), "utf-8")
        with pytest.raises(InputError, match="x and y in mm"):
            service.open(tmp_path / "a.npy")


@pytest.mark.skipif(not ptychograms.BLOOD_SMEAR.exists(), reason="the blood smear is not in ../shared/data")
def test_blood_smear_matlab_and_hdf5_files_agree(service, tmp_path):
    text = "na = 0.1\npixel_um = 1.845\nheight_mm = 90.88\nleds = 15\npitch_mm = 4\nslide_mm = 1"
    (tmp_path / "g.toml").write_text(text)
    original = service.open(ptychograms.BLOOD_SMEAR / "bloodsmear_green.mat", tmp_path / "g.toml")
    converted = service.open(ptychograms.BLOOD_SMEAR / "green.hdf5")
    np.testing.assert_allclose(original.scan.positions_m, converted.scan.positions_m, atol=2e-6)
    np.testing.assert_allclose(original.frames.read_image(30), converted.frames.read_image(30), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRID_TOML.replace("height_mm", "height"), 'mean "height_mm"'),
        (GRID_TOML.replace("wavelength_nm = 532", ""), "wavelength_nm is missing"),
        (GRID_TOML.replace("0.1", "0,1"), "Cannot read the geometry"),
        (GRID_TOML.replace("= 4\n", "= nan\n"), "cannot be used"),
        (GRID_TOML.replace("leds = 3", "leds = 5"), "9 frames, but LEDs for 25"),
        (GRID_TOML.replace("leds = 3", "leds = 2"), "but more frames"),
        (GRID_TOML.replace("leds = 3", "leds = 200"), "at most 4096"),
        (GRID_TOML.replace("532", "0.532"), "units"),
        (GRID_TOML + 'order = "zigzag"', "serpentine"),
        (GRID_TOML + 'led_axes = "up"', "led_axes cannot be"),
        (OPTICS_TOML, "either leds"),
    ],
)
def test_error_names_the_invalid_geometry_key(service, tmp_path, text, message):
    np.save(tmp_path / "a.npy", COUNTS)
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        service.open(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder": None}, '"encoder"'),
        ({"encoder": SCAN.positions_m[:5]}, "for 9 frames"),
        ({"encoder": SCAN.positions_m * np.nan}, "frame 1"),
        ({"encoder": SCAN.positions_m * 0}, "same direction"),
        ({"encoder": SCAN.positions_m + 0.03}, "bright field"),
        ({"wavelength": 532}, "metres"),
        ({"zled": "far"}, '"zled"'),
        ({"NA": [0.1, 0.2]}, "NA cannot be"),
        ({"ptychogram": COUNTS[0]}, "frames, rows, columns"),
        ({"ptychogram": COUNTS * 0}, "no light"),
        ({"ptychogram": COUNTS * np.where(np.arange(9) == 4, np.nan, 1)[:, None, None]}, "Frame 5"),
        ({"ptychogram": COUNTS[:, :8]}, "16 pixels"),
    ],
)
def test_error_names_the_invalid_hdf5_entry(run_fp_command, tmp_path, changes, message):
    path = ptychograms.write_ptylab_file(tmp_path / "a.hdf5", COUNTS, SCAN, **changes)
    assert message in run_fp_command("reconstruct", path, "--out", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_oversized_field_is_rejected_before_reading(service, tmp_path):
    with h5py.File(ptychograms.write_ptylab_file(tmp_path / "a.hdf5", None, SCAN), "a") as file:
        file.create_dataset("ptychogram", (9, 10**5, 10**5), "f4", chunks=True)
    with pytest.raises(InputError, match="Crop"):
        service.open(tmp_path / "a.hdf5")


def test_invalid_arguments_are_rejected_before_reconstruction(service, run_fp_command, tmp_path):
    path = ptychograms.write_ptylab_file(
        tmp_path / "a.hdf5", COUNTS, SCAN, orientation=4, wavelength=[[SCAN.wavelength_m]]
    )
    assert "orientation" in service.open(path).notes[0]
    for arguments, message in [
        (["--method", "best"], "wirtinger"),
        (["--iterations", 3], "takes no"),
        (["--na", 9], "NA"),
    ]:
        assert message in run_fp_command("reconstruct", path, "--out", tmp_path / "out", *arguments, status=1)
    assert "no file" in run_fp_command("reconstruct", tmp_path / "b.hdf5", "--out", tmp_path / "out", status=1)
    assert "fp --help" in run_fp_command(status=1)
    with pytest.raises(StorageError):
        service.reconstruct(path, path / "out", watch=pytest.fail)


def test_large_stack_is_spooled_to_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(frame_stack, "_MAX_IN_MEMORY_BYTES", 100)
    frames = frame_stack.FrameStack(iter(COUNTS), tmp_path)
    assert_dataset_equal(PtychographyDataset(frames, SCAN))
    assert not list(tmp_path.iterdir())
    np.testing.assert_allclose(
        (frames.read_amplitudes((3, 7), 16) * frames.amplitude_scale) ** 2, COUNTS[:, 3:19, 7:23], rtol=1e-5
    )
