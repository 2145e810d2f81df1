"""A fake camera at the harvesters boundary, which images the simulated bench.

Its features are a real GenApi node map, so increments, limits, locks and types are enforced. While it is free-running,
it fills its queue with frames of the previous hologram, like a real camera.
"""

import re
import uuid
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from genicam import genapi, gentl
from harvesters.core import ImageAcquirer
from harvesters.util.pfnc import dict_by_names

from holo_lab.core.records import Roi
from holo_lab.drivers.genicam import camera, producers, stream
from holo_lab.drivers.genicam.pixels import PIXEL_FORMAT_BITS
from holo_lab.drivers.simulated.devices import SimulatedSlm
from holo_lab.drivers.simulated.parameters import SimulationOptions
from holo_lab.drivers.simulated.state import SimulationState

_LOCKED = "<pIsLocked>TLParamsLocked</pIsLocked>"
_RIGS = {}


def pack_frame(frame, pixel_format, padding=0):
    """Return the bytes of `frame`, encoded independently of the decoder from the Pixel Format Naming Convention."""
    bits = PIXEL_FORMAT_BITS[pixel_format]

    def pack_row(values):
        if pixel_format.endswith("Packed"):
            a, b = np.append(values, [0] * (len(values) % 2)).astype(int).reshape(-1, 2).T
            low = 2 ** (bits - 8)
            data = np.column_stack([a // low, a % low + 16 * (b % low), b // low]).astype(np.uint8).tobytes()
            return data[: (3 * len(values) + 1) // 2]
        if pixel_format.endswith("p"):
            return np.packbits(values[:, None].astype(int) >> np.arange(bits) & 1, bitorder="little").tobytes()
        return values.astype(np.uint8 if bits == 8 else "<u2").tobytes()

    return b"".join(pack_row(row) + b"\xaa" * padding for row in frame) if padding else pack_row(frame.ravel())


def format_enumeration(name, entries, lock=""):
    entry_xml = "".join(f'<EnumEntry Name="{entry}"><Value>{n}</Value></EnumEntry>' for n, entry in enumerate(entries))
    return f'<Enumeration Name="{name}">{lock}{entry_xml}<Value>0</Value></Enumeration>'


def format_float(name, value, minimum, maximum):
    return f'<Float Name="{name}"><Value>{value}</Value><Min>{minimum}</Min><Max>{maximum}</Max></Float>'


def format_integer(name, value, minimum, maximum, increment=1):
    limits = f"<Min>{minimum}</Min><Max>{maximum}</Max><Inc>{increment}</Inc>"
    return f'<Integer Name="{name}"><Value>{value}</Value>{limits}</Integer>'


def format_boolean(name, value):
    return (
        f'<Boolean Name="{name}"><pValue>{name}Now</pValue></Boolean>'
        f'<Integer Name="{name}Now"><Value>{int(value)}</Value></Integer>'
    )


def format_selected_enumeration(name, entries, initial_indices):
    """Return an enumeration that has one value for each entry of `TriggerSelector`."""
    values = "".join(f'<ValueIndexed Index="{n}">{index}</ValueIndexed>' for n, index in enumerate(initial_indices))
    return format_enumeration(name, entries).replace("<Value>0</Value></Enumeration>", "") + (
        f'<pValue>{name}Now</pValue></Enumeration><Integer Name="{name}Now"><pIndex>TriggerIndex</pIndex>{values}'
        "<ValueDefault>0</ValueDefault></Integer>"
    )


def format_triggers(trigger_types, is_enabled=False):
    """Return the trigger features. If `is_enabled`, the last of `trigger_types` waits for a hardware line."""
    selector = format_enumeration("TriggerSelector", trigger_types).replace("<Value>0</Value></Enumeration>", "")
    return (
        f'{selector}<pValue>TriggerIndex</pValue></Enumeration><Integer Name="TriggerIndex"><Value>0</Value></Integer>'
        + format_selected_enumeration("TriggerMode", ["Off", "On"], [0] * (len(trigger_types) - 1) + [int(is_enabled)])
        + format_selected_enumeration("TriggerSource", ["Line0", "Software"], [0] * len(trigger_types))
    )


def _create_node_map(shape, formats, trigger, vendor_nodes):
    def format_bounded_integer(name, other, full_size, value, minimum, increment):
        return (
            f'<Integer Name="{name}">{_LOCKED}<Value>{value}</Value><Min>{minimum}</Min><pMax>{name}Limit</pMax>'
            f'<Inc>{increment}</Inc></Integer><IntSwissKnife Name="{name}Limit"><pVariable '
            f'Name="O">{other}Now</pVariable>'
            f"<Formula>{full_size}-O</Formula></IntSwissKnife>"
        ).replace(f"<Value>{value}</Value>", f"<pValue>{name}Now</pValue>") + (
            f'<Integer Name="{name}Now"><Value>{value}</Value></Integer>'
        )

    nodes = [
        '<Integer Name="TLParamsLocked"><Value>0</Value></Integer>',
        # As another program left it: a small window away from the corner, and automatic controls on.
        format_bounded_integer("Width", "OffsetX", shape[1], 64, 32, 16),
        format_bounded_integer("OffsetX", "Width", shape[1], 16, 0, 8),
        format_bounded_integer("Height", "OffsetY", shape[0], 64, 8, 4),
        format_bounded_integer("OffsetY", "Height", shape[0], 10, 0, 2),
        format_enumeration("PixelFormat", formats, _LOCKED),
        format_enumeration("ExposureAuto", ["Continuous", "Off"]),
        format_enumeration("GainAuto", ["Continuous", "Off"]),
        format_float("ExposureTime", 5000, 10, 2e6),
        format_float("Gain", 0, 0, 24),
        format_float("Gamma", 0.7, 0.2, 4),
        format_float("BlackLevel", 0, 0, 50),
    ]
    if trigger:
        nodes.append(format_triggers(["AcquisitionStart", "FrameStart"]))
    return load_node_map([*nodes, *vendor_nodes])


def load_node_map(nodes):
    """Return the node map of the XML `nodes`. A later node replaces an earlier one of the same name."""
    xml_by_name = {re.search(r'Name="(\w+)"', xml)[1]: xml for xml in nodes}
    xml = "".join(xml for xml in xml_by_name.values() if not xml.startswith("<Absent"))
    names = re.findall(r'<(?:Integer|Float|Boolean|Enumeration) Name="(\w+)"', xml)
    features = "".join(f"<pFeature>{name}</pFeature>" for name in names if not name.endswith(("Now", "Index")))
    nodes = [f'<Category Name="Root">{features}</Category>', xml]
    versions = " ".join(
        f'{schema}{part}Version="1"' for schema in ("", "Schema") for part in ("Major", "Minor", "SubMinor")
    )
    node_map = genapi.NodeMap()
    node_map.load_xml_from_string(
        f'<?xml version="1.0"?><RegisterDescription ModelName="Fake" VendorName="Tests" StandardNameSpace="None" '
        f'{versions} ProductGuid="{uuid.uuid4()}" VersionGuid="{uuid.uuid4()}" '
        f'xmlns="http://www.genicam.org/GenApi/Version_1_1">{"".join(nodes)}</RegisterDescription>'
    )
    return node_map


class FakeCameraRig:
    """A camera and its simulation. It replaces both `Harvester` and the `ImageAcquirer` that it creates."""

    def __init__(self, pixel_format="Mono12", trigger="works", padding=0, top_aligned=False, nodes=(), **options):
        self._vendor_nodes, self._callbacks, self.data_streams = nodes, {}, []
        self.get_fault = lambda: None
        """Returns the fault of the current frame: "incomplete", "lost" or None."""
        self.accepts_trigger, self.modify_buffer = lambda: True, lambda buffer: None
        self.start_count = 0
        self.simulation = SimulationState(SimulationOptions(sensor_bits=PIXEL_FORMAT_BITS[pixel_format], **options))
        self.serial, self.clock = uuid.uuid4().hex[:8], self.simulation.clock
        self.pixel_format, self.trigger, self.padding, self.top_aligned = pixel_format, trigger, padding, top_aligned
        self.exposure_count, self.before_exposure = 0, lambda: None
        self.delays_s = deque()
        """How late each of the next frames is delivered. Infinity drops it."""
        self.last_frame = None
        self._available_at_s, self._running, self._connected = 0.0, False, False
        self._queue = deque()
        self._reset_features()
        _RIGS[self.serial] = self

    def format_bench_file(self, options=""):
        return (
            f"[slm]\ndriver = '{__name__}:RigSlm'\n[slm.options]\nrig = '{self.serial}'\n"
            f"[camera]\ndriver = 'genicam'\n[camera.options]\nserial = '{self.serial}'\n{options}\n"
        )

    def lose_power(self, seconds):
        self._available_at_s, self._connected, self._running = self.clock.now() + seconds, False, False
        self._reset_features()

    def fill_queue(self):
        waits_for_trigger = self.trigger == "works" and self.nodes.TriggerMode.value == "On"
        while self._running and not waits_for_trigger and len(self._queue) < 3:
            self._expose_frame()

    def _reset_features(self):
        self.nodes = _create_node_map(
            self.simulation.options.sensor_shape, ["RGB8", self.pixel_format], self.trigger, self._vendor_nodes
        )

    def get_true_exposure(self):
        """Return the sensor's exposure in seconds, which is truncated to the steps of any `ExposureTimeRaw`."""
        if raw := getattr(self.nodes, "ExposureTimeRaw", None):
            return self.nodes.ExposureTimeAbs.value // raw.inc * raw.inc / 1e6
        return self.nodes.ExposureTime.value / 1e6

    def _expose_frame(self):
        self.before_exposure()
        self._require_connection()
        self.exposure_count += 1
        nodes = self.nodes
        window = Roi(nodes.OffsetX.value, nodes.OffsetY.value, nodes.Width.value, nodes.Height.value)
        self.last_frame = frame = self.simulation.capture_frame(
            window, self.get_true_exposure() * 10 ** (nodes.Gain.value / 20)
        )
        self.last_window = window
        if self.top_aligned:
            frame = frame << 16 - PIXEL_FORMAT_BITS[self.pixel_format]
        buffer = SimpleNamespace(
            raw_buffer=bytearray(pack_frame(frame, self.pixel_format, self.padding)),
            pixel_format=dict_by_names[nodes.PixelFormat.value],
            width=window.width,
            height=window.height,
            padding_x=self.padding,
            image_offset=0,
            parent=self,
        )
        self.modify_buffer(buffer)
        if (fault := self.get_fault()) == "lost":
            return
        buffer.is_complete = fault is None
        self._queue.append((self.clock.now() + (self.delays_s.popleft() if self.delays_s else 0), buffer))

    def _require_connection(self):
        if not self._connected:
            raise gentl.IoException("the device is gone")

    # Harvester

    @property
    def device_info_list(self):
        properties = {"serial_number": self.serial, "vendor": "Tests", "model": "Fake"}
        return [SimpleNamespace(property_dict=properties)] * (self.clock.now() >= self._available_at_s)

    def update(self):
        self._connected = False

    reset = destroy = update

    def create(self, index):
        self._connected = True
        return self

    # ImageAcquirer

    @property
    def remote_device(self):
        rig, nodes = self, self.nodes

        class TriggerNodeMap:
            def __getattr__(self, name):
                if name == "TriggerSoftware" and rig.trigger:
                    return SimpleNamespace(execute=rig._handle_trigger)
                return getattr(nodes, name)

        return SimpleNamespace(node_map=TriggerNodeMap())

    def _handle_trigger(self):
        self._require_connection()
        if self._running and self.trigger == "works" and self.nodes.TriggerSource.value == "Software":
            burst = getattr(self.nodes, "AcquisitionBurstFrameCount", None)
            for _ in range(self.accepts_trigger() * (burst.value if burst else 1)):
                self._expose_frame()

    def add_callback(self, event, callback):
        self._callbacks[event] = callback

    def start(self):
        self._require_connection()
        self._running, self.nodes.TLParamsLocked.value = True, 1
        self.start_count += 1

    def stop(self):
        self._require_connection()
        self._running, self.nodes.TLParamsLocked.value = False, 0
        self._queue.clear()

    def try_fetch(self, *, timeout, is_raw):
        self._require_connection()
        assert timeout > 0, "harvesters would wait for ever"
        if not self._queue and not (self.trigger == "works" and self.nodes.TriggerMode.value == "On"):
            self._expose_frame()
        if not self._queue or self._queue[0][0] > self.clock.now():
            return None
        if (buffer := self._queue.popleft()[1]).is_complete:
            return buffer
        self._callbacks[ImageAcquirer.Events.INCOMPLETE_BUFFER].emit(self)
        return None

    def queue_buffer(self, buffer):
        np.frombuffer(buffer.raw_buffer, np.uint8)[:] = 0x55  # the producer writes the next frame here


class RigSlm(SimulatedSlm):
    """The plug-in SLM of a rig."""

    def __init__(self, rig):
        self._rig = _RIGS[rig]
        super().__init__(self._rig.simulation)

    def show(self, levels):
        self._rig.fill_queue()
        super().show(levels)


@pytest.fixture
def create_rig(monkeypatch):
    """A factory of `FakeCameraRig` objects. The driver's waits use the simulation's virtual clock."""

    def create_and_install(**options):
        rig = FakeCameraRig(**options)
        monkeypatch.setattr(producers, "Harvester", lambda: rig)
        for module in (camera, stream):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=rig.clock.now, sleep=rig.clock.sleep))
        return rig

    monkeypatch.delenv("GENICAM_GENTL64_PATH", raising=False)
    yield create_and_install
    _RIGS.clear()
