"""Designs: targets drawn by the user, their files, and their rendering as intensity images."""

from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field

from holo_lab.app.io.field_files import is_complex_source, read_fields
from holo_lab.app.io.targets import read_targets
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.records import Roi
from holo_lab.core.storage import Array, load_from_zip, serialize_to_zip, stored_record, write_atomically
from holo_lab.models.aperture.shapes import SIGMA_PER_SPOT, create_arc_path, rasterize_path
from holo_lab.models.aperture.solver import Target
from holo_lab.models.whole_panel.fields.beam_kinds import BEAM_KINDS

DESIGN_SUFFIX = ".holodesign"
MAX_SHAPE_COUNT, MAX_POINT_COUNT = 200, 1000
_SEGMENT_POINT_COUNT = 8
_MAX_IMAGE_SIDE_PX, _MAX_WINDOW_PX = 1024, 10_000
_MAX_CACHED_PIXEL_COUNT = 256**2
MIN_WINDOW_PX, MIN_SHAPE_WIDTH = 8, 0.2

ShapeKind = Literal["spot", "line", "ring", "brush", "disc", "box"]
_Coordinate = Annotated[float, Field(ge=-1e4, le=1e4)]
Point = tuple[_Coordinate, _Coordinate]


@stored_record()
@dataclass(frozen=True)
class DesignShape:
    """One element of a design."""

    kind: ShapeKind
    points: Annotated[tuple[Point, ...], Field(min_length=1, max_length=MAX_POINT_COUNT)]
    """(x, y) in pixels of the design's window. A ring or a disc has its center and a point on its circle, and a box
    two opposite corners."""
    weight: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The intensity relative to the other shapes."""
    width: Annotated[float, Field(ge=MIN_SHAPE_WIDTH, le=10)] = 1.0
    """The line width, in diffraction-limited spot widths."""

    @property
    def path_xy(self) -> np.ndarray:
        """(n, 2) vertices of the shape's center line or outline, in window pixels."""
        points = np.array(self.points)
        if self.kind == "box":
            return np.column_stack([points[[0, -1, -1, 0, 0], 0], points[[0, 0, -1, -1, 0], 1]])
        if self.kind not in ("ring", "disc"):
            return points
        return create_arc_path(points[0], float(np.hypot(*(points[-1] - points[0]))))

    def translate_by(self, shift_xy: np.ndarray) -> "DesignShape":
        """Return the shape translated by `shift_xy` (2,), in window pixels."""
        return replace(self, points=_convert_to_points(np.array(self.points) + shift_xy))


@stored_record()
@dataclass(frozen=True)
class DesignBeam:
    """A standard beam of `BEAM_KINDS` at `center_xy` on the sensor. Absent `parameters` have the bench's defaults."""

    kind: str
    center_xy: Point
    parameters: dict[str, float] = field(default_factory=dict)


