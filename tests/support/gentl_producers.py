"""Paths of the GenTL producers that simulate cameras, and a marker for tests that need them."""

import pytest

from tests.fetch_producers import PRODUCER_DIRECTORY

TLSIMU, VIKY = str(PRODUCER_DIRECTORY / "TLSimu.cti"), str(PRODUCER_DIRECTORY / "viky.cti")
needs_producers = pytest.mark.skipif(
    len(list(PRODUCER_DIRECTORY.glob("*.cti"))) < 2,
    reason="needs the producers that `python -m tests.fetch_producers` fetches",
)
