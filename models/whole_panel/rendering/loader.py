"""Selection of the CPU kernels: numpy at once, and numba when it has been loaded in the background.

Loading takes half a second and compiling several, so a short command does neither. Compilation runs in a subprocess,
because a thread that holds the interpreter lock for that long would stall every hologram.
"""

import importlib
import logging
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from holo_lab.models.whole_panel.rendering.kernels import PixelKernels

_MODULE_NAME = "holo_lab.models.whole_panel.rendering.numba_kernels"
_BREAK_EVEN_PIXEL_COUNT = 80_000_000
"""The numba kernels would have saved their loading time on this many pixels."""
_LOADING_TIME_S = 0.5
_COMPILE_TIMEOUT_S = 600
_logger = logging.getLogger(__name__)


class CpuKernelLoader:
    """Provides the fastest CPU kernels that are available without waiting."""

    def __init__(self) -> None:
        self._kernels = PixelKernels()
        self._pixel_count = 0
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._import_allowed = threading.Condition()
        self._deferral_count = 0

    def get_kernels(self, pixel_count: int) -> PixelKernels:
        """Return the kernels for a call on `pixel_count` pixels. Enough such calls start the loading."""
        self._pixel_count += pixel_count
        if self._thread is None and self._pixel_count > _BREAK_EVEN_PIXEL_COUNT:
            self.start_loading()
        return self._kernels

    def load_if_worthwhile(self, saved_s: float) -> None:
        """Load the numba kernels if that takes less than `saved_s`. Uncompiled ones load in the background."""
        if type(self._kernels) is PixelKernels and saved_s > _LOADING_TIME_S:
            if _has_cached_kernels():
                self.load_now()
            else:
                self.start_loading()

    def start_loading(self) -> None:
        """Start loading the numba kernels in the background, unless that has been done."""
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._compile_and_import, name="holo-lab kernels", daemon=True)
                self._thread.start()

    def load_now(self) -> None:
        """Compile and import the numba kernels on this thread. If that fails, the numpy kernels stay in use."""
        try:
            self._kernels = importlib.import_module(_MODULE_NAME).NumbaKernels()
        except Exception as error:  # such as no writable cache directory; the numpy kernels give the same results
            _logger.warning("The numba kernels cannot be loaded, so holograms are rendered more slowly: %r", error)
        self._thread = self._thread or threading.current_thread()

    @contextmanager
    def defer_import(self) -> Iterator[None]:
        """Keep the background thread from starting its import, which competes for the interpreter lock."""
        with self._import_allowed:
            self._deferral_count += 1
        try:
            yield
        finally:
            with self._import_allowed:
                self._deferral_count -= 1
                self._import_allowed.notify_all()

    def _compile_and_import(self) -> None:
        try:
            command = [sys.executable, "-P", "-c", f"import {_MODULE_NAME}"]
            if not _has_cached_kernels():
                subprocess.run(command, capture_output=True, check=True, timeout=_COMPILE_TIMEOUT_S)
        except (OSError, subprocess.SubprocessError) as error:
            _logger.warning("The numba kernels cannot be compiled, so holograms are rendered more slowly: %r", error)
            return
        with self._import_allowed:
            self._import_allowed.wait_for(lambda: not self._deferral_count)
        self.load_now()


def _has_cached_kernels() -> bool:
    """Return whether numba's default cache holds the last kernel of the current source, for this interpreter."""
    source = Path(__file__).with_name("numba_kernels.py")
    pattern = f"__pycache__/numba_kernels._set_modulus-*.py{sys.version_info.major}{sys.version_info.minor}.nbi"
    return any(path.stat().st_mtime >= source.stat().st_mtime for path in source.parent.glob(pattern))


CPU_KERNEL_LOADER = CpuKernelLoader()
