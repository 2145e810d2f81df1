"""The features in which cameras depart from the Standard Features Naming Convention, one entry for each vendor.

Every entry is applied to every camera, because cameras are resold under other names and each feature is optional.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

FeatureValue = bool | int | float | str


@dataclass(frozen=True)
class FeatureNames:
    """The names that one vendor uses. Within a tuple, earlier names are preferred."""

    raw_image_settings: Mapping[str, FeatureValue] = field(default_factory=dict)
    """The values that disable automatic controls and image processing, in the order of writing."""
    stream_settings: Mapping[str, FeatureValue] = field(default_factory=dict)
    """Values for the node map of the producer's data stream."""
    exposure_time: tuple[str, ...] = ()
    exposure_steps: tuple[str, ...] = ()
    """Integer features whose increment is the exposure's step."""
    frame_rate: tuple[str, ...] = ()
    frame_rate_enable: tuple[str, ...] = ()
    start_triggers: tuple[str, ...] = ()
    """The entries of `TriggerSelector` that start a frame."""
    trigger_settings: Mapping[str, FeatureValue] = field(default_factory=dict)
    """The values with which one trigger starts one frame immediately."""
    trigger_ready: tuple[str, ...] = ()
    """Boolean features that are false while the camera ignores triggers."""
    shutter_mode: tuple[str, ...] = ()
    throughput_limit: tuple[str, ...] = ()


VENDOR_FEATURES = {
    "standard": FeatureNames(
        raw_image_settings={
            "SequencerMode": "Off",  # first: an active sequencer locks the features that it cycles
            "AcquisitionMode": "Continuous",
            "ExposureMode": "Timed",
            "ExposureAuto": "Off",
            "GainAuto": "Off",
            "BlackLevelAuto": "Off",
            "GammaEnable": False,
            "Gamma": 1.0,
            "LUTEnable": False,
            "BinningHorizontal": 1,
            "BinningVertical": 1,
            "DecimationHorizontal": 1,
            "DecimationVertical": 1,
            "ChunkModeActive": False,
            "TestPattern": "Off",
        },
        exposure_time=("ExposureTime",),
        frame_rate=("AcquisitionFrameRate",),
        frame_rate_enable=("AcquisitionFrameRateEnable",),
        start_triggers=("FrameStart", "ExposureStart"),
        trigger_settings={"TriggerDelay": 0},
        shutter_mode=("SensorShutterMode",),
        throughput_limit=("DeviceLinkThroughputLimit",),
    ),
    "Allied Vision": FeatureNames(throughput_limit=("StreamBytesPerSecond",)),
    "Basler": FeatureNames(
        raw_image_settings={"SequenceEnable": False, "CenterX": False, "CenterY": False, "TestImageSelector": "Off"},
        exposure_time=("ExposureTimeAbs",),
        exposure_steps=("ExposureTimeRaw",),
        frame_rate=("AcquisitionFrameRateAbs",),
        trigger_settings={"TriggerDelayAbs": 0},
        shutter_mode=("ShutterMode",),
    ),
    "Daheng": FeatureNames(
        raw_image_settings={"SharpnessMode": "Off", "NoiseReductionMode": "Off"},
        frame_rate_enable=("AcquisitionFrameRateMode",),
    ),
    "Hikrobot": FeatureNames(start_triggers=("FrameBurstStart",), trigger_settings={"AcquisitionBurstFrameCount": 1}),
    "Lucid": FeatureNames(
        stream_settings={"StreamAutoNegotiatePacketSize": True, "StreamPacketResendEnable": True},
        trigger_ready=("TriggerArmed",),
    ),
    "Matrix Vision": FeatureNames(shutter_mode=("mvShutterMode",)),
    "Point Grey": FeatureNames(
        raw_image_settings={"AcquisitionFrameRateAuto": "Off", "GammaEnabled": False, "SharpnessEnabled": False},
        frame_rate_enable=("AcquisitionFrameRateEnabled",),
    ),
    "The Imaging Source": FeatureNames(raw_image_settings={"OffsetAutoCenter": "Off"}),
}


def _merge_entries(entries: list[FeatureNames]) -> FeatureNames:
    merged = dict(vars(entries[0]))
    for entry in entries[1:]:
        for name, value in vars(entry).items():
            merged[name] = merged[name] + value if isinstance(value, tuple) else merged[name] | value
    return FeatureNames(**merged)


KNOWN_FEATURES = _merge_entries(list(VENDOR_FEATURES.values()))
