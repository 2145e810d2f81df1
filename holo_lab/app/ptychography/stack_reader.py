"""Read frames whose geometry is in a separate file: TIFF stacks, image directories, MATLAB files and arrays."""

import pickle
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from holo_lab.app.ptychography.dataset import PtychographyDataset, iter_last_axis, translate_read_errors
from holo_lab.app.ptychography.geometry_file import GeometryFileSettings, read_geometry
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.images import TIFF_SUFFIXES, iter_image_pages
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import ScanGeometry

_IMAGE_SUFFIXES = (*TIFF_SUFFIXES, ".png", ".bmp", ".pgm", ".jpg", ".jpeg")
_LOAD_MATLAB_SCRIPT = "import pickle, sys, scipy.io; pickle.dump(scipy.io.loadmat(sys.argv[1]), sys.stdout.buffer)"


def read_stack(path: Path, geometry_path: Path | None, spool_directory: Path | None = None) -> PtychographyDataset:
    """Read a file or a directory of frames.

    Args:
        path: A TIFF stack, a .mat or .npy file, or a directory of images.
        geometry_path: The geometry file. If None, it is looked up beside `path`.
        spool_directory: As for `FrameStack`.
    """
    suffix = None if path.is_dir() else path.suffix.lower()
    if suffix not in (None, ".mat", ".npy", *TIFF_SUFFIXES):
        raise InputError(
            f"{path} has an unknown format. Give HDF5, a TIFF stack, .mat, .npy, or a directory of frames."
        )
    geometry_path = geometry_path or _find_geometry_file(path)
    with translate_read_errors(path), ExitStack() as open_files:
        variables = _load_matlab_variables(path, open_files) if suffix == ".mat" else {}
        settings, scan = read_geometry(geometry_path, _extract_geometry_defaults(variables))
        if suffix == ".mat":
            images = _split_frames(_select_stack_variable(variables, settings, path), scan, preferred_axis=2)
        elif suffix == ".npy":
            images = _split_frames(np.lib.format.open_memmap(path, "r"), scan, preferred_axis=0)
        else:
            paths = _list_frame_files(path, scan.frame_count) if path.is_dir() else [path]
            images = chain.from_iterable(map(iter_image_pages, paths))
        return _create_dataset(images, settings, scan, spool_directory)


def convert_array(stack: np.ndarray, geometry_path: Path, spool_directory: Path | None = None) -> PtychographyDataset:
    """Return the dataset that `read_stack` would read if `stack` were saved as a .npy file."""
    settings, scan = read_geometry(geometry_path, {})
    return _create_dataset(_split_frames(stack, scan, preferred_axis=0), settings, scan, spool_directory)


def _create_dataset(
    images: Iterable[np.ndarray], settings: GeometryFileSettings, scan: ScanGeometry, spool_directory: Path | None
) -> PtychographyDataset:
    frames = FrameStack(_iter_intensities(images, settings, scan), spool_directory)
    scan.validate_geometry((frames.count, *frames.shape))
    return PtychographyDataset(frames=frames, scan=scan)


def _find_geometry_file(path: Path) -> Path:
    paths = [path / "geometry.toml"] if path.is_dir() else [path.with_suffix(".toml"), path.with_name("geometry.toml")]
    for geometry_path in filter(Path.exists, paths):
        return geometry_path
    raise InputError(
        f"{path} does not say how its frames were taken, and there is no {paths[0]}. A geometry file has the keys "
        "wavelength_nm, na, pixel_um, magnification, height_mm, leds, pitch_mm and order.",
        Remedy.SET_GEOMETRY_FILE,
    )


