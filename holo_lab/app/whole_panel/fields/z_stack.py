"""Images of a hologram at several depths."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from holo_lab.app.holograms.plots import compute_extent
from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Z_STACK_FILES = ("predicted.tif", "measured.tif", "views.png", "z-stack.json")


@dataclass(frozen=True, kw_only=True, repr=False)
class ZStack:
    """Images (planes, rows, columns) of `window`, in counts at the calibration's exposure.

    Attributes:
        window: The rectangle of the sensor that the images cover, in px.
        z_waves: The depth of each plane, as a trap's `z`.
        z_um: The same in the sample, if its scale is known.
        um_per_px: The size of a pixel in the sample, if it is known.
        predicted: The twin's images.
        measured: The camera's, if they were requested. A saturated pixel is NaN.
        notes: Warnings for the user.
    """

    window: Roi
    z_waves: np.ndarray
    z_um: np.ndarray | None
    um_per_px: float | None
    predicted: np.ndarray
    measured: np.ndarray | None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<ZStack: {self.summary()}>"

    def summary(self) -> str:
        """Return the extent of the stack and any warnings, as a few lines of text."""
        heading = (
            f"{len(self.z_waves)} planes of {self.window.width}x{self.window.height} px, from {self.z_waves[0]:g} to "
            f"{self.z_waves[-1]:g} waves, {' and '.join(self._get_stacks())}"
        )
        return "\n".join([heading, *self.notes])

    def get_xz_view(self, y: int | None = None, measured: bool = False) -> np.ndarray:
        """Return the section (planes, columns) at the sensor row `y`, or with None the maximum over all rows."""
        if (stack := self.measured if measured else self.predicted) is None:
            raise InputError("This z-stack was not measured. Make it with measure=True.")
        if y is None:
            return np.fmax.reduce(stack, axis=1)
        if y not in (rows := range(self.window.y, self.window.y + self.window.height)):
            raise InputError(f"y is {y}. Give a row of the window, {rows[0]} to {rows[-1]}.")
        return stack[:, int(y) - self.window.y]

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the maximum along z (x–y view), and along y (x–z view)."""
        from matplotlib.figure import Figure

        stacks, extent = self._get_stacks(), compute_extent(self.window)
        z, unit = (self.z_waves, "waves") if self.z_um is None else (self.z_um, "µm")
        order, x = np.argsort(z), np.arange(self.window.width) + self.window.x
        figure = Figure((4.2 * len(stacks) + 0.8, 7), layout="constrained")
        all_axes = figure.subplots(2, len(stacks), squeeze=False)
        style: dict[str, Any] = {"cmap": "inferno", "vmin": 0, "vmax": max(np.nanmax(s) for s in stacks.values())}
        for (xy_axes, xz_axes), (name, stack) in zip(all_axes.T, stacks.items(), strict=True):
            artist = xy_axes.imshow(np.fmax.reduce(stack, axis=0), extent=extent, **style)
            xy_axes.set(title=f"{name}, x–y", ylabel="sensor y (px)")
            xz_axes.pcolormesh(x, z[order], np.fmax.reduce(stack, axis=1)[order], shading="nearest", **style)
            xz_axes.set(title=f"{name}, x–z", xlabel="sensor x (px)", ylabel=f"z ({unit})")
        figure.colorbar(artist, ax=all_axes, label="counts")
        return figure

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the geometry under its JSON keys."""
        return {
            "window": self.window,
            "z_waves": self.z_waves.tolist(),
            "z_um": None if self.z_um is None else self.z_um.tolist(),
            "um_per_px": self.um_per_px,
            "measured": self.measured is not None,
            "notes": self.notes,
        }

    def encode_tiff_files(self) -> dict[str, bytes]:
        """Return each stack as a float32 ImageJ TIFF, by file name. It has a scale if the sample's is known."""
        import tifffile

        metadata: dict[str, Any] = {"axes": "ZYX", "Labels": [f"z = {z:g} waves" for z in self.z_waves]}
        resolution, files = None, {}
        if self.um_per_px and self.z_um is not None:
            resolution, metadata["unit"], spacing_um = (1 / self.um_per_px,) * 2, "um", np.diff(self.z_um)
            if spacing_um.size and np.allclose(spacing_um, spacing_um[0]):
                metadata["spacing"] = abs(float(spacing_um[0]))
        for name, stack in self._get_stacks().items():
            buffer = io.BytesIO()
            tifffile.imwrite(buffer, stack.astype(np.float32), imagej=True, resolution=resolution, metadata=metadata)
            files[f"{name}.tif"] = buffer.getvalue()
        return files

    def _get_stacks(self) -> dict[str, np.ndarray]:
        return {"predicted": self.predicted} | ({} if self.measured is None else {"measured": self.measured})
