"""Progress bars on stderr."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from holo_lab.core.jobs import Job, Progress


@contextmanager
def create_progress_job() -> Iterator[Job]:
    """Yield a `Job` that draws one progress bar for each stage."""
    bar: tqdm | None = None

    def update_bar(progress: Progress) -> None:
        nonlocal bar
        if bar is None or bar.desc != progress.stage:
            if bar is not None:
                bar.close()
            bar = tqdm(
                desc=progress.stage,
                total=progress.total or None,
                initial=progress.done,
                bar_format=None if progress.total else "{desc}",
                leave=False,
                mininterval=0.1 if sys.stderr.isatty() else 5,
            )
        if progress.values:
            bar.set_postfix(progress.values, refresh=False)
        bar.update(progress.done - bar.n)

    try:
        yield Job(update_bar)
    finally:
        if bar is not None:
            bar.close()
