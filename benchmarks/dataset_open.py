"""The time to open a large data set, without and with its index cache. The journal is synthetic, and has no frames."""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

from holo_lab.app.workspace.append_log import AppendLog
from holo_lab.app.workspace.datasets import Dataset, DatasetHeader
from tests.support.synthetic_data import create_geometry


def write_journal(path: Path, pair_count: int) -> None:
    """Write the entries that `acquire` would: a commit every 16 pairs, and a reference every 64."""
    Dataset.create_log(path, DatasetHeader("2020-01-01", 4, create_geometry().readout, "|u1")).close()
    log = AppendLog(path)
    file_id, _ = log.append_payload(b"")
    with mock.patch("os.fsync", lambda _: None):
        for pair_id in range(pair_count):
            log.append_entry(["pair", pair_id, pair_id // 3, 1 + 1 / (pair_id + 7), file_id, 10_512 * pair_id])
            if pair_id % 64 == 63:
                log.append_entry(["drift", pair_id + 1, time.time(), 1 / 3, 2 / 3, 1.0, 1 / 30])
            if pair_id % 16 == 15:
                log.commit_writes()
        log.commit_writes()
    log.close()


def main() -> None:
    """Print the CPU time of each of four consecutive opens."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1_500_000)
    with tempfile.TemporaryDirectory() as directory:
        write_journal(path := Path(directory) / "synthetic.pairs", parser.parse_args().pairs)
        for label in ("without the cache", *["with the cache"] * 3):
            start_s = time.process_time()
            with Dataset(path) as dataset:
                print(f"{len(dataset):,} pairs, {label}: {time.process_time() - start_s:.3f} s")


if __name__ == "__main__":
    main()
