import zipfile

import pytest

from holo_lab.core.errors import InputError, Remedy
from holo_lab.ui.desktop.controller.notifications import format_error_for_gui


@pytest.mark.parametrize("remedy", Remedy)
def test_every_remedy_has_an_instruction_without_commands_or_flags(remedy):
    message, _, instruction = format_error_for_gui(InputError("Failed.", remedy)).partition(" ")
    assert message == "Failed." and instruction
    assert "holo-lab" not in instruction and "--" not in instruction and "command" not in instruction


def test_message_is_shown_verbatim():
    message = 'There is no data set "`holo-lab calibrate` with --na".'
    assert format_error_for_gui(InputError(message)) == message


def test_error_offers_to_save_diagnostics(gui, tmp_path):
    button = gui.workspace_view.message_bar.diagnostics_button
    gui.controller.show_message("Done.")
    assert not button.isVisible()
    gui.controller.show_error(InputError("The spot was not found."))
    gui.click_button(button)
    gui.submit_dialog_text(str(tmp_path / "report.zip"))
    gui.wait_until(lambda: gui.message.startswith("Wrote"))
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        assert b"The spot was not found." in archive.read("holo-lab.log")