def _list_frame_files(directory: Path, frame_count: int) -> list[Path]:
    """Return the image files in natural sort order, in which 2 precedes 10. More than `frame_count` are an error."""
    paths = [path for path in directory.glob("[!.]*") if path.suffix.lower() in _IMAGE_SUFFIXES]
    if not paths:
        raise InputError(f"{directory} contains no frames. Give a directory of {', '.join(_IMAGE_SUFFIXES)} files.")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.lower()))
    patterns = [re.sub(r"-?\d+", "0", path.name.lower()) for path in paths]
    common_pattern, common_count = Counter(patterns).most_common(1)[0]
    extra_paths = [path for path, pattern in zip(paths, patterns, strict=True) if pattern != common_pattern]
    if len(paths) > frame_count:
        is_series = extra_paths and 2 * common_count > len(paths)
        names = [path.name for path in (extra_paths if is_series else paths[frame_count:])]
        raise InputError(
            f"{directory} has {len(paths)} images, but there are LEDs for {frame_count} frames. "
            f"{'Not named like the others' if is_series else 'Last in order'}: {', '.join(names[:5])}"
            f"{', ...' * (len(names) > 5)}. Remove what is not a frame, or correct the geometry."
        )
    return paths


def _load_matlab_variables(path: Path, open_files: ExitStack) -> dict[str, Any]:
    if h5py.is_hdf5(path):
        return dict(open_files.enter_context(h5py.File(path, "r")))
    # One corrupt byte can crash scipy's reader, and this process must survive because it controls the laser.
    process = subprocess.run([sys.executable, "-P", "-c", _LOAD_MATLAB_SCRIPT, path.absolute()], capture_output=True)
    if process.returncode:
        raise ValueError("it is damaged, not from MATLAB, or too large for the memory")
    return dict(pickle.loads(process.stdout))


def _extract_geometry_defaults(variables: dict[str, Any]) -> dict[str, Any]:
    """Return the geometry keys that a MATLAB file in the layout of Zheng's group provides."""
    if "imlow_HDR" not in variables:
        return {}
    names = {"wlength", "xint", "yint", "theta"} & variables.keys()
    scalars = {name: float(np.ravel(variables[name])[0]) for name in names}
    defaults = {
        "variable": "imlow_HDR",
        "values": "amplitude",
        "order": "spiral",
        "rotation_deg": scalars.get("theta", 0),
        "offset_mm": (scalars.get("xint", 0), scalars.get("yint", 0)),
    }
    return defaults | ({"wavelength_nm": scalars["wlength"] * 1e9} if "wlength" in scalars else {})


def _select_stack_variable(variables: dict[str, Any], settings: GeometryFileSettings, path: Path) -> Any:
    names = [name for name, value in variables.items() if getattr(value, "ndim", 0) == 3]
    if settings.variable in names or (len(names) == 1 and not settings.variable):
        return variables[settings.variable or names[0]]
    raise InputError(
        f"The three-dimensional variables in {path} are: {', '.join(names) or 'none'}. "
        'Name one in the geometry file, as variable = "NAME".'
    )


def _split_frames(stack: Any, scan: ScanGeometry, preferred_axis: int) -> Iterable[np.ndarray]:
    """Split `stack` along axis 0 or 2, whichever has the scan's frame count. `preferred_axis` breaks a tie."""
    if isinstance(stack, h5py.Dataset):  # MATLAB 7.3 stores its axes in reverse
        is_last = len(stack) != scan.frame_count == stack.shape[2]
        return (frame.T for frame in (iter_last_axis(stack) if is_last else stack))
    if stack.ndim != 3:
        raise InputError(f"The array has shape {stack.shape}. Give a stack of frames, with three axes.")
    axes = (axis for axis in (preferred_axis, 2 - preferred_axis) if stack.shape[axis] == scan.frame_count)
    return np.moveaxis(stack, next(axes, preferred_axis), 0)


def _iter_intensities(
    images: Iterable[np.ndarray], settings: GeometryFileSettings, scan: ScanGeometry
) -> Iterator[np.ndarray]:
    for index, image in enumerate(images):
        if index == scan.frame_count:
            raise InputError(f"There are LEDs for {index} frames, but more frames. Keep exactly one for each LED.")
        if image.ndim == 3 and image.shape[2] in (3, 4):
            if not settings.channel and np.ptp(image[..., :3], axis=2).any():
                raise InputError('The frames are in colour. Name a channel in the geometry file: channel = "green".')
            image = image[..., ("red", "green", "blue").index(settings.channel or "red")]
        if index == 0 and image.ndim == 2:
            scan.validate_geometry((scan.frame_count, *image.shape))
        if image.dtype.kind in "uif":
            image = image.astype(np.float32) ** (2 if settings.values == "amplitude" else 1) - settings.dark_counts
        yield image
