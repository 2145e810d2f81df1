"""holo-lab: holograms for an SLM, from a target image or a list of spots, verified on the camera.

Start with `Lab`.
"""

from importlib import import_module
from typing import Any

# Imported on first use, so that `--help` and the SLM's process do not load the application.
_MODULE_BY_NAME = {
    "Lab": "holo_lab.app.lab",
    "Job": "holo_lab.core.jobs",
    "HoloLabError": "holo_lab.core.errors",
    "Roi": "holo_lab.core.records",
    "Spots": "holo_lab.models.whole_panel.spots",
    "Target": "holo_lab.models.aperture.solver",
    "HologramResult": "holo_lab.app.holograms.results",
    "ImageResult": "holo_lab.app.holograms.results",
    "ApertureResult": "holo_lab.app.holograms.results",
    "BeamShapingResult": "holo_lab.app.whole_panel.beam_shaping",
    "RemoteClient": "holo_lab.ui.remote.client",
    "FieldResult": "holo_lab.app.whole_panel.fields.result",
    "PlanesResult": "holo_lab.app.whole_panel.fields.planes",
    "ZStack": "holo_lab.app.whole_panel.fields.z_stack",
    "compute_beam_field": "holo_lab.models.whole_panel.fields.beams",
    "SpotResult": "holo_lab.app.whole_panel.spot_result",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'holo_lab' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
