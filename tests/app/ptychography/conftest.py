import json

import pytest

from holo_lab import Lab
from holo_lab.ui.cli.main import main


@pytest.fixture
def empty_lab(tmp_path):
    with Lab(tmp_path / "lab") as lab:
        yield lab


@pytest.fixture
def service(empty_lab):
    return empty_lab.fp


@pytest.fixture
def run_fp_command(tmp_path, capsys):
    """Run `holo-lab fp ...` in `empty_lab`'s workspace. Return its JSON, or its stderr if `status` is nonzero."""

    def run_fp_command(*arguments, status=0):
        assert main(["fp", *map(str, arguments), "--json", "--workspace", str(tmp_path / "lab")]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run_fp_command
