"""The settings of the app's process."""

import gc
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy  # noqa: F401 (threadpoolctl limits only a BLAS that is loaded)
from threadpoolctl import threadpool_limits

from holo_lab.core.worker.process import WorkerProcess, use_worker_process


@contextmanager
def configure_process() -> Iterator[None]:
    """Within the context, torch and matplotlib run in a worker process, and BLAS uses one thread in this one."""
    module_count = 0

    def freeze_imported_objects(phase: str, info: dict[str, int]) -> None:
        """What imports create is permanent, and traversing it would add 0.1 s to each full garbage collection."""
        nonlocal module_count
        if phase == "start" and info["generation"] == 2 and module_count != len(sys.modules):
            module_count = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_imported_objects)
    try:
        # The solvers' matrix products are small, and spinning BLAS threads would starve the GUI thread.
        with closing(WorkerProcess()) as worker, use_worker_process(worker), threadpool_limits(1, "blas"):
            yield
    finally:
        gc.callbacks.remove(freeze_imported_objects)
