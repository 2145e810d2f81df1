"""Reading and writing `bench.toml`."""

import logging
import re
import tomllib
from collections.abc import Mapping, MutableMapping
from dataclasses import MISSING, fields, is_dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import TypeAdapter, ValidationError
from tomlkit.exceptions import TOMLKitError

from holo_lab.core.errors import InputError
from holo_lab.core.logs import suppress_and_log
from holo_lab.core.settings import (
    BenchSettings,
    CalibrationThresholds,
    CameraSettings,
    HologramSettings,
    LaserSettings,
    SampleSettings,
    SlmSettings,
)
from holo_lab.core.storage import write_atomically
from holo_lab.core.text_files import read_text_file
from holo_lab.drivers.options import find_closest_name, format_suggestion

_logger = logging.getLogger(__name__)
_SECTIONS = {
    "": BenchSettings,
    "slm": SlmSettings,
    "camera": CameraSettings,
    "laser": LaserSettings,
    "hologram": HologramSettings,
    "calibration": CalibrationThresholds,
    "sample": SampleSettings,
}
_KEYS = {name: [field.name for field in fields(section)] for name, section in _SECTIONS.items()}
_ADAPTER = TypeAdapter(BenchSettings)


def read_bench_file(path: Path) -> BenchSettings:
    """Return the settings in `path`, or those of the simulated bench if the file does not exist."""
    if not path.exists():
        if (misnamed_path := path.with_name(f"{path.name}.txt")).exists():
            raise InputError(
                f"{misnamed_path} is not read. Rename it to {path.name}; Windows may be hiding the extension."
            )
        return BenchSettings()
    return _parse_settings(read_text_file(path), path)


def write_bench_file(path: Path, settings: BenchSettings) -> None:
    """Write `settings` to `path`. Comments and order are preserved, and obsolete lines become comments."""
    old_text = read_text_file(path) if path.exists() else ""
    generated_text = _apply_settings("", settings)
    expected_settings, new_text = _parse_settings(generated_text, path), generated_text
    # An invalid file, or one that tomlkit edits incorrectly (dotted keys), is regenerated.
    with suppress_and_log(_logger, f"editing {path} in place", InputError, ValueError, TOMLKitError):
        if _parse_settings(edited_text := _apply_settings(old_text, settings), path) == expected_settings:
            new_text = edited_text
    write_bench_text(path, _restore_removed_lines(old_text, new_text))


def write_bench_text(path: Path, text: str) -> None:
    """Replace `path` with `text` atomically. Raise `InputError` if `text` is not a valid bench file."""
    _parse_settings(text, path)
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _parse_settings(text: str, path: Path) -> BenchSettings:
    try:
        return _ADAPTER.validate_python(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path}: {error}. Each key and section may occur once; a string needs straight quotes, a Windows path in "
            "single ones ('C:\\SLM\\flat.bmp'); a number has a decimal point and no unit."
            + " Replace the non-breaking spaces with plain ones."
            * ("\u00a0" in text)
        ) from error
    except ValidationError as error:
        # A misspelt key also causes a missing-key error, so report it first.
        details = min(error.errors(), key=lambda details: details["type"] == "missing")
        raise InputError(f"{path}: {_format_validation_error(details)}") from error


def _format_validation_error(details: Mapping[str, Any]) -> str:
    location = [str(part) for part in details["loc"]]
    section, key = ("", location[0]) if len(location) == 1 else location[:2]
    section_label = f"under [{section}]" if section else "at the top"
    if details["type"] == "unexpected_keyword_argument":
        return f'there is no "{key}" {section_label}. {_format_key_suggestion(section, key)}'
    if details["type"] == "missing" and len(location) == 2:
        return f'[{section}] has no {key}. Add a line such as {key} = "simulated".'
    if details["type"] == "dataclass_type":
        return f"{key} must be a section: a line [{key}], with its keys below it."
    return f"{key} {section_label} cannot be {details['input']!r}. {details['msg']}."


def _format_key_suggestion(section: str, key: str) -> str:
    for owning_section, keys in _KEYS.items():
        if key in keys:
            return (
                f"Move it under [{owning_section}]."
                if owning_section
                else "Move it to the top, above the first section."
            )
    if "options" in _KEYS[section] and not find_closest_name(key, _KEYS[section]):
        return f"A driver's own options go under [{section}.options]; [{section}] takes {', '.join(_KEYS[section])}."
    return format_suggestion(key, _KEYS[section])


def _apply_settings(text: str, settings: BenchSettings) -> str:
    document = tomlkit.parse(text)
    _update_table(document, settings)
    return tomlkit.dumps(document)


def _update_table(table: MutableMapping[str, Any], source: Any) -> None:
    """Make a TOML table equal to a dataclass or a dict. Defaults that the table omits are not added."""
    defaults: dict[str, Any] = {}
    if is_dataclass(source):
        defaults = {field.name: field.default for field in fields(source) if field.default is not MISSING}
        defaults |= {"options": {}, "zernike_rad": {}, "hologram": HologramSettings(), "sample": SampleSettings()}
        defaults["calibration"] = CalibrationThresholds()
        source = {field.name: getattr(source, field.name) for field in fields(source)}
    for key in [key for key in table if source.get(key) is None]:
        del table[key]
    for key, value in source.items():
        if value is None or (key not in table and value == defaults.get(key)):
            continue
        if is_dataclass(value) or isinstance(value, dict):
            if not isinstance(table.get(key), MutableMapping):
                table[key] = {}
            _update_table(table[key], value)
        elif table.get(key) != (value := list(value) if isinstance(value, tuple) else value):
            table[key] = value


def _restore_removed_lines(old: str, new: str) -> str:
    """Return `new` with each line that only `old` has inserted as a comment, unless only a number changed."""
    old_lines, new_lines = old.rstrip("\n").split("\n"), new.strip("\n").split("\n")
    lines = []
    for tag, start, stop, new_start, new_stop in SequenceMatcher(
        None, old_lines, new_lines, autojunk=False
    ).get_opcodes():
        inserted_lines = new_lines[new_start:new_stop]
        line_patterns = {re.sub(r"=\s*[\d.]+", "=", line) for line in inserted_lines}
        for line in old_lines[start:stop] if tag != "equal" else []:
            comment = line if line.lstrip().startswith("#") else f"# {line}"
            if line.strip() and comment not in new_lines and re.sub(r"=\s*[\d.]+", "=", line) not in line_patterns:
                lines.append(comment)
        lines += inserted_lines
    return "\n".join(lines) + "\n"