@stored_record("Design", image="picture")
@dataclass(frozen=True, eq=False)
class Design:
    """Shapes over an optional image, in a `window` of the sensor or else on an ROI of `roi_px` by `roi_px` pixels."""

    roi_px: Annotated[int, Field(ge=16, le=512)]
    shapes: Annotated[tuple[DesignShape, ...], Field(max_length=MAX_SHAPE_COUNT)] = ()
    image: Array | None = field(default=None, repr=False)
    """The background image, with a peak of 1. It is scaled to fit the window, at its own aspect ratio.
    A complex one is a field."""
    peak_counts: Annotated[float, Field(gt=0, lt=1e9)] | None = None
    """The requested peak intensity. None requests only the shape, at the highest attainable intensity."""
    window: Roi | None = None
    """The target's rectangle on the sensor. None is the ROI."""
    image_name: str = ""
    beam: DesignBeam | None = None
    """If there is one, it is the target instead of the shapes and the image."""
    is_inverted: bool = False
    """Whether `image` is the negative of its file."""

    @property
    def is_field(self) -> bool:
        """Whether the target has a phase, as a beam or a complex image does. Shapes are then ignored."""
        return bool(self.beam) or (self.image is not None and np.iscomplexobj(self.image))

    @property
    def has_light_background(self) -> bool:
        """Whether the real `image` is dark on a light background, as most logos are. Its border decides."""
        return self.image is not None and not self.is_field and _has_bright_border(self.image)

    @property
    def name(self) -> str:
        """A few words that identify the target."""
        if self.beam:
            description = BEAM_KINDS[self.beam.kind].description
            return description[0].upper() + description[1:]
        return self.image_name or "Drawing"

    @property
    def window_shape(self) -> tuple[int, int]:
        """The (rows, columns) of the target."""
        return self.window.shape if self.window else (self.roi_px, self.roi_px)

    @classmethod
    def create_example(cls, roi_px: int) -> "Design":
        """Return a design of three spots on an ROI of width `roi_px`."""
        positions_xy = np.array([[0.32, 0.34], [0.69, 0.4], [0.47, 0.69]]) * roi_px
        return cls(
            roi_px, tuple(DesignShape("spot", _convert_to_points(position_xy[None])) for position_xy in positions_xy)
        )

    def with_shape(self, index: int, shape: DesignShape | None) -> "Design":
        """Return a copy with the shape at `index` replaced, appended if `index` is past the end, or removed if None."""
        shapes = (*self.shapes[:index], *([shape] if shape else []), *self.shapes[index + 1 :])
        if len(shapes) > MAX_SHAPE_COUNT:
            raise InputError(f"A design holds at most {MAX_SHAPE_COUNT} shapes. Delete some, or import an image.")
        return replace(self, shapes=shapes)

    def with_image(self, path: Path) -> "Design":
        """Return a copy with the image in `path` as background.

        A picture that is dark on a light background is inverted. A file in counts never is, and sets `peak_counts`.
        """
        if is_complex_source(path):
            if len(fields := read_fields(path, None)) > 1:
                raise InputError(f"{path} is a stack of {len(fields)} fields. Use More > Holograms for a stack.")
            image = fields[0] / np.abs(fields).max()
            return replace(self, image=image, image_name=path.name, peak_counts=None, is_inverted=False)
        targets = read_targets(path, self.roi_px)
        if len(targets) > 1:
            raise InputError(f"{path} is a stack of {len(targets)} targets. Use More > Holograms for a stack.")
        if targets.shape_only:
            inverted_targets = read_targets(path, self.roi_px, invert=True)
            if _should_invert(targets.images[0], inverted_targets.images[0]):
                targets = inverted_targets
        (target,) = replace(targets, roi_px=min(max(targets.images.shape[1:]), _MAX_IMAGE_SIDE_PX))
        peak = float(target.image.max())
        # The reader pads an image to a square, which would shrink it in a window of the image's own shape.
        shape = np.array(targets.images.shape[1:])
        height, width = np.maximum(np.rint(shape * len(target.image) / shape.max()), 1).astype(int)
        top, left = (len(target.image) - height) // 2, (len(target.image) - width) // 2
        image = target.image[top : top + height, left : left + width] / peak
        peak_counts = None if target.shape_only else peak
        return replace(self, image=image, image_name=path.name, peak_counts=peak_counts, is_inverted=targets.invert)

    def with_inverted_image(self) -> "Design":
        """Return a copy whose real `image` has bright and dark exchanged."""
        if self.image is None or self.is_field or not (contrast := np.ptp(self.image)):
            raise InputError("Only a picture that is not uniform can be inverted.")
        return replace(self, image=(self.image.max() - self.image) / contrast, is_inverted=not self.is_inverted)

    def with_window(self, window: Roi | None) -> "Design":
        """Return the design in `window`, or for None in the ROI. Shapes scale with its shorter side."""
        return self._scale_shapes(replace(self, window=window))

    def resize_to(self, roi_px: int) -> "Design":
        """Return the design for an ROI of width `roi_px`. Only a design without a `window` is scaled."""
        return self if roi_px == self.roi_px else self._scale_shapes(replace(self, roi_px=roi_px))

    def render_target(self, spot_px: float) -> Target | None:
        """Return the target image, or None if it is dark. `spot_px` is the diffraction limit in camera pixels."""
        window_shape = self.window_shape
        if self.image is not None and np.iscomplexobj(self.image):
            return Target(_fit_image(np.abs(self.image) ** 2, window_shape), True)
        image = np.zeros(window_shape, np.float32) if self.image is None else _fit_image(self.image, window_shape)
        rasterize_shape = _rasterize_shape if _is_cacheable(window_shape) else _rasterize_shape.__wrapped__
        for shape in self.shapes:
            image = np.maximum(image, rasterize_shape(shape, spot_px, window_shape))
        if image.max() < 1e-3:
            return None
        return Target(image * np.float32((self.peak_counts or 1) / image.max()), self.peak_counts is None)

    def _scale_shapes(self, design: "Design") -> "Design":
        """Return `design` with these shapes, scaled about the center from this window to that of `design`."""
        if design.window_shape == self.window_shape:
            return design
        scale = min(design.window_shape) / min(self.window_shape)
        old_center_xy, new_center_xy = ((np.array(item.window_shape[::-1]) - 1) / 2 for item in (self, design))
        shapes = (
            replace(shape, points=_convert_to_points((np.array(shape.points) - old_center_xy) * scale + new_center_xy))
            for shape in self.shapes
        )
        return replace(design, shapes=tuple(shapes))


def get_designs_directory(workspace: Workspace) -> Path:
    """Return the default directory for designs and trap lists."""
    return workspace.root / "designs"


def get_autosave_path(workspace: Workspace, stem: str = "last") -> Path:
    """Return the path that keeps the current design between runs of the application."""
    return get_designs_directory(workspace) / f"{stem}{DESIGN_SUFFIX}"


