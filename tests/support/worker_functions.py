"""Functions for a real worker process to run. They import nothing slow."""

import logging
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.worker.process import run_in_worker


class SpecificError(InputError):
    pass


@run_in_worker
def get_process_id():
    print("This line must not enter the channel.", flush=True)
    return os.getpid()


@run_in_worker
def apply_function(function, *args):
    return function(*args)


@run_in_worker
def map_on_threads(function, values):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, values))


@run_in_worker
def count_until_cancelled(job):
    for index in count():
        job.report_progress("counting", index, loss=index / 2)


@run_in_worker
def log_and_raise():
    logging.getLogger("holo_lab.test").warning("The value is %d", 7)
    raise SpecificError("No light.", Remedy.CALIBRATE)


@run_in_worker
def exit_process():
    os._exit(3)


_closures = weakref.WeakSet()


@run_in_worker
def create_closure(value):
    _closures.add(closure := lambda: value)
    return closure


@run_in_worker
def count_closures():
    return len(_closures)
