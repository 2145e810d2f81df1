"""The supported Python versions, and `--version`."""

import configparser
import runpy
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from holo_lab.app.config.host_checks import TORCH_REQUIREMENT
from holo_lab.ui.cli.main import main

ROOT = Path(__file__).parents[1]


@pytest.fixture
def setup_config():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg", encoding="utf-8")
    return config


@pytest.mark.parametrize("minor_version", range(9, 17))
def test_start_script_accepts_exactly_the_packages_python_versions(monkeypatch, setup_config, minor_version):
    check_python = runpy.run_path(str(ROOT / "start.py"))["check_python"]
    is_supported = f"3.{minor_version}.1" in SpecifierSet(setup_config["options"]["python_requires"])
    assert is_supported == (11 <= minor_version <= 14)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, minor_version, 1))
        if is_supported:
            check_python()
        else:
            with pytest.raises(SystemExit, match=rf"Python 3\.11 to 3\.14, .* Python 3\.{minor_version}\."):
                check_python()


def test_torch_range_keeps_a_cuda_build_and_is_the_one_that_doctor_installs(setup_config):
    assert TORCH_REQUIREMENT in setup_config["options"]["install_requires"].split()
    assert all(version in Requirement(TORCH_REQUIREMENT).specifier for version in ("2.6.0+cu124", "2.13.0+cu130"))


def test_version_is_printed(capsys, setup_config):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"holo-lab {setup_config['metadata']['version']}\n"
