"""slmsuite and hologradpy on the targets of `benchmarks.fields`.

Both get the calibrated beam, wavefront, geometry and phase response, but no model of crosstalk. A solver yields
(CPU seconds so far, gray levels) at each of its checkpoints.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

from holo_lab import Lab, Roi
from holo_lab.models.whole_panel.frequency_grid import sample_image
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator
from holo_lab.models.whole_panel.twin import WholePanelTwin

with warnings.catch_warnings(action="ignore"):
    from slmsuite.holography.algorithms import Hologram
    from slmsuite.holography.toolbox import phase as slmsuite_phase

warnings.filterwarnings("ignore", module="slmsuite")
HAS_HOLOGRADPY = find_spec("hologradpy") is not None
CHECKPOINTS = (1, 2, 4, 8, 16, 32, 64)
PeerSolver = Callable[[Lab, np.ndarray, Roi, int], Iterator[tuple[float, np.ndarray]]]
"""Takes the lab, the target, its window and the maximum iteration count."""


def encode_peer_phase(lab: Lab, phase_rad: np.ndarray, centre_xy: np.ndarray) -> np.ndarray:
    """Return the gray levels of `phase_rad`, steered to `centre_xy` with the calibrated wavefront and drift."""
    panel, drift_xy = lab.panel.get_context().panel, np.array((lab.drift or (0, 0))[:2])
    reference_rad = panel.compute_reference_phase(panel.twin.compute_focus_coefficients(centre_xy - drift_xy))
    return panel.encode_levels(panel.quantize_phase(panel.backend.to_device(phase_rad) + reference_rad))


def create_slmsuite_mode(lab: Lab, kind: str, parameters: dict[str, float], centre_xy: np.ndarray) -> np.ndarray:
    """Return the gray levels of slmsuite's phase mask for the beam "lg" or "hg"."""
    twin = lab.panel.get_context().panel.twin
    grid = np.meshgrid(*(compute_pixel_positions(twin.shape[1 - i]) - twin.beam_moments[0][i] for i in (0, 1)))
    pupil_waist = twin.mean_px_per_cycle / (np.pi * parameters["waist"])
    if kind == "lg":
        phase_rad = slmsuite_phase.laguerre_gaussian(grid, parameters["l"], parameters["p"], w=pupil_waist)
    else:
        phase_rad = slmsuite_phase.hermite_gaussian(grid, parameters["m"], parameters["n"], w=pupil_waist)
    return encode_peer_phase(lab, phase_rad, centre_xy)


