"""Minimal SLM plug-ins that import nothing from holo-lab. Tests copy this file into a workspace."""

import numpy as np


class NpyFileSlm:
    def __init__(self, log, rows=48, columns=64, bit_depth=8):
        self.shape, self.bit_depth, self._log = (rows, columns), bit_depth, log

    def show(self, levels):
        np.save(self._log, levels)

    def close(self):
        pass


class ShapelessSlm(NpyFileSlm):
    def __init__(self):
        pass


class UnpluggedSlm(NpyFileSlm):
    def __init__(self):
        raise OSError("no such board")
