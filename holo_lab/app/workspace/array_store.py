"""The workspace's named trap arrays. Each is the directory of a spot result."""

import shutil
from pathlib import Path

from holo_lab.app.workspace.paths import Workspace, check_name
from holo_lab.core.errors import InputError, StorageError

_ARRAYS_DIRECTORY = "arrays"


def get_array_directory(workspace: Workspace, name: str) -> Path:
    """Return the directory of the array `name`, which need not exist. Raises `InputError` for an invalid name."""
    check_name(name, "an array")
    return workspace.root / _ARRAYS_DIRECTORY / name


def list_array_names(workspace: Workspace) -> list[str]:
    """Return the names of the stored arrays, in alphabetical order."""
    paths = (workspace.root / _ARRAYS_DIRECTORY).glob("[!.]*/result.json")
    return sorted(path.parent.name for path in paths)


def find_newest_array_name(workspace: Workspace) -> str | None:
    """Return the name of the array that was stored last, or None if there are none."""
    return max(
        list_array_names(workspace),
        key=lambda name: (workspace.root / _ARRAYS_DIRECTORY / name / "result.json").stat().st_mtime_ns,
        default=None,
    )


def find_array_directory(workspace: Workspace, name: str) -> Path:
    """Return the directory of the stored array `name`. Raises `InputError` if there is none."""
    if name not in (names := list_array_names(workspace)):
        raise InputError(f'There is no array "{name}". This workspace has: {", ".join(names) or "none"}.')
    return get_array_directory(workspace, name)


def delete_array(workspace: Workspace, name: str, file_names: tuple[str, ...]) -> None:
    """Delete the files `file_names` of the array `name`, and its directory unless other files are in it."""
    directory = find_array_directory(workspace, name)
    try:
        for file_name in file_names:
            (directory / file_name).unlink(missing_ok=True)
        if all(path.name.startswith(".holo-lab") for path in directory.iterdir()):
            shutil.rmtree(directory)
    except OSError as error:
        raise StorageError(f"Cannot delete {directory}: {error.strerror}. Check its permissions.") from error
