# ruff: noqa: F401, F811 (fixtures are imported)
from contextlib import closing

import pytest

from holo_lab.core.errors import DeviceError, InputError
from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.ipg import IpgLaser
from holo_lab.drivers.protocols import LaserStatus
from tests.support.fake_ipg import ipg
from tests.support.fake_laser import create_ipg_control


@pytest.fixture
def laser(ipg):
    with closing(IpgLaser(str(ipg.port), timeout_s=0.3)) as laser:
        yield laser


@pytest.mark.parametrize("emitting", [False, True])
def test_contract_holds_without_changing_emission(ipg, emitting):
    ipg.emitting = emitting
    assert not [result for result in check_driver("laser", lambda: IpgLaser(str(ipg.port))) if result.breach]
    assert not {"EMON", "EMOFF"} & set(ipg.received_commands)
    assert ipg.current == 20


def test_status_is_decoded(ipg, laser):
    assert laser.status() == LaserStatus(False, 20, 0, 27.4)
    ipg.emitting, ipg.bits = True, {1, 3, 21, 28}
    assert laser.status() == LaserStatus(True, 20, 1.2, 27.4, ("overheated", "high back reflection", "key on remote"))
    ipg.current = 8.5
    assert "power too low to read" in laser.status().flags


@pytest.mark.parametrize(
    ("bit", "text"),
    [
        (17, "unexpected emission"),
        (18, "hardware"),
        (19, "failure"),
        (25, "alarm"),
        (29, "critical"),
        (30, "interlock"),
    ],
)
def test_fault_bit_is_named(ipg, laser, bit, text):
    ipg.bits = {bit}
    assert text in str(laser.status())


@pytest.mark.parametrize(
    ("bit", "on", "message"), [(21, True, "REM"), (21, False, "REM"), (30, True, "fibre interlock")]
)
def test_refusal_names_its_cause(ipg, laser, bit, on, message):
    ipg.bits = {bit}
    with pytest.raises(DeviceError, match=message):
        laser.set_emission(on)


def test_emission_starts_at_the_minimum_current_and_steps_wait_for_the_averaging_window(ipg, create_ipg_control):
    ipg.optional_replies = {"RNC": 12.0, "RFWS": 0.6}
    control = create_ipg_control(max_power_w=3)
    assert control.driver.power_averaging_s == 0.6
    with pytest.raises(InputError, match="below the laser's minimum current of 12%"):
        control.on(11)
    assert control.on(12.2).current_percent == 12.2
    assert ipg.received_commands.count("ROP") > 2 * 2 * 0.6 / 0.1
    with control.reduce_current(show_safe_pattern=lambda: None):
        assert ipg.current == 12


def test_firmware_without_the_optional_commands_opens(laser):
    assert (laser.min_current_percent, laser.power_averaging_s) == (None, None)


def test_start_up_counts_as_emission(laser):
    laser.set_emission(True)
    status = laser.status()
    assert status.emitting and status.starting


@pytest.mark.parametrize("fault", ["stall", "garble", "cut"])
def test_invalid_reply_is_retried_then_raises(ipg, laser, fault):
    ipg.faults["RCS"] = [fault]
    assert laser.status().current_percent == 20
    ipg.faults["RCS"] = [fault] * 3
    with pytest.raises(DeviceError, match=r"laser on .*RCS"):
        laser.status()


def test_refused_command_raises(ipg, laser):
    ipg.faults["EMON"] = ["refuse"]
    with pytest.raises(DeviceError, match=r"refused EMON.*Keyswitch"):
        laser.set_emission(True)


def test_ignored_current_raises(ipg, laser):
    ipg.faults["SDC"] = ["ignore"]
    with pytest.raises(DeviceError, match="set to 12% current and reports 20%"):
        laser.set_current(12)


@pytest.mark.parametrize("bit", [4, 12, 18])
def test_external_power_control_refuses_emission(ipg, laser, bit):
    ipg.bits = {bit}
    with pytest.raises(DeviceError, match="cannot keep its power under a limit"):
        laser.set_emission(True)
    assert "EMON" not in ipg.received_commands


def test_disconnected_port_raises_and_reconnects(ipg, laser):
    ipg.disconnect_port()
    with pytest.raises(DeviceError, match="cannot be reached"):
        laser.status()
    ipg.connect_port()
    assert laser.status().current_percent == 20


def test_missing_port_raises(tmp_path):
    with pytest.raises(DeviceError, match=r"cannot be reached.*`port`"):
        IpgLaser(str(tmp_path / "nothing"))
