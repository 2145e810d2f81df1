"""Plug-in drivers that import nothing from holo-lab, on optics that are independent of the simulator."""

import time

import numpy as np

PANEL = {}


class ThirdPartySlm:
    def __init__(self, shape=(128, 160), bit_depth=8):
        self.shape, self.bit_depth = tuple(shape), bit_depth
        PANEL.update(slm=self, levels=np.zeros(self.shape), before=np.zeros(self.shape), shown_at_s=0.0)

    def show(self, levels):
        assert levels.shape == self.shape and levels.dtype == (np.uint8 if self.bit_depth == 8 else np.uint16)
        PANEL.update(before=PANEL["levels"], levels=levels.astype(float), shown_at_s=time.perf_counter())

    def close(self):
        pass


class ThirdPartyCamera:
    def __init__(self, sensor_shape=(200, 240), bit_depth=12, scale=600, zero=(100, 110), turned=False, stroke=2.0,
                 waist=70, astigmatism=3.0, defocus=0.0, unmodulated=0.1, gain=2e4, noise=True, lag_s=0.0):  # fmt: skip
        vars(self).update(locals())
        self.sensor_shape, self.rng = tuple(sensor_shape), np.random.default_rng(1)
        self.roi, self.exposure_s = (0, 0, *self.sensor_shape[::-1]), 0.01
        PANEL["camera"] = self

    def set_roi(self, x, y, width, height):
        assert 0 <= x < x + width <= self.sensor_shape[1] and 0 <= y < y + height <= self.sensor_shape[0]
        self.roi = x, y, width, height

    def set_exposure(self, seconds):
        self.exposure_s = seconds

    def compute_counts(self, levels):
        """Return the noise-free image of `levels` in counts."""
        y, x = (np.arange(size) - size / 2 for size in levels.shape)
        yy, xx = y[:, None] / y[0], x / y[0]
        aberration = self.astigmatism * xx * yy + self.defocus * (xx**2 + yy**2) + 0.5 * xx**3
        beam = np.exp(-((x - 9) ** 2 + (y[:, None] + 6) ** 2) / self.waist**2 + 1j * aberration)
        phase = self.stroke * np.pi * (levels / 2 ** PANEL["slm"].bit_depth) ** 1.1
        field = (beam / np.linalg.norm(beam) * (np.exp(1j * phase) + self.unmodulated)).astype(np.complex64)
        if self.turned:
            field, x, y = field.T, y, x
        left, upper, width, height = self.roi
        rows = np.exp(-2j * np.pi * np.outer(np.arange(upper, upper + height) - self.zero[1], y) / self.scale)
        columns = np.exp(-2j * np.pi * np.outer(x, np.arange(left, left + width) - self.zero[0]) / self.scale)
        far_field = rows.astype(np.complex64) @ field @ columns.astype(np.complex64)
        return np.abs(far_field / self.scale) ** 2 * self.gain * self.exposure_s * 2**self.bit_depth

    def grab(self):
        counts = self.compute_counts(
            PANEL["levels" if time.perf_counter() - PANEL["shown_at_s"] >= self.lag_s else "before"]
        )
        full_scale = 2**self.bit_depth - 1
        if self.noise:
            counts = self.rng.normal(
                counts + 0.02 * full_scale, np.sqrt(full_scale * (counts + 0.01 * full_scale) / 8000)
            )
        return np.clip(np.rint(counts), 0, full_scale).astype(np.uint16)

    def close(self):
        pass
