"""Displays a saved hologram, or a pattern that identifies the screen, on the SLM."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from holo_lab.app.hardware.session import Session
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.idle_pattern import create_idle_levels, get_level_dtype
from holo_lab.core.images import read_gray_levels
from holo_lab.core.settings import BenchSettings, SlmSettings
from holo_lab.drivers.bench import translate_device_errors
from holo_lab.drivers.correction import CorrectedSlm
from holo_lab.drivers.loading import build_slm, get_device_id
from holo_lab.drivers.options import is_simulated


def read_hologram_file(path: str | Path, shape: tuple[int, int], bits: int) -> np.ndarray:
    """Return the gray levels of an image file or a result directory, for a panel of this `shape` and `bits`."""
    path = Path(path).expanduser()
    if (path / "000").is_dir() and not (path / "hologram.png").exists():
        path /= "000"
    levels = read_gray_levels(path / "hologram.png" if path.is_dir() else path)
    if levels.shape != shape:
        raise InputError(
            f"{path} is {levels.shape[1]}x{levels.shape[0]}, but the panel is {shape[1]}x{shape[0]}. A hologram cannot "
            "be resized.",
            Remedy.PROPOSE_HOLOGRAM,
        )
    if levels.max() >= 2**bits or levels.itemsize < get_level_dtype(bits).itemsize:
        raise InputError(
            f"{path} has {8 * levels.itemsize}-bit levels up to {levels.max()}, but the panel has {bits} bits. "
            "Compute the hologram for this bench."
        )
    return levels.astype(get_level_dtype(bits))


def show_file(session: Session, path: str | Path) -> np.ndarray:
    """Display and return the unmodified gray levels of an image file, or of a result directory's hologram.png."""
    bench = session.bench
    levels = read_hologram_file(path, bench.identity.panel_shape, bench.identity.panel_bits)
    if isinstance(bench.slm, CorrectedSlm):
        bench.slm.passthrough_levels = levels
    bench.show_levels(levels)
    return levels


@contextmanager
def show_screen_name(session: Session, screen: str | None = None) -> Iterator[str]:
    """Display the name of `screen`, by default the bench's SLM, on it while the context is active. Yield the name.

    The text and the background are orthogonal gratings with no flat region, because the screen may be an SLM in the
    beam.
    """
    section = SlmSettings("screen", options={"screen": screen}) if screen else session.settings.slm
    root, open_section = session.workspace.root, session.slm_settings
    with ExitStack() as stack:
        if is_simulated(section) or (open_section and _is_same_slm(section, open_section, root)):
            bench = session.bench
            if bench.is_idle or bench.levels is None:
                stack.callback(bench.show_idle_pattern)
            else:
                stack.callback(bench.show_levels, bench.levels)
            slm, show = bench.slm, bench.show_levels
        else:
            session.lock_device(stack, "SLM", section)
            wavelength_nm = BenchSettings.wavelength_nm if screen else session.settings.wavelength_nm
            slm = stack.enter_context(closing(build_slm(section, wavelength_nm, root)))
            show = translate_device_errors("SLM")(slm.show)
        shape = (slm.shape[0], slm.shape[1])
        name = getattr(getattr(slm, "screen", None), "name", "SLM")
        show(_render_text_levels(f"{name}\n{shape[1]}x{shape[0]}", shape, slm.bit_depth))
        yield name


def _is_same_slm(first: SlmSettings, second: SlmSettings, root: Path) -> bool:
    return first.driver == second.driver and get_device_id("SLM", first, root) == get_device_id("SLM", second, root)


def _render_text_levels(text: str, shape: tuple[int, int], bits: int) -> np.ndarray:
    rows, columns = shape
    mask = Image.new("1", (columns, rows))
    image_draw = ImageDraw.Draw(mask)
    font_size = min(rows / 4, 1.3 * columns / max(map(len, text.splitlines())))
    image_draw.multiline_text((columns / 2, rows / 2), text, 1, anchor="mm", align="center", font_size=font_size)
    image_draw.rectangle((0, 0, columns - 1, rows - 1), outline=1, width=max(rows // 40, 1))
    # The text is brighter than the background, so that it is legible.
    background = create_idle_levels(shape, bits)
    return np.where(np.array(mask), 2**bits - 1 - create_idle_levels(shape, bits, 0) // 2, background)
