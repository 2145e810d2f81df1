"""The packet size and throughput of a camera's link."""

from genicam import genapi

from holo_lab.drivers.genicam.features import CameraFeatures, find_nearest_value
from holo_lab.drivers.genicam.vendors import KNOWN_FEATURES, FeatureValue

_ETHERNET_PACKET_BYTES = 1500
_MIN_THROUGHPUT_BYTES_PER_S = 5_000_000
_MIN_PACKET_DELAY_S, _MAX_PACKET_DELAY_S = 1e-5, 3e-4


def find_slower_link(features: CameraFeatures, packet_size_only: bool) -> dict[str, FeatureValue]:
    """Return the next settings to try on a link that loses packets, or an empty dictionary if there are none.

    The order is: no jumbo packets; half the throughput; twice the delay between packets. The stream must be stopped.
    """
    size = features.find_node("GevSCPSPacketSize")
    if isinstance(size, genapi.IInteger) and size.value > _ETHERNET_PACKET_BYTES >= size.min:
        return {"GevSCPSPacketSize": _ETHERNET_PACKET_BYTES - (_ETHERNET_PACKET_BYTES - size.min) % size.inc}
    if packet_size_only:
        return {}
    settings: dict[str, FeatureValue] = {}
    if features.try_set_feature("DeviceLinkThroughputLimitMode", "On"):
        settings["DeviceLinkThroughputLimitMode"] = "On"
    if isinstance(limit := features.find_node(*KNOWN_FEATURES.throughput_limit), genapi.IInteger):
        lower_limit = find_nearest_value(limit, max(limit.value / 2, _MIN_THROUGHPUT_BYTES_PER_S))
        return settings | {limit.node.name: lower_limit} if lower_limit < limit.value else {}
    if isinstance(delay := features.find_node("GevSCPD"), genapi.IInteger):
        tick_hz = features.get_value("GevTimestampTickFrequency") or 1e9
        delay_s = min(max(2 * delay.value / tick_hz, _MIN_PACKET_DELAY_S), _MAX_PACKET_DELAY_S)
        if (longer_delay := find_nearest_value(delay, delay_s * tick_hz)) > delay.value:
            return {"GevSCPD": longer_delay}
    return {}
