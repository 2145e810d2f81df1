"""The features that distinguish each vendor's node map from that of `fake_harvesters`."""

from tests.support.fake_harvesters import (
    format_boolean,
    format_enumeration,
    format_float,
    format_integer,
    format_triggers,
)


def format_rate_limited_exposure(enable_feature=None):
    """Return an exposure whose maximum is the frame period, which is 1/50 s unless `enable_feature` is set."""
    enabled = f'<pVariable Name="E">{enable_feature}Now</pVariable>' if enable_feature else ""
    return [
        '<Float Name="ExposureTime"><Value>5000</Value><Min>10</Min><pMax>FramePeriod</pMax></Float>'
        f'<SwissKnife Name="FramePeriod"><pVariable Name="R">AcquisitionFrameRate</pVariable>{enabled}'
        f"<Formula>1000000/({'E ? R : 50' if enable_feature else 'R'})</Formula></SwissKnife>",
        format_float("AcquisitionFrameRate", 40, 0.5, 50),
        *([format_boolean(enable_feature, False)] if enable_feature else []),
    ]


PACKET_SIZE = format_integer("GevSCPSPacketSize", 9000, 576, 9000, 8)
VENDOR_NODES = {
    "standard": [
        format_triggers(["AcquisitionStart", "FrameStart"], is_enabled=True),
        format_enumeration("SequencerMode", ["On", "Off"]),
        format_boolean("ChunkModeActive", True),
        format_float("TriggerDelay", 3e6, 0, 1e7),
        format_enumeration("SensorShutterMode", ["GlobalReset", "Rolling"]),
        *format_rate_limited_exposure(),  # as on IDS cameras
    ],
    "Allied Vision": [PACKET_SIZE, format_integer("StreamBytesPerSecond", 115_000_000, 1_000_000, 124_000_000)],
    "Basler": [
        '<Absent Name="ExposureTime"/>',
        format_float("ExposureTimeAbs", 3500, 35, 999_985),
        format_integer("ExposureTimeRaw", 3500, 35, 999_985, 35),
        format_boolean("CenterX", True),
        format_boolean("AcquisitionFrameRateEnable", True),
        format_float("AcquisitionFrameRateAbs", 2, 0.1, 100),
        PACKET_SIZE,
        format_integer("GevSCPD", 0, 0, 1_000_000),
    ],
    "Daheng": [
        format_enumeration("AcquisitionFrameRateMode", ["On", "Off"]),
        format_float("AcquisitionFrameRate", 2, 0.1, 100),
        format_enumeration("NoiseReductionMode", ["On", "Off"]),
        format_enumeration("DeviceLinkThroughputLimitMode", ["Off", "On"]),
        format_integer("DeviceLinkThroughputLimit", 400_000_000, 8_000_000, 400_000_000, 1_000_000),
    ],
    "Hikrobot": [
        format_enumeration("BinningHorizontal", ["BinningHorizontal2", "BinningHorizontal1"]),
        format_enumeration("DecimationVertical", ["DecimationVertical4", "DecimationVertical1"]),
        format_integer("Gamma", 2, 0, 4),
        format_enumeration("LUTEnable", ["On", "Off"]),
        format_triggers(["FrameBurstStart"], is_enabled=True),
        format_integer("AcquisitionBurstFrameCount", 3, 1, 1023),
    ],
    "Lucid": [format_boolean("TriggerArmed", True), *format_rate_limited_exposure("AcquisitionFrameRateEnable")],
    "Matrix Vision": [format_enumeration("mvShutterMode", ["mvGlobalReset", "mvRollingShutter", "mvGlobalShutter"])],
    "Point Grey": [
        format_enumeration("AcquisitionFrameRateAuto", ["Continuous", "Off"]),
        *format_rate_limited_exposure("AcquisitionFrameRateEnabled"),
    ],
    "The Imaging Source": [format_enumeration("OffsetAutoCenter", ["On", "Off"]), format_integer("Gamma", 100, 1, 500)],
}
