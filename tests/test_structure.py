"""Limits on the source tree that keep it searchable."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULE_PATHS = [
    path
    for package in ("calibration", "drivers", "holo_lab", "models", "ui")
    for path in (ROOT / package).rglob("*.py")
    if not path.name.startswith("__")
]


def test_no_directory_has_over_15_modules():
    module_counts = Counter(path.parent for path in MODULE_PATHS)
    assert {directory: count for directory, count in module_counts.items() if count > 15} == {}


def test_no_class_name_is_defined_twice():
    name_counts = Counter(
        node.name.lstrip("_")
        for path in MODULE_PATHS
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in name_counts.items() if count > 1] == []


def test_every_package_is_installed():
    setup_lines = {line.strip() for line in (ROOT / "setup.cfg").read_text().splitlines()}
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in MODULE_PATHS}
    assert {name if name.startswith("holo_lab") else f"holo_lab.{name}" for name in packages} <= setup_lines
