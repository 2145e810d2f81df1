import logging

import pytest

from holo_lab.core import logs


def test_records_go_to_the_last_opened_workspace_and_only_errors_to_stderr(tmp_path, capsys):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        logs.open_log_file(tmp_path / name)
        logs.get_device_logger("SLM").info("opened in %s", name)
    logs.close_log_file()
    logs.get_device_logger("laser").error("switched off")
    first, second = ((tmp_path / name / logs.LOG_FILE).read_text() for name in ("first", "second"))
    assert first.endswith("holo_lab.device.slm: opened in first\n")
    assert "opened in second" in second and "switched off" in second
    assert capsys.readouterr().err == "holo_lab.device.laser: switched off\n"


def test_verbose_output_ends_with_its_context(capsys):
    with logs.log_to_console():
        logs.get_device_logger("camera").info("reconnected")
    logs.get_device_logger("camera").info("closed")
    assert capsys.readouterr().err == "holo_lab.device.camera: reconnected\n"


def test_an_unwritable_log_does_not_disturb_the_caller(tmp_path, capsys):
    logs.open_log_file(tmp_path / "missing")
    logs.get_device_logger("camera").warning("timeout")
    assert capsys.readouterr().err == ""


def test_the_log_size_is_bounded(tmp_path):
    logs.open_log_file(tmp_path)
    for _ in range(30):
        logs.get_device_logger("camera").info("x" * 2**19)
    assert sum(path.stat().st_size for path in tmp_path.glob(f"{logs.LOG_FILE}*")) <= 8 * 2**20


def test_only_the_listed_exceptions_are_suppressed_and_logged(caplog):
    logger = logging.getLogger("holo_lab.test")
    with logs.suppress_and_log(logger, "closing the port", OSError):
        raise OSError("unplugged")
    assert "OSError while closing the port: unplugged" in caplog.text
    with pytest.raises(ValueError), logs.suppress_and_log(logger, "closing the port", OSError):
        raise ValueError
