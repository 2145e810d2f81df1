"""The models that validate requests. None has a field for the laser, a path or the bench's settings."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from holo_lab.app.holograms.request import DEFAULT_FIDELITY
from holo_lab.app.whole_panel.motion.trajectory import DEFAULT_RATE_HZ
from holo_lab.models.whole_panel.motion.paths import DEFAULT_MIN_DISTANCE_WAISTS
from holo_lab.models.whole_panel.motion.step_size import DEFAULT_MAX_DIP
from holo_lab.models.whole_panel.spots import MAX_SPOT_COUNT

_MAX_DEPTH_COUNT = 1000


class RequestModel(BaseModel):
    """The base of all request bodies. Unknown keys and non-finite numbers are rejected."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SpotModel(RequestModel):
    """One spot, with `x`, `y` and `z` in the request's `unit`. With "px", `z` is defocus in waves."""

    x: float
    y: float
    z: float = 0.0
    weight: float = 1.0
    charge: int = 0


SpotList = Annotated[list[SpotModel], Field(min_length=1, max_length=MAX_SPOT_COUNT)]


class PositionRequest(RequestModel):
    """A request whose positions are in sensor pixels or in micrometres at the sample."""

    unit: Literal["px", "um"] = "px"


class SpotsRequest(PositionRequest):
    """The body of `/spots`. `feedback` is the number of camera feedback iterations."""

    spots: SpotList
    method: str = "wgs"
    measure: bool = False
    feedback: int = 0


class SequenceRequest(PositionRequest):
    """The body of `/sequence`: one list of spots for each hologram."""

    patterns: Annotated[list[SpotList], Field(min_length=1)]
    method: str = "wgs"


class TrajectoryRequest(PositionRequest):
    """The body of `/path`. `match` pairs traps with the destinations in `to` by distance, not by order."""

    to: SpotList
    rate_hz: float = DEFAULT_RATE_HZ
    steps: int | None = None
    max_dip: float | None = None
    match: bool = False


class RearrangeRequest(PositionRequest):
    """The body of `/rearrange`. The target is `to` or `to_array`. Without `play`, the steps become the sequence."""

    occupancy: Annotated[list[bool], Field(max_length=MAX_SPOT_COUNT)]
    array: str | None = None
    to: SpotList | None = None
    to_array: str | None = None
    rate_hz: float | None = None
    max_dip: float = DEFAULT_MAX_DIP
    dump: tuple[float, float] | None = None
    min_distance_waists: float = DEFAULT_MIN_DISTANCE_WAISTS
    live: bool = True
    play: bool = True


class BinaryRequest(RequestModel):
    """A request whose body is a .npy file, which becomes `pixels`. Its other fields are in the query."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    pixels: np.ndarray


class DetectorRequest(BinaryRequest):
    """The request `/detector`. The fields are as for `Lab.panel.fit_detector`."""

    array: str | None = None
    angle_deg: float | None = None
    mirrored: bool = False


def _split_query_list(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


Window = Annotated[tuple[int, int, int, int], BeforeValidator(_split_query_list)]
"""(x, y, width, height) in sensor pixels. In a query, the values are separated by commas."""
DepthList = Annotated[list[float], BeforeValidator(_split_query_list), Field(min_length=1, max_length=_MAX_DEPTH_COUNT)]


class FieldOptions(RequestModel):
    """The options of `/beam` and `/field`, as for `Lab.beam`. Feedback implies `measure`."""

    window: Window | None = None
    fidelity: float = DEFAULT_FIDELITY
    measure: bool = False
    feedback: int = 0


class BeamRequest(PositionRequest, FieldOptions):
    """The body of `/beam`. `parameters` are those of the `kind`, with lengths in `unit`."""

    kind: str
    centres: SpotList | None = None
    parameters: dict[str, float] = {}


class FieldRequest(BinaryRequest, FieldOptions):
    """The request `/field`, whose `pixels` are a complex field (rows, columns)."""


class ShapeRequest(BinaryRequest, PositionRequest):
    """The request `/shape`, whose `pixels` are an intensity (rows, columns), or one for each depth `z` in `unit`."""

    window: Window | None = None
    z: DepthList | None = None
    feedback: int = 0


class ZStackRequest(PositionRequest):
    """The body of `/z-stack`. The fields are as for `Lab.panel.z_stack`."""

    z: DepthList
    window: Window | None = None
    measure: bool = False


class ShowRequest(RequestModel):
    """The body of `/show`: a zero-based index into the loaded sequence."""

    index: int


class PlayRequest(RequestModel):
    """The body of `/play`. By default a path plays at the rate that it was planned for."""

    rate_hz: float | None = None


class BalanceRequest(RequestModel):
    """The body of `/balance`: one value for each trap, proportional to power ** `exponent`. Null skips a trap."""

    values: list[float | None]
    exponent: float = 1.0
    gain: float = 0.8


class ArrayNameRequest(RequestModel):
    """A request that names an array of the workspace."""

    name: str


class SaveArrayRequest(ArrayNameRequest):
    """The body of `/save-array`."""

    overwrite: bool = False


class RestoreArrayRequest(ArrayNameRequest):
    """The body of `/restore-array`. The fields are as for `Lab.panel.restore_array`."""

    feedback: int = 0
    measure: bool = False
    measure_drift: bool = True


class EditRequest(PositionRequest):
    """The body of `/edit`. `remove` and the keys of `weights` are indices from 0, and `dump` is (x, y)."""

    add: SpotList | None = None
    remove: list[int] = []
    weights: dict[int, float] = {}
    dump: tuple[float, float] | None = None


class RefineRequest(RequestModel):
    """The body of `/refine`: the number of camera feedback iterations."""

    feedback: int = 1


class DiagnosticsRequest(RequestModel):
    """The body of `/diagnostics`. `map` adds a PNG image, in base64."""

    map: bool = False


class FrameRequest(RequestModel):
    """The query of `/frame`: a window in sensor pixels, which by default extends to the sensor's edges."""

    x: int = 0
    y: int = 0
    width: int | None = None
    height: int | None = None
    exposure_s: Annotated[float, Field(gt=0, le=10)] | None = None
    format: Literal["json", "npy"] = "json"
