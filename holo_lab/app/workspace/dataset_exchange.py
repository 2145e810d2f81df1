"""Export of data sets as .npz or HDF5, import of the paper's text files, and merging, all in constant memory."""

import hashlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from holo_lab.app.io.tables import read_text_matrix
from holo_lab.app.workspace.datasets import Dataset, DatasetHeader, DriftEntry, Pair, PairBatch
from holo_lab.app.workspace.frame_log import frame_log_exists
from holo_lab.app.workspace.model_store import ModelCompatibility
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Readout, Roi
from holo_lab.core.storage import FORMAT_VERSION, convert_to_json_dict, encode_record, get_timestamp, write_atomically

_BATCH_PIXEL_COUNT = 2_000_000
_COMMIT_INTERVAL_PAIRS = 1000
_NO_HOT_PIXELS = np.zeros((0, 2), np.int64)


def read_batches(dataset: Dataset, ids: np.ndarray, job: Job, stage: str) -> Iterator[PairBatch]:
    """Yield the pairs with `ids` in batches of a few megabytes, and report progress to `job` as `stage`."""
    roi = dataset.header.readout.roi
    size = max(1, _BATCH_PIXEL_COUNT // (roi.width * roi.height))
    for start in range(0, len(ids), size):
        job.report_progress(stage, start, len(ids))
        yield dataset.read_batch(ids[start : start + size])


def export_dataset(workspace: Workspace, name: str, path: str | Path, job: Job | None = None) -> int:
    """Write the data set `name` to `path`, which ends in .npz, .h5 or .hdf5, and return the number of pairs.

    The file has the arrays `f`, `image`, `pattern`, `power`, `id`, `confirmed`, `drift` and `metadata`.
    """
    path, job = Path(path).expanduser(), job or Job()
    write_file = {".npz": _write_npz, ".h5": _write_hdf5, ".hdf5": _write_hdf5}.get(path.suffix.lower())
    if write_file is None:
        raise InputError(f"Cannot infer the export format from the suffix of {path}. End it in .npz, .h5 or .hdf5.")
    with workspace.open_dataset(name) as dataset, write_atomically(path) as temporary_path:
        ids = dataset.read_index()[0]
        write_file(temporary_path, dataset, ids, job)
    return len(ids)


def import_dataset(
    workspace: Workspace, name: str, directory: str | Path, imaginary: bool = False, job: Job | None = None
) -> int:
    """Create the data set `name` from text files in the paper's layout, and return the number of pairs.

    Args:
        workspace: The destination workspace.
        name: The name of the new data set.
        directory: Holds `inFourier` (100·|f|), `out` (images, 0–255) and optionally `inFourierIm` (phases in radians).
        imaginary: Whether `inFourier` and `inFourierIm` hold 100 times the real and imaginary parts instead.
        job: Receives progress, and can cancel.
    """
    directory, job = Path(directory).expanduser(), job or Job()
    names = _list_pair_file_names(directory)
    grid, size = (len(_read_matrix(directory / part / names[0])) for part in ("inFourier", "out"))
    readout = Readout(
        roi=Roi(0, 0, size, size),
        exposure_s=0.0,
        dark_counts=0.0,
        dark_noise_counts=0.0,
        saturation_counts=255.0,
        hot_pixel_xy=_NO_HOT_PIXELS,
    )
    header = DatasetHeader(created=get_timestamp(), grid=grid, readout=readout, raw_dtype="<f4")
    amplitudes, pattern_id = np.full((grid, grid), np.inf), 0
    with _create_dataset_atomically(workspace, name, header) as dataset:
        for pair_id, file in enumerate(names):
            job.report_progress("importing", pair_id, len(names))
            f, image = _read_f(directory, file, grid, imaginary), _read_matrix(directory / "out" / file, size)
            if image.min() < 0 or image.max() > 255:
                raise InputError(
                    f"{directory / 'out' / file} has values from {image.min():g} to {image.max():g}, outside 0–255. "
                    "Scale the images to that range."
                )
            # The phase samples of a pattern are consecutive, and their amplitudes are equal up to rounding.
            if np.abs(np.abs(f) - amplitudes).max() > 0.02:
                amplitudes, pattern_id = np.abs(f), _compute_pattern_id(f)
            _add_pair(dataset, Pair(id=pair_id, pattern=pattern_id, f=f, raw=image))
    return len(names)


def merge_datasets(workspace: Workspace, name: str, sources: Sequence[str], job: Job | None = None) -> int:
    """Concatenate the data sets `sources` of one bench as the new data set `name`, and return the number of pairs."""
    job = job or Job()
    if len(set(sources)) < max(2, len(sources)):
        raise InputError(f"sources must be two or more different data sets, not {list(sources)}. Name each once.")
    with ExitStack() as stack:
        parts = [stack.enter_context(workspace.open_dataset(source)) for source in sources]
        header = _merge_headers(parts)
        merged = stack.enter_context(_create_dataset_atomically(workspace, name, header))
        total_count, merged_count, first_id = sum(map(len, parts)), 0, 0
        for part in parts:
            source_pattern_id, pattern_id = None, 0
            same_readout = encode_record(part.header.readout) == encode_record(header.readout)
            for pair in part.iter_pairs(part.read_index()[0]):
                job.report_progress("merging", merged_count, total_count)
                if pair.pattern != source_pattern_id:
                    source_pattern_id, pattern_id = pair.pattern, _compute_pattern_id(pair.f)
                raw = pair.raw if same_readout else _convert_raw_frame(header.readout, pair.raw, part.header.readout)
                _add_pair(merged, pair._replace(id=first_id + pair.id, pattern=pattern_id, raw=raw))
                merged_count += 1
            for entry in part.read_drift_log():
                merged.log_drift(replace(entry, next_id=first_id + entry.next_id))
            first_id += part.next_id
    return merged_count


def _get_column_layouts(header: DatasetHeader, pair_count: int) -> dict[str, tuple[tuple[int, ...], str]]:
    """Return the shape and dtype of each field of `PairBatch` in an export of `pair_count` pairs."""
    return {
        "f": ((pair_count, header.grid, header.grid), "<c8"),
        "image": ((pair_count, *header.readout.roi.shape), "<f4"),
        "pattern": ((pair_count,), "<i8"),
        "power": ((pair_count,), "<f4"),
    }


def _serialize_metadata(dataset: Dataset) -> str:
    header, geometry = dataset.header, dataset.header.geometry
    document = {
        "format": FORMAT_VERSION,
        "name": dataset.name,
        "created": header.created,
        "simulated": geometry.bench.simulated if geometry else None,
        "bench": convert_to_json_dict(geometry.bench) if geometry else None,
        "mapping": convert_to_json_dict(geometry.encoder) if geometry else None,
        "readout": convert_to_json_dict(header.readout),
        "sampling": convert_to_json_dict(header.sampling) if header.sampling else None,
    }
    return json.dumps(document)


def _create_drift_table(dataset: Dataset) -> np.ndarray:
    row_dtype = [(column.name, "<i8" if column.type is int else "<f8") for column in fields(DriftEntry)]
    return np.array([astuple(entry) for entry in dataset.read_drift_log()], row_dtype)


def _collect_small_arrays(dataset: Dataset, ids: np.ndarray) -> dict[str, Any]:
    """Return the arrays of an export that are not streamed, by name."""
    return {
        "id": ids,
        "confirmed": dataset.compute_confirmed_mask(ids),
        "drift": _create_drift_table(dataset),
        "metadata": _serialize_metadata(dataset),
    }


def _write_npz(path: Path, dataset: Dataset, ids: np.ndarray, job: Job) -> None:
    with path.open("wb") as file:
        np.savez(file, **_collect_small_arrays(dataset, ids))
    with zipfile.ZipFile(path, "a") as archive:
        # Zip members are written sequentially, so each column needs its own pass over the data set.
        for key, (shape, dtype) in _get_column_layouts(dataset.header, len(ids)).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
                for batch in read_batches(dataset, ids, job, f"exporting {key}"):
                    member.write(getattr(batch, key).astype(dtype, copy=False).tobytes())


def _write_hdf5(path: Path, dataset: Dataset, ids: np.ndarray, job: Job) -> None:
    from holo_lab.app.io.hdf5 import create_hdf5

    with create_hdf5(path) as file:
        for key, value in _collect_small_arrays(dataset, ids).items():
            file[key] = value
        columns = {
            key: file.create_dataset(key, *layout)
            for key, layout in _get_column_layouts(dataset.header, len(ids)).items()
        }
        start = 0
        for batch in read_batches(dataset, ids, job, "exporting"):
            for key, column in columns.items():
                column[start : start + len(batch.f)] = getattr(batch, key)
            file.check_writes()
            start += len(batch.f)


def _list_pair_file_names(directory: Path) -> list[str]:
    names = {
        part: {path.name for path in (directory / part).glob("[!.]*.[tT][xX][tT]")}
        for part in ("inFourier", "out", "inFourierIm")
        if part != "inFourierIm" or (directory / part).is_dir()
    }
    all_names = set.union(*names.values())
    for part, present in names.items():
        if not present:
            raise InputError(
                f"There are no .txt files in {directory / part}. Choose a directory that contains inFourier and out."
            )
        if missing := all_names - present:
            raise InputError(
                f"{directory / part} lacks {len(missing)} of the files that the other directories have, such as "
                f"{min(missing)}. Restore them, or remove their counterparts."
            )
    return sorted(all_names, key=lambda name: (len(name), name))


def _read_matrix(path: Path, size: int | None = None) -> np.ndarray:
    matrix = read_text_matrix(path)
    size = size or max(2, len(matrix))
    if matrix.shape != (size, size) or not np.isfinite(matrix).all():
        raise InputError(f"{path} must hold {size} rows of {size} finite numbers. Repair or remove it.")
    return matrix


def _read_f(directory: Path, file: str, grid: int, imaginary: bool) -> np.ndarray:
    first, second_path = _read_matrix(directory / "inFourier" / file, grid) / 100, directory / "inFourierIm" / file
    second = _read_matrix(second_path, grid) if second_path.exists() else np.zeros_like(first)
    if imaginary:
        return first + 1j * second / 100
    if np.abs(second).max() > 2 * np.pi + 0.1:
        raise InputError(
            f"{second_path} does not hold phases in radians. If it holds imaginary parts, add --imaginary."
        )
    return first * np.exp(1j * second)


def _merge_headers(parts: list[Dataset]) -> DatasetHeader:
    first = parts[0]
    expected = ModelCompatibility.from_dataset_header(first.header)
    for part in parts[1:]:
        if (actual := ModelCompatibility.from_dataset_header(part.header)) != expected:
            raise InputError(
                f'"{first.name}" is from {expected}, but "{part.name}" is from {actual}. '
                "Merge only data sets from one bench, with the same sizes."
            )
    header = replace(first.header, created=get_timestamp(), sampling=None, pattern_count=0)
    if len({(encode_record(part.header.readout), part.header.raw_dtype) for part in parts}) == 1:
        return header
    return replace(header, readout=replace(header.readout, hot_pixel_xy=_NO_HOT_PIXELS), raw_dtype="<f4")


def _convert_raw_frame(readout: Readout, raw: np.ndarray, source: Readout) -> np.ndarray:
    """Convert a frame of `source` to the same fraction of full scale above the dark level of `readout`."""
    return source.convert_to_counts(raw) * (readout.full_scale / source.full_scale) + readout.dark_counts


def _compute_pattern_id(f: np.ndarray) -> int:
    """Hash the amplitudes of `f`, so that a pattern that is in two sources is never in both training and validation."""
    amplitudes = np.rint(np.abs(f) * 1e4).astype("<i8")
    return int.from_bytes(hashlib.sha256(amplitudes.tobytes()).digest()[:6])


@contextmanager
def _create_dataset_atomically(workspace: Workspace, name: str, header: DatasetHeader) -> Iterator[Dataset]:
    """Yield a new data set, which appears in the workspace only if the block succeeds."""
    path = workspace.get_dataset_path(name)
    if frame_log_exists(path):
        raise InputError(f'There is a data set "{name}" already. Choose another name.')
    with write_atomically(path) as temporary_path, Dataset.create_log(temporary_path, header) as dataset:
        yield dataset
        dataset.commit_writes()


def _add_pair(dataset: Dataset, pair: Pair) -> None:
    dataset.add_pair(pair)
    if pair.id % _COMMIT_INTERVAL_PAIRS == 0:
        dataset.commit_writes()
