"""Frames with their geometry, and PtyLab's HDF5 layout for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from holo_lab.app.io.hdf5 import create_hdf5
from holo_lab.core.errors import HoloLabError, InputError
from holo_lab.core.storage import write_atomically
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import MAX_SOURCE_COUNT, ScanGeometry

_BLOCK_PIXEL_COUNT = 2**25
_SCALAR_RANGES = {"wavelength": (1e-12, 1e-2), "dxd": (1e-9, 1e-1), "zled": (1e-5, 1e5), "magnification": (1e-6, 1e5)}


@dataclass(frozen=True)
class PtychographyDataset:
    """The input of a reconstruction."""

    frames: FrameStack
    scan: ScanGeometry
    notes: tuple[str, ...] = ()
    """Warnings about the source, for the user."""
    simulated: bool = False
    has_pixel_size: bool = True
    """False if the pixel size at the sample is unknown, and `scan.pixel_m` is a placeholder."""
    is_aperture_scan: bool = False
    """Whether the LEDs of `scan` represent the positions of an aperture."""


def is_ptylab_file(path: Path) -> bool:
    """Return whether `path` is an HDF5 file, other than MATLAB's."""
    with translate_read_errors(path):
        return path.suffix.lower() != ".mat" and (path.suffix.lower() in (".h5", ".hdf5") or h5py.is_hdf5(path))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception to an `InputError` that names `path`: decoders raise every type on a damaged file."""
    try:
        yield
    except HoloLabError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} ({error}). Check that it is complete, and in the format that its name indicates."
        ) from error


def read_ptylab(path: Path, spool_directory: Path | None = None) -> PtychographyDataset:
    """Read the HDF5 file `path` in PtyLab's layout. `spool_directory` is as for `FrameStack`."""
    with translate_read_errors(path), h5py.File(path, "r") as file:
        stack = _get_real_dataset(file, "ptychogram")
        if stack.ndim != 3 or not stack.size:
            raise InputError(f"{path}: ptychogram has shape {stack.shape}. It must be (frames, rows, columns).")
        encoder = _get_real_dataset(file, "encoder")
        has_frames_last = len(stack) not in encoder.shape[:2] and stack.shape[2] in encoder.shape[:2]
        shape = (stack.shape[2], *stack.shape[:2]) if has_frames_last else stack.shape
        scalars = {name: _read_scalar(file, name, *limits) for name, limits in _SCALAR_RANGES.items()}
        na = _read_scalar(file, "NA", 1e-7, 1.7) if "NA" in file else None
        positions_m, source_frame_index = _read_encoder(path, encoder, shape[0])
        scan = ScanGeometry(
            positions_m=positions_m,
            height_m=scalars["zled"],
            wavelength_m=scalars["wavelength"],
            pixel_m=scalars["dxd"] / scalars["magnification"],
            na=na,
            source_frame_index=source_frame_index,
        )
        scan.validate_geometry(shape)
        notes = []
        if "orientation" in file and np.any(_get_real_dataset(file, "orientation")[()]):
            notes.append(
                "The file's `orientation` was not applied: the frames are used as stored, and the LED orientation is "
                "measured from the frames. Check the sign of the phase on a known feature."
            )
        return PtychographyDataset(
            frames=FrameStack(iter_last_axis(stack) if has_frames_last else stack, spool_directory),
            scan=scan,
            notes=tuple(notes),
            simulated=bool(file.attrs.get("simulated", False)),
            has_pixel_size=bool(file.attrs.get("to_scale", True)),
        )


def iter_last_axis(stack: h5py.Dataset) -> Iterator[np.ndarray]:
    """Yield the images `stack[:, :, index]`. They are read in blocks, because each read traverses the whole file."""
    step = max(1, _BLOCK_PIXEL_COUNT // (stack.shape[0] * stack.shape[1]))
    for start in range(0, stack.shape[2], step):
        yield from np.moveaxis(stack[:, :, start : start + step], 2, 0)


def _get_real_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in "uif" or dataset.shape is None:
        raise InputError(
            f'{file.filename} has no data set "{name}" of real numbers. '
            f"PtyLab's layout needs ptychogram, encoder, {', '.join(_SCALAR_RANGES)} at the root."
        )
    return dataset


def _read_scalar(file: h5py.File, name: str, minimum: float, maximum: float) -> float:
    dataset = _get_real_dataset(file, name)
    if dataset.size != 1 or not minimum <= (value := float(np.ravel(dataset[()])[0])) <= maximum:
        actual = dataset[()] if dataset.size == 1 else f"of shape {dataset.shape}"
        raise InputError(
            f"{file.filename}: {name} cannot be {actual}. "
            f"Give one number from {minimum:g} to {maximum:g}; lengths are in metres."
        )
    return value


def _read_encoder(path: Path, dataset: h5py.Dataset, frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each LED's position and frame index, from (frames, 2) or from (frames, LEDs, 2) padded with NaN."""
    if dataset.size > 2 * MAX_SOURCE_COUNT**2:
        raise InputError(f"{path}: encoder has shape {dataset.shape}. Give at most {MAX_SOURCE_COUNT} LEDs.")
    encoder = np.asarray(dataset[()], float)
    encoder = encoder.T if encoder.shape == (2, frame_count) != (2, 2) else encoder
    if encoder.ndim not in (2, 3) or (len(encoder), encoder.shape[-1]) != (frame_count, 2):
        raise InputError(
            f"{path}: encoder has shape {encoder.shape}, for {frame_count} frames. It must be ({frame_count}, 2)."
        )
    encoder = encoder.reshape(frame_count, -1, 2)
    is_source = np.isfinite(encoder).all(axis=2)
    if not (has_source := is_source.any(axis=1)).all():
        raise InputError(f"{path}: encoder has no finite position for frame {has_source.argmin() + 1}. Give one.")
    return encoder[is_source], np.nonzero(is_source)[0]


def write_ptylab(path: Path, dataset: PtychographyDataset) -> None:
    """Write `dataset` atomically as the HDF5 file `path`, in PtyLab's layout."""
    frames = dataset.frames
    with write_atomically(path) as temporary_path, create_hdf5(temporary_path) as file:
        stack = file.create_dataset("ptychogram", (frames.count, *frames.shape), np.float32)
        for index in range(frames.count):
            stack[index] = frames.read_image(index)
            file.check_writes()
        write_geometry(file, dataset, dataset.scan)


def write_geometry(file: h5py.File, dataset: PtychographyDataset, scan: ScanGeometry) -> None:
    """Write `scan` and the flags of `dataset` into `file`. The pixel size is at the sample, with magnification 1."""
    frame_indices = scan.source_frame_index
    indices_in_frame = np.arange(scan.source_count) - np.searchsorted(frame_indices, frame_indices)
    encoder = np.full((scan.frame_count, indices_in_frame.max() + 1, 2), np.nan)
    encoder[frame_indices, indices_in_frame] = scan.positions_m
    file["encoder"] = encoder if scan.is_multiplexed else encoder[:, 0]
    file.update(wavelength=scan.wavelength_m, dxd=scan.pixel_m, zled=scan.height_m, magnification=1.0)
    if scan.na:
        file["NA"] = scan.na
    file.attrs.update(simulated=dataset.simulated, to_scale=dataset.has_pixel_size)
