"""Checks of the computer: whether torch can use its GPU, and whether the workspace is on a network share."""

import ctypes
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

from holo_lab.core.logs import suppress_and_log
from holo_lab.core.worker.process import run_in_worker

_logger = logging.getLogger(__name__)
_CUDA_BUILDS = {(13, 0): "cu130", (12, 0): "cu126"}
"""PyTorch's package index for each minimum CUDA version of the NVIDIA driver, newest first."""
TORCH_REQUIREMENT = "torch>=2.6,<=2.13.0"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "afs", "fuse.sshfs", "fuse.gvfsd", "davfs", "ceph")
_MOUNT_TABLE = Path("/proc/mounts")
_DRIVE_REMOTE = 4


def describe_unused_gpu() -> str | None:
    """Return a warning and its remedy if there is an NVIDIA GPU that torch cannot use. Otherwise None."""
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    output = ""
    with suppress_and_log(_logger, "running nvidia-smi", OSError, subprocess.SubprocessError):
        output = subprocess.run([program], capture_output=True, errors="replace", timeout=20, check=True).stdout
    if not (match := re.search(r"CUDA (?:\w+ )?Version: *(\d+)\.(\d+)", output)):
        return None
    torch_version, is_cuda_available = _query_torch()
    if is_cuda_available:
        return None
    text = f"There is an NVIDIA GPU, but torch {torch_version} cannot use it, so fits and training run on the CPU."
    builds = [build for version, build in _CUDA_BUILDS.items() if (int(match[1]), int(match[2])) >= version]
    if not builds:
        return f"{text} Its driver supports only CUDA {match[1]}.{match[2]}: update the driver, then check again."
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return (
        f'{text} Close holo-lab, and run: {python} -m pip install --force-reinstall "{TORCH_REQUIREMENT}" '
        f"--index-url https://download.pytorch.org/whl/{builds[0]}"
    )


@run_in_worker
def _query_torch() -> tuple[str, bool]:
    import torch  # deferred: it takes seconds

    return str(torch.__version__), torch.cuda.is_available()


def is_on_network_share(path: Path) -> bool:
    """Return whether `path` is on a network file system. On macOS, it returns False."""
    path = path.resolve()
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.GetDriveTypeW(path.anchor) == _DRIVE_REMOTE)
    if not _MOUNT_TABLE.exists():
        return False
    rows = (line.split() for line in _MOUNT_TABLE.read_text(errors="replace").splitlines())
    type_by_directory = {Path(row[1].replace("\\040", " ")): row[2] for row in rows}
    file_system = next(
        (type_by_directory[parent] for parent in (path, *path.parents) if parent in type_by_directory), ""
    )
    return file_system.startswith(_NETWORK_FILE_SYSTEMS)
