"""The layout of a workspace: the directory that holds a lab's state. No file in it contains an absolute path."""

import os
import re
from pathlib import Path

from holo_lab.app.config.bench_file import read_bench_file
from holo_lab.app.workspace.datasets import Dataset
from holo_lab.app.workspace.frame_log import FRAME_LOG_SUFFIX, frame_log_exists, list_frame_logs
from holo_lab.core.errors import InputError, Remedy, StorageError
from holo_lab.core.settings import BenchSettings

_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)


def check_name(name: str, subject: str) -> None:
    """Raise `InputError` unless `name`, which is for `subject`, is a valid file name on every platform."""
    if not re.fullmatch(r"\w([\w .+-]{0,78}[\w+-])?", name):
        raise InputError(f'"{name}" cannot name {subject}. Use up to 80 letters, digits, spaces and . _ + -')
    if _WINDOWS_DEVICE_PATTERN.match(name):
        raise InputError(f'"{name}" names a device on Windows, where the data would be lost. Choose another name.')


class Workspace:
    """The paths in the workspace `root`, which is created if missing.

    The default root is `$HOLO_LAB_WORKSPACE`, or else `~/holo-lab-workspace`.
    """

    def __init__(self, root: str | Path | None = None) -> None:
        self.root = Path(root or os.environ.get("HOLO_LAB_WORKSPACE") or "~/holo-lab-workspace").expanduser().resolve()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot use {self.root} as a workspace: {error.strerror}. Choose another.") from error
        self.bench_file = self.root / "bench.toml"
        self.token_file = self.root / "remote-token"
        self.calibrations = self.root / "calibrations"
        self.data = self.root / "data"
        self.models = self.root / "models"
        self.results = self.root / "results"

    def read_settings(self) -> BenchSettings:
        """Return the contents of `bench.toml`, or the simulated bench if the file does not exist."""
        return read_bench_file(self.bench_file)

    def get_dataset_path(self, name: str) -> Path:
        """Return the path of the data set `name`, which need not exist. Raises `InputError` for an invalid name."""
        check_name(name, "a data set")
        return self.data / f"{name}{FRAME_LOG_SUFFIX}"

    def list_dataset_names(self) -> list[str]:
        """Return the names of the data sets, by ascending modification time."""
        return list_frame_logs(self.data)

    def open_dataset(self, name: str | None = None) -> Dataset:
        """Open the data set `name`, or the most recently modified one."""
        names = self.list_dataset_names()
        if not names:
            raise InputError(f"{self.root} has no data set.", Remedy.ACQUIRE_DATASET)
        path = self.get_dataset_path(name or names[-1])
        if not frame_log_exists(path):
            raise InputError(f'There is no data set "{name}". This workspace has: {", ".join(names)}.')
        return Dataset(path)
