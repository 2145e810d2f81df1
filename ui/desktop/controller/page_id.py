"""Identifiers of the pages."""

from enum import StrEnum


class PageId(StrEnum):
    """The identifier of a page. The values are keys in the user's stored settings, so they must not change."""

    GUIDE = "Guide"
    BENCH = "Bench"
    CAMERA = "Camera"
    CALIBRATE = "Calibrate"
    WAVEFRONT = "Whole panel"
    DESIGN = "Design"
    TRAPS = "Traps"
    PATTERNS = "Hand pattern"
    ACQUIRE = "Acquire"
    TRAIN = "Train"
    GENERATOR = "Live generator"
    EVALUATE = "Evaluate"
    PTYCHOGRAPHY = "Ptychography"
    NETWORKS = "Networks"
