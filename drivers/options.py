"""Validation of the driver names and options in `bench.toml`."""

import inspect
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import ConfigDict, validate_call

from holo_lab.core.errors import InputError
from holo_lab.core.records import NO_CAMERA_DRIVER, SIMULATED_DRIVER
from holo_lab.core.settings import BenchSettings, CameraSettings, LaserSettings, SlmSettings
from holo_lab.drivers.no_camera import NO_CAMERA_MESSAGE

validate_arguments = validate_call(config=ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True))
"""A decorator that validates a built-in driver's constructor arguments against their annotations."""


def is_simulated(section: SlmSettings | CameraSettings | LaserSettings) -> bool:
    """Return whether a device's section of `bench.toml` names the simulator."""
    return section.driver == SIMULATED_DRIVER


def has_camera(settings: BenchSettings) -> bool:
    """Return whether a camera can calibrate the light that `settings` describes.

    The simulated camera beside a real SLM is a trial of the screen. With a scale under [sample], positions refer to
    real light, about which it knows nothing, so it counts as no camera.
    """
    has_scale = bool(settings.sample.focal_length_mm or settings.sample.um_per_px)
    is_placeholder = has_scale and is_simulated(settings.camera) and not is_simulated(settings.slm)
    return settings.camera.driver != NO_CAMERA_DRIVER and not is_placeholder


def require_camera(settings: BenchSettings) -> None:
    """Raise `InputError`, which gives the reason, unless `has_camera`."""
    if settings.camera.driver == NO_CAMERA_DRIVER:
        raise InputError(NO_CAMERA_MESSAGE)
    if not has_camera(settings):
        raise InputError(
            "This needs a camera. The simulated one cannot see the real SLM's light, to which the scale under [sample] "
            "in bench.toml refers, so its calibrations are not used."
        )


def find_closest_name(name: str, known: Iterable[str]) -> str | None:
    """Return the name in `known` of which `name` is probably a misspelling or abbreviation, or None."""
    spellings = {word.lower(): word for word in known}
    lowercase_name = name.lower()
    matches = get_close_matches(lowercase_name, spellings, n=1, cutoff=0.7)
    matches += [
        word for word in spellings if len(lowercase_name) > 2 and (lowercase_name in word or word in lowercase_name)
    ]
    return spellings[matches[0]] if matches else None


def format_suggestion(name: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the closest name in `known`, or else lists them all."""
    if match := find_closest_name(name, known):
        return f'Did you mean "{match}"?'
    return f"Choose from: {', '.join(known)}." if known else "Remove it."


def validate_options(constructor: Callable[..., Any], options: dict[str, Any], table: str) -> None:
    """Raise `InputError` for an option that `constructor` does not accept, or a missing required one.

    `table` is the name of the TOML table, for the message.
    """
    parameters = inspect.signature(constructor).parameters.values()
    keyword_parameters = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in options:
            if key not in keyword_parameters:
                raise InputError(
                    f'bench.toml: the driver has no option "{key}" for [{table}]. '
                    f"{format_suggestion(key, keyword_parameters)}"
                )
    for key, parameter in keyword_parameters.items():
        if parameter.default is parameter.empty and key not in options:
            raise InputError(f'bench.toml: the driver needs the option "{key}". Add it under [{table}].')