def _sample_target(
    twin: WholePanelTwin, target: np.ndarray, window: Roi, cycles_xy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `target` at the frequencies `cycles_xy` (rows, columns, 2), and whether each is in `window`."""
    sensor_xy = window.centre_xy + cycles_xy @ twin.field.px_per_cycle.T
    is_inside = (np.abs(sensor_xy - window.centre_xy) < np.array(window[2:]) / 2).all(axis=-1)
    return sample_image(target, window, sensor_xy, order=1), is_inside


def _compute_lens_phase(twin: WholePanelTwin, intensity: np.ndarray, cycles_xy: np.ndarray) -> np.ndarray:
    """Return the lens that gives the beam the rms size of `intensity` along each axis."""
    centre_xy, width_xy = twin.beam_moments
    size_xy = np.sqrt([np.cov(cycles_xy[..., i].ravel(), aweights=intensity.ravel()) for i in (0, 1)])
    x_rad, y_rad = (
        np.pi * size_xy[i] / width_xy[i] * (compute_pixel_positions(twin.shape[1 - i]) - centre_xy[i]) ** 2
        for i in (0, 1)
    )
    return np.add.outer(y_rad, x_rad)


def iter_slmsuite_holograms(
    lab: Lab, target: np.ndarray, window: Roi, iteration_count: int, *, method: str, padding: float, mraf_factor: float
) -> Iterator[tuple[float, np.ndarray]]:
    """Run slmsuite's MRAF on the intensity `target`, from a lens, on a grid of `padding` times the panel's size."""
    twin = lab.panel.get_context().panel.twin
    sizes = (2 * round(padding * size / 2) for size in twin.shape[::-1])
    cycles_xy = np.stack(np.meshgrid(*((np.arange(size) - size // 2) / size for size in sizes)), axis=-1)
    intensity, is_inside = _sample_target(twin, target, window, cycles_xy)
    amplitude, phase_rad = (
        np.where(is_inside, np.sqrt(intensity), np.nan),
        _compute_lens_phase(twin, intensity, cycles_xy),
    )
    elapsed_s, start_s = 0.0, time.process_time()
    hologram = Hologram(amplitude, amp=twin.beam.copy(), phase=phase_rad, slm_shape=twin.shape)
    for step_count in np.diff([0, *(count for count in CHECKPOINTS if count <= iteration_count)]).tolist():
        hologram.optimize(method, step_count, verbose=False, mraf_factor=mraf_factor)
        elapsed_s += time.process_time() - start_s
        yield elapsed_s, encode_peer_phase(lab, hologram.get_phase(), window.centre_xy)
        start_s = time.process_time()


def iter_hologradpy_holograms(
    lab: Lab, target: np.ndarray, window: Roi, iteration_count: int, *, method: str, uses_transport: bool
) -> Iterator[tuple[float, np.ndarray]]:
    """Run hologradpy's pixelwise search on an intensity or a complex `target`, from its transport phase or a lens."""
    import torch
    from hologradpy.holography import phase_retrieval
    from hologradpy.loss_functions import LossFidelity
    from hologradpy.optics.complex_amplitude import ComplexAmplitude, FieldGeometry
    from hologradpy.optics.modules.slm_fields import PixelwiseSLMField
    from hologradpy.optics.modules.virtual_slms import VirtualSLM
    from hologradpy.optics.systems import SLMCZT

    panel, pitch_m, wavelength_m, focal_length_m = lab.panel.get_context().panel, 1e-5, 1e-6, 0.1
    twin, grid = panel.twin, WindowPropagator(panel, window, 0.0).grid
    cycles_xy = np.stack(np.meshgrid(grid.x, grid.y), axis=-1)
    values, is_inside = _sample_target(twin, target, window, cycles_xy)
    intensity = np.abs(values) ** 2 if np.iscomplexobj(values) else values
    lens_rad, start_s = _compute_lens_phase(twin, intensity, cycles_xy), time.process_time()
    geometry = FieldGeometry(
        resolution=twin.shape, pixel_size=torch.tensor([pitch_m, pitch_m]), wavelength=torch.tensor(wavelength_m)
    )
    beam = ComplexAmplitude.from_geometry(geometry, data=torch.tensor(twin.beam / twin.beam.max()) + 0j)
    cell_m = tuple(float((axis[1] - axis[0]) * wavelength_m * focal_length_m / pitch_m) for axis in (grid.y, grid.x))
    model = SLMCZT(geometry, VirtualSLM(), grid.shape, cell_m, focal_length_m, PixelwiseSLMField(beam))
    tensor, region = torch.tensor(intensity / intensity.max(), dtype=torch.float32), torch.tensor(is_inside)
    phases: list[tuple[float, np.ndarray]] = []

    def record_phase() -> None:
        phases.append((time.process_time() - start_s, model.virtual_slm.get_phase().detach().numpy().copy()))

    class RecordingRetriever(phase_retrieval.PixelwisePhaseRetriever):
        def callback(self, state: torch.Tensor) -> bool:
            if self.iteration + 1 in CHECKPOINTS[1:]:
                record_phase()
            return super().callback(state)

    retriever = RecordingRetriever(model, tensor, region, torch.tensor(lens_rad, dtype=torch.float32))
    if uses_transport:
        # Its defaults, 0.001 and 1000 sweeps, take 18 times as long for the same error.
        transport = phase_retrieval.OptimalTransportPhaseRetriever(model, tensor, regularization=0.005)
        transport.retrieve_phase(100, verbose=False)
        record_phase()
    if np.iscomplexobj(values):  # its phase refers to the panel's centre, and ours to the beam's
        phase_rad = np.angle(values) - 2 * np.pi * cycles_xy @ twin.beam_moments[0]
        retriever.set_loss_function(LossFidelity(tensor, torch.tensor(phase_rad, dtype=torch.float32), region))
    retriever.retrieve_phase(iteration_count, method=method, verbose=False)
    for seconds, phase_rad in phases:
        yield seconds, encode_peer_phase(lab, phase_rad, window.centre_xy)


SHAPE_PEERS: dict[str, PeerSolver] = {
    f"slmsuite-{method}-{padding}-{factor}": partial(
        iter_slmsuite_holograms, method=method, padding=padding, mraf_factor=factor
    )
    for method, padding, factor in [
        ("GS", 2, 0.5),
        ("GS", 2, 0.75),
        ("GS", 2, 1),
        ("GS", 2, 1.5),
        ("GS", 1.5, 1),
        ("GS", 1, 1),
        ("WGS-Leonardo", 2, 0.5),
        ("WGS-Leonardo", 2, 1),
    ]
} | {
    f"hologradpy-{method}-{start}": partial(iter_hologradpy_holograms, method=method, uses_transport=start != "lens")
    for method, start in [("cg", "lens"), ("l-bfgs", "lens"), ("l-bfgs", "transport")]
    if HAS_HOLOGRADPY
}
"""By name: slmsuite's method, padding and MRAF factor, or hologradpy's optimiser and initial phase."""
