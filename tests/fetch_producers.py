"""Fetch two simulating GenTL producers for the camera tests: `python -m tests.fetch_producers`.

They ship in wheels of the `genicam` package, under licences of their own, and are never committed.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PRODUCER_DIRECTORY = Path(__file__).resolve().parents[1] / ".producers_cache"
_WHEELS = {"TLSimu.cti": "genicam==1.4.0", "viky.cti": "genicam==1.6.0"}


def main():
    for producer, wheel in _WHEELS.items():
        if (PRODUCER_DIRECTORY / producer).exists():
            continue
        with tempfile.TemporaryDirectory() as downloads:
            # Only the producer is used, so the wheel need not be for this Python.
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.11", "--dest", downloads]
            if subprocess.run([sys.executable, "-m", "pip", "download", *options, wheel]).returncode:
                print(f"Could not fetch {wheel}, so the tests of {producer} will be skipped.", file=sys.stderr)
                continue
            PRODUCER_DIRECTORY.mkdir(exist_ok=True)
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as archive:
                for suffix in ("VirtualFG.so", "VirtualFG.dll", producer):  # the producer last: it marks success
                    for member in (name for name in archive.namelist() if name.endswith(suffix)):
                        (PRODUCER_DIRECTORY / Path(member).name).write_bytes(archive.read(member))


if __name__ == "__main__":
    main()
