"""Changes to `bench.toml` from a form. A missing file is first created from the commented template."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from holo_lab.app.config.bench_file import read_bench_file, write_bench_file, write_bench_text
from holo_lab.core.errors import InputError
from holo_lab.core.logs import suppress_and_log
from holo_lab.core.settings import BenchSettings
from holo_lab.core.text_files import read_text_file

_logger = logging.getLogger(__name__)


def read_bench_text(path: Path) -> str:
    """Return the text of `path`, the template if it does not exist, or an empty string if it is unreadable."""
    if not path.exists():
        return files("holo_lab.app.config").joinpath("bench_template.toml").read_text("utf-8")
    with suppress_and_log(_logger, f"reading {path}", InputError):
        return read_text_file(path)
    return ""


def save_settings(path: Path, settings: BenchSettings) -> None:
    """Write `settings` to `path`, but keep the file's Zernike terms, which may be newer than `settings`."""
    _write_settings(path, settings, read_bench_file(path).sample.zernike_rad)


def save_sample_zernike_terms(path: Path, zernike_rad: Mapping[str, float]) -> None:
    """Replace the sample's Zernike coefficients in `path` with `zernike_rad`."""
    _write_settings(path, read_bench_file(path), zernike_rad)


def _write_settings(path: Path, settings: BenchSettings, zernike_rad: Mapping[str, float]) -> None:
    if not path.exists():
        write_bench_text(path, read_bench_text(path))
    write_bench_file(path, replace(settings, sample=replace(settings.sample, zernike_rad=dict(zernike_rad))))
