"""The manual's examples work as they are printed, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.make_api_reference import REFERENCE_PATH, render_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


# drivers.md has its own test, as its examples are files that import each other.
@pytest.mark.skipif(sys.platform == "win32", reason="the examples are for a POSIX shell")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_examples(p) and p.name != "drivers.md"], ids=lambda p: p.name
)
def test_a_pages_examples_run_in_order(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in extract_examples(page):
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert process.returncode == 0, f"{code}\n{process.stderr[-2000:]}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_api_reference_matches_the_docstrings():
    assert REFERENCE_PATH.read_text("utf-8") == render_reference(), "Run `python -m scripts.make_api_reference`."
