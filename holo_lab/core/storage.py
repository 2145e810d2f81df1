"""Atomic file writes, and the stored form of a record: versioned JSON, with its arrays in safetensors."""

import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from holo_lab.core.errors import StorageError

FORMAT_VERSION = 2
RECORD_FILE, ARRAYS_FILE = "record.json", "arrays.safetensors"

T = TypeVar("T")


def _serialize_array(array: np.ndarray, info: SerializationInfo) -> Any:
    arrays: Any = info.context
    if arrays is None:
        return array.tolist()
    key = f"array{len(arrays)}"
    arrays[key] = np.ascontiguousarray(array)
    return key


def _deserialize_array(key: str, info: ValidationInfo) -> np.ndarray:
    arrays: Any = info.context
    return arrays[key]


Array = Annotated[np.ndarray, PlainValidator(_deserialize_array), PlainSerializer(_serialize_array)]
"""The type of an array field in a stored dataclass. Complex arrays must be complex64."""

_get_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def stored_record(kind: str | None = None, /, **stored_keys: str) -> Callable[[type[T]], type[T]]:
    """Decorate a dataclass that is stored, to separate its stored names from its identifiers.

    Loading rejects unknown keys, so a field that is renamed without a stored key fails instead of taking its default.

    Args:
        kind: The `kind` in the stored document. Records that only occur inside other records have none.
        **stored_keys: The JSON key of each field whose key differs from its name.
    """

    def configure_class(record_type: Any) -> Any:
        record_type.STORED_KIND = kind
        record_type.__pydantic_config__ = ConfigDict(
            extra="forbid", alias_generator=lambda name: stored_keys.get(name, name)
        )
        return record_type

    return configure_class


def get_timestamp() -> str:
    """Return the local time in ISO 8601 format, with its UTC offset."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def convert_to_json_dict(record: object) -> dict[str, Any]:
    """Return a dataclass's fields under their stored keys, with real arrays as nested lists."""
    return _get_adapter(type(record)).dump_python(record, mode="json", by_alias=True)


def encode_record(record: Any) -> tuple[str, bytes]:
    """Return a `stored_record` dataclass as (JSON text, safetensors bytes)."""
    arrays: dict[str, np.ndarray] = {}
    fields = _get_adapter(type(record)).dump_python(record, mode="json", by_alias=True, context=arrays)
    document = {"format": FORMAT_VERSION, "kind": record.STORED_KIND, "record": fields}
    return json.dumps(document, indent=1), safetensors.numpy.save(arrays)


def decode_record(record_type: type[T], text: str | bytes, arrays: bytes, source: Path) -> T:
    """Invert `encode_record`. Raises `StorageError`, which names `source`, if the record is not a valid one."""
    expected_kind = cast(Any, record_type).STORED_KIND
    try:
        document = json.loads(text)
        if document["format"] > FORMAT_VERSION:
            raise StorageError(
                f"{source} was written by a newer holo-lab (format {document['format']}; this version reads up to "
                f"{FORMAT_VERSION}). Update holo-lab to open it."
            )
        if document["kind"] != expected_kind:
            raise StorageError(f"{source} holds a {document['kind']}, not a {expected_kind}. Choose another file.")
        return _get_adapter(record_type).validate_python(document["record"], context=safetensors.numpy.load(arrays))
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise StorageError(f"{source} is damaged, or is not from holo-lab. Restore it from a backup.") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename the file or directory created there to `path` on success."""
    temporary_path = path.absolute().parent / f".{uuid.uuid4().hex[:8]}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        if path.is_dir() and not temporary_path.is_dir():
            raise StorageError(f"Cannot write {path}: it is a directory. Give the name of a file.")
        for file in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. Check the free space and the directory's permissions."
        ) from error
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path, ignore_errors=True)
        elif temporary_path.exists():
            temporary_path.unlink()


def save_record(directory: Path, record: object, files: Mapping[str, bytes] | None = None) -> None:
    """Store `record`, and any further `files` by file name, as the new `directory`."""
    text, arrays = encode_record(record)
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        for name, content in {RECORD_FILE: text.encode(), ARRAYS_FILE: arrays, **(files or {})}.items():
            (temporary_path / name).write_bytes(content)


def load_record(record_type: type[T], directory: Path) -> T:
    """Return the record that `save_record` stored as `directory`."""
    try:
        text, arrays = (directory / RECORD_FILE).read_bytes(), (directory / ARRAYS_FILE).read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot read {error.filename}: {error.strerror}. Restore it from a backup.") from error
    return decode_record(record_type, text, arrays, directory)


def serialize_to_zip(record: object) -> bytes:
    """Return `record` as an uncompressed zip archive of the two files that `save_record` writes."""
    file, (text, arrays) = io.BytesIO(), encode_record(record)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(RECORD_FILE, text)
        archive.writestr(ARRAYS_FILE, arrays)
    return file.getvalue()


def load_from_zip(record_type: type[T], path: Path) -> T:
    """Return the record in the file `path`, which holds the output of `serialize_to_zip`."""
    try:
        with zipfile.ZipFile(path) as archive:
            # A small compressed file could expand to an arbitrary size.
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise zipfile.BadZipFile("it is compressed")
            return decode_record(record_type, archive.read(RECORD_FILE), archive.read(ARRAYS_FILE), path)
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise StorageError(f"Cannot read {path} ({error}). Give the file as holo-lab wrote it.") from error
