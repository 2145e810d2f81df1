import sys

import pytest

if sys.platform == "win32":
    pytest.skip("the campaign forks", allow_module_level=True)

from tests.support.fault_injection import run_case
from tests.support.fault_scenarios import CASES, prepare_workspace

# A calibration takes seconds, so CI injects only a few faults into it.
CI_CASES = [
    (job, fault)
    for job, fault in CASES
    if job not in ("calibrate", "whole panel", "scan")
    or (job, fault) in [("calibrate", "saturated"), ("scan", "kill"), ("scan", "blocked")]
]


@pytest.fixture(scope="module")
def campaign_directory(calibrated_workspace, tmp_path_factory):
    prepare_workspace(calibrated_workspace, campaign_directory := tmp_path_factory.mktemp("campaign"))
    return campaign_directory


@pytest.mark.parametrize(("job", "fault"), CI_CASES)
def test_a_fault_violates_no_invariant(campaign_directory, job, fault):
    run_case(campaign_directory, job, fault, seed=CI_CASES.index((job, fault)))
