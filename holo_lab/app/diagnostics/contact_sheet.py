"""One picture of a calibration's frames, each beside its hologram."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from holo_lab.app.diagnostics.recording import RecordedFrame

_THUMBNAIL_PX, _CAPTION_PX, _GAP_PX, _COLUMN_COUNT = 104, 28, 10, 8
_MAX_TILE_COUNT = 96
_LAST_FRAME_COUNT = 16


def select_frames(frames: list[RecordedFrame]) -> set[int]:
    """Return the indices to draw: the last frames, the first of each stage, and an even sample of the rest."""
    first_by_stage = {frame.stage: frame.index for frame in reversed(frames)}
    indices = {*first_by_stage.values(), *(frame.index for frame in frames[-_LAST_FRAME_COUNT:])}
    stride = math.ceil(len(frames) / max(_MAX_TILE_COUNT - len(indices), 1)) if len(frames) > _MAX_TILE_COUNT else 1
    return indices | {frame.index for frame in frames[::stride]}


def render_tile(frame: RecordedFrame, raw: np.ndarray, levels: np.ndarray, panel_bits: int) -> Image.Image:
    """Return the hologram and the frame side by side, above a caption. The frame has a square-root scale."""
    tile = Image.new("L", (2 * _THUMBNAIL_PX + _GAP_PX, _THUMBNAIL_PX + _CAPTION_PX + _GAP_PX), 255)
    # The maximum of each block keeps a small spot visible.
    step = math.ceil(max(raw.shape) / _THUMBNAIL_PX)
    pooled = np.nan_to_num(raw.astype(np.float32))
    for axis in (0, 1):
        pooled = np.maximum.reduceat(pooled, np.arange(0, pooled.shape[axis], step), axis)
    brightness = np.sqrt((pooled - pooled.min()) / max(float(np.ptp(pooled)), 1.0))
    for column, values in enumerate((levels / 2**panel_bits, brightness)):
        image = Image.fromarray((255 * values).astype(np.uint8))
        scale = (_THUMBNAIL_PX - 2) / max(image.size)
        size = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
        tile.paste(image.resize(size, Image.Resampling.NEAREST), (column * _THUMBNAIL_PX, 0))
    caption = (
        f"{frame.index}: {frame.stage[:38]}\n{frame.exposure_s * 1e3:.3g} ms, {raw.min():g} to {raw.max():g} counts"
    )
    ImageDraw.Draw(tile).multiline_text((0, _THUMBNAIL_PX), caption, 0, ImageFont.load_default(11), spacing=2)
    return tile


def render_contact_sheet(tiles: list[Image.Image], title: str) -> Image.Image:
    """Return one or more `tiles` in a grid, under the line `title`."""
    (width, height), top = tiles[0].size, _CAPTION_PX + _GAP_PX
    size = _GAP_PX + _COLUMN_COUNT * width, top + math.ceil(len(tiles) / _COLUMN_COUNT) * height
    sheet = Image.new("L", size, 255)
    ImageDraw.Draw(sheet).text((_GAP_PX, _GAP_PX), title, 0, ImageFont.load_default(14))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, _COLUMN_COUNT)
        sheet.paste(tile, (_GAP_PX + column * width, top + row * height))
    return sheet