def save_design(path: Path, design: Design) -> None:
    """Write `design` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_to_zip(design))


def load_design(path: Path, roi_px: int) -> Design:
    """Return the design in `path`, for an ROI of width `roi_px`."""
    design = load_from_zip(Design, path)
    image = design.image
    if image is not None and not (
        image.ndim == 2 and image.size and image.dtype.kind in "fc" and np.isfinite(image).all()
    ):
        raise StorageError(f"The image in {path} is damaged. Restore the file from a backup.")
    beam = design.beam
    if beam and not (beam.kind in BEAM_KINDS and set(beam.parameters) <= set(BEAM_KINDS[beam.kind].parameter_names)):
        raise StorageError(f"The beam {beam} in {path} is unknown. Restore the file from a backup.")
    if not MIN_WINDOW_PX <= min(design.window_shape) <= max(design.window_shape) <= _MAX_WINDOW_PX:
        raise StorageError(f"The window {design.window} in {path} is invalid. Restore the file from a backup.")
    return design.resize_to(roi_px)


def _convert_to_points(xy: np.ndarray) -> tuple[Point, ...]:
    return tuple((x, y) for x, y in xy.tolist())


def _has_bright_border(image: np.ndarray) -> bool:
    border = np.concatenate([image[[0, -1]].ravel(), image[:, [0, -1]].ravel()])
    return bool(np.median(border) > (float(image.min()) + float(image.max())) / 2)


def _should_invert(over_black: np.ndarray, over_white: np.ndarray) -> bool:
    """Return whether a picture is dark on light, given its luminance over a black and over a white background.

    A transparent border is dark either way. Then the polarity with more light wins, so that black parts are not lost.
    """
    if _has_bright_border(over_black):
        return True
    negative = over_white.max() - over_white
    return not _has_bright_border(negative) and bool(negative.sum() > 1.001 * over_black.sum())


def _is_cacheable(window_shape: tuple[int, int]) -> bool:
    return window_shape[0] * window_shape[1] <= _MAX_CACHED_PIXEL_COUNT


def _fit_image(image: np.ndarray, window_shape: tuple[int, int]) -> np.ndarray:
    """Scale `image` to fit `window_shape` at its own aspect ratio, and center it on zeros."""
    scale = np.min(np.divide(window_shape, image.shape))
    height, width = (max(1, round(side * scale)) for side in image.shape)
    scaled = Image.fromarray(np.ascontiguousarray(image, np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    margins = window_shape[0] - height, window_shape[1] - width
    return np.pad(np.asarray(scaled), [(margin // 2, margin - margin // 2) for margin in margins])


@lru_cache(maxsize=MAX_SHAPE_COUNT + 8)
def _rasterize_shape(shape: DesignShape, spot_px: float, window_shape: tuple[int, int]) -> np.ndarray:
    """Rasterize `shape` in cached segments, so that extending a stroke recomputes only its last segment."""
    if shape.kind in ("disc", "box"):
        return np.float32(shape.weight) * _rasterize_flat_top(shape, window_shape)
    path, sigma_px = _convert_to_points(shape.path_xy), SIGMA_PER_SPOT * spot_px * shape.width
    rasterize_segment = _rasterize_segment if _is_cacheable(window_shape) else _rasterize_segment.__wrapped__
    segments = (
        rasterize_segment(path[start : start + _SEGMENT_POINT_COUNT + 1], sigma_px, window_shape)
        for start in range(0, max(len(path) - 1, 1), _SEGMENT_POINT_COUNT)
    )
    return np.float32(shape.weight) * reduce(np.maximum, segments)


def _rasterize_flat_top(shape: DesignShape, window_shape: tuple[int, int]) -> np.ndarray:
    """Return 1 inside a disc or a box and 0 outside, with an edge of one pixel."""
    first_xy, last_xy = np.array(shape.points)[[0, -1]]
    center_xy = first_xy if shape.kind == "disc" else (first_xy + last_xy) / 2
    half_width, half_height = np.abs(last_xy - center_xy)
    x, y = np.abs(np.arange(window_shape[1]) - center_xy[0]), np.abs(np.arange(window_shape[0]) - center_xy[1])[:, None]
    if shape.kind == "disc":
        depth_px = np.hypot(half_width, half_height) - np.hypot(x, y)
    else:
        depth_px = np.minimum(half_width - x, half_height - y)
    return np.clip(depth_px + 0.5, 0, 1).astype(np.float32)


@lru_cache(maxsize=MAX_POINT_COUNT // _SEGMENT_POINT_COUNT + 8)
def _rasterize_segment(path: tuple[Point, ...], sigma_px: float, window_shape: tuple[int, int]) -> np.ndarray:
    return rasterize_path(np.array(path), sigma_px, window_shape).astype(np.float32)
