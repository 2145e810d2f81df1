"""Imports plug-ins so that each workspace gets its own modules, also where their file names are equal."""

import importlib
import sys
import threading
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_modules_by_directory: dict[Path, dict[str, ModuleType]] = {}
_lock = threading.RLock()


def resolve_plugin(name: str, directory: Path) -> Any:
    """Return the object `name`, "package.module:Class", from an installed module or else from one in `directory`."""
    directory = directory.resolve()
    with _lock:
        own_modules = _modules_by_directory.setdefault(directory, {})
        for modules in _modules_by_directory.values():
            for module_name, module in modules.items():
                if modules is not own_modules and sys.modules.get(module_name) is module:
                    del sys.modules[module_name]
        for module_name, module in own_modules.items():
            sys.modules.setdefault(module_name, module)
        initial_names = set(sys.modules)
        sys.path.append(str(directory))
        try:
            importlib.invalidate_caches()
            return resolve_name(name)
        finally:
            for module_name in set(sys.modules) - initial_names:
                if _is_in_directory(module_name.partition(".")[0], directory):
                    own_modules[module_name] = sys.modules[module_name]
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(directory)))


def _is_in_directory(top_level_name: str, directory: Path) -> bool:
    """Return whether the imported module or package `top_level_name` is a direct child of `directory`."""
    spec = getattr(sys.modules.get(top_level_name), "__spec__", None)
    locations = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(location and Path(location).parent == directory for location in locations)
