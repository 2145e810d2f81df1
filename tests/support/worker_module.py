"""A module that only a worker process may import."""

from sched import scheduler


class Scheduler(scheduler):
    pass
