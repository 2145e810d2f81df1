import os
import sys
from contextlib import closing

import numpy as np
import pytest

from holo_lab.core.errors import InputError, JobCancelledError, Remedy
from holo_lab.core.jobs import Job
from holo_lab.core.worker.channel import ChannelClosedError, RemoteObject, is_orphaned, share_by_reference
from holo_lab.core.worker.process import WorkerModule, WorkerProcess, use_worker_process
from tests.support import worker_functions


@pytest.fixture(scope="module")
def shared_worker():
    with closing(WorkerProcess()) as worker:
        yield worker


@pytest.fixture
def worker(shared_worker):
    with use_worker_process(shared_worker):
        yield shared_worker


def test_functions_and_modules_are_local_without_a_worker():
    assert worker_functions.get_process_id() == os.getpid()
    assert WorkerModule("os").getpid is os.getpid


def test_one_process_serves_all_calls_despite_their_output(worker):
    assert worker_functions.get_process_id() == worker_functions.get_process_id() != os.getpid()


def test_module_and_its_instances_stay_in_the_worker(worker):
    assert "tests.support.worker_module" not in sys.modules
    scheduler, calls = WorkerModule("tests.support.worker_module").Scheduler(), []
    scheduler.enter(0, 0, lambda: calls.append(scheduler.empty()))
    scheduler.run()
    assert isinstance(scheduler, RemoteObject) and calls == [True] and "tests.support.worker_module" not in sys.modules


def test_buffer_larger_than_a_pipe_returns_unchanged(worker):
    array = np.random.default_rng(0).random((300, 400))
    for view in (array, array.T, array[::2, ::3]):
        result = worker_functions.apply_function(np.asarray, view)
        assert np.array_equal(result, view) and result.flags.writeable


def test_job_reports_progress_and_cancels(worker):
    updates = []
    job = Job(lambda progress: updates.append(progress) or (progress.done == 3 and job.cancel()))
    with pytest.raises(JobCancelledError):
        worker_functions.count_until_cancelled(job)
    assert [(update.done, update.values["loss"]) for update in updates] == [(0, 0), (1, 0.5), (2, 1), (3, 1.5)]


def test_error_keeps_its_category_and_remedy_and_log_reaches_the_caller(worker, caplog):
    with pytest.raises(InputError) as raised:
        worker_functions.log_and_raise()
    assert (raised.value.message, raised.value.remedy) == ("No light.", Remedy.CALIBRATE)
    assert "The value is 7" in caplog.messages


def test_unexpected_error_and_unpicklable_result_leave_the_channel_usable(worker, tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        worker_functions.apply_function(open, tmp_path / "missing")
    assert raised.value.strerror and "apply_function" in raised.value.__notes__[0]
    with pytest.raises(TypeError, match="pickle"):
        worker_functions.apply_function(memoryview, b"")
    assert worker_functions.apply_function(abs, -1) == 1


def test_threads_of_the_worker_share_an_object_of_the_caller(worker):
    class Squarer:  # A local class cannot be pickled.
        def __call__(self, value):
            return worker_functions.apply_function(pow, value, 2)

    squarer = share_by_reference(Squarer())
    assert worker_functions.map_on_threads(squarer, range(50)) == [value**2 for value in range(50)]


def test_remote_object_lives_as_long_as_its_proxy(worker):
    closure = worker_functions.create_closure(5)
    assert closure() == 5 and worker_functions.count_closures() == 1
    del closure
    assert worker_functions.count_closures() == 0


def test_crash_is_reported_and_the_next_call_starts_a_new_process(worker):
    process_id, closure = worker_functions.get_process_id(), worker_functions.create_closure(5)
    with pytest.raises(ChannelClosedError, match="ended unexpectedly"):
        worker_functions.exit_process()
    assert worker_functions.get_process_id() != process_id and is_orphaned(closure)
    with pytest.raises(ChannelClosedError):
        worker_functions.apply_function(closure)
