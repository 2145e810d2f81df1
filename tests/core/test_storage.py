import json
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest

from holo_lab.core.errors import StorageError
from holo_lab.core.storage import (
    RECORD_FILE,
    Array,
    load_from_zip,
    load_record,
    save_record,
    serialize_to_zip,
    stored_record,
    write_atomically,
)


@stored_record("Note")
@dataclass(frozen=True)
class Note:
    text: str
    values: Array


@stored_record("Other")
@dataclass(frozen=True)
class Other:
    text: str


NOTE = Note("Größe = 3 µm", np.arange(6, dtype=np.complex64).reshape(2, 3).T * 1j)


def test_a_record_round_trips_through_a_directory_and_a_zip_file(tmp_path):
    save_record(tmp_path / "note", NOTE)
    (tmp_path / "note.zip").write_bytes(serialize_to_zip(NOTE))
    for note in (load_record(Note, tmp_path / "note"), load_from_zip(Note, tmp_path / "note.zip")):
        assert note.text == NOTE.text
        np.testing.assert_array_equal(note.values, NOTE.values)


def test_newer_foreign_and_truncated_records_are_rejected(tmp_path):
    save_record(directory := tmp_path / "note", NOTE)
    with pytest.raises(StorageError, match="holds a Note"):
        load_record(Other, directory)
    text = (directory / RECORD_FILE).read_text()
    (directory / RECORD_FILE).write_text(json.dumps(json.loads(text) | {"format": 99}))
    with pytest.raises(StorageError, match="newer holo-lab"):
        load_record(Note, directory)
    (directory / RECORD_FILE).write_text(text[:40])
    with pytest.raises(StorageError, match="damaged"):
        load_record(Note, directory)


def test_a_compressed_file_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(RECORD_FILE, " " * 10**6)
    with pytest.raises(StorageError, match="compressed"):
        load_from_zip(Note, tmp_path / "big.zip")


def test_a_failed_write_leaves_the_old_file_and_no_temporary_file(tmp_path):
    (path := tmp_path / "kept.txt").write_text("old")
    with pytest.raises(StorageError, match="No space"), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_stored_names_survive_renaming_the_class_and_a_field(tmp_path):
    @stored_record("Note", title="text")
    @dataclass(frozen=True)
    class RenamedNote:
        values: Array
        title: str = ""

    save_record(tmp_path / "old", NOTE)
    save_record(tmp_path / "new", load_record(RenamedNote, tmp_path / "old"))
    assert load_record(Note, tmp_path / "new").text == NOTE.text


def test_a_renamed_field_without_a_stored_key_is_rejected_and_not_defaulted(tmp_path):
    @stored_record("Note")
    @dataclass(frozen=True)
    class UnpinnedNote:
        values: Array
        title: str = ""

    save_record(tmp_path / "note", NOTE)
    with pytest.raises(StorageError, match="damaged"):
        load_record(UnpinnedNote, tmp_path / "note")
