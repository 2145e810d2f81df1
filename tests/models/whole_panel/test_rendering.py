"""The numpy, numba and torch kernels against each other and against closed forms."""

import hashlib
import inspect
import subprocess
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from holo_lab.core.records import Roi
from holo_lab.models.whole_panel import array_backend
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.rendering import fixed_point, formulas, loader, numba_kernels
from holo_lab.models.whole_panel.rendering.fixed_point import MAX_CRYSTAL_PHASE
from holo_lab.models.whole_panel.rendering.kernels import PixelKernels, compute_crosstalk_weights, smooth_padded_phase
from holo_lab.models.whole_panel.rendering.switching import NodeHologram, SwitchingInterval, SwitchingModel
from holo_lab.models.whole_panel.twin import FieldOfViewModel

SHAPE = (171, 203)
FIELD = FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), 600 * np.eye(2), Roi(-300, -300, 600, 600))
DECAYS = np.array([[0.5, 0.8], [0.2, 0.6]], np.float32)
TILT_RAD = np.pad([[0.0, 90.0], [55.0, 0.0]], (0, 3))
TORCH_DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def create_panel(backend, bits=8, crosstalk=((0.11, 0.01), (0.07, 0.002))):
    return SlmForwardModel(replace(create_nominal_twin(SHAPE, bits, FIELD), crosstalk=np.array(crosstalk)), backend)


def run_kernels(panel):
    """Return the steps, then the results of the other kernels for fixed steps."""
    rng, backend = np.random.default_rng(0), panel.backend
    lattice = panel.get_lattice((6.0, 8.0))[0]
    field = backend.to_device(rng.normal(size=lattice.shape) + 1j * rng.normal(size=lattice.shape))
    reference = backend.to_device(rng.uniform(0, 300, SHAPE))
    steps = panel.quantize_phase(reference * 3)
    results = [
        panel.render_steps(lattice, field, reference),
        *panel.compute_field(steps, reference, panel.beam),
        panel.estimate_field(lattice, field),
    ]
    return [*map(backend.to_numpy, results), panel.encode_levels(steps)]


def use_cpu_kernels(monkeypatch, kernels):
    monkeypatch.setattr(array_backend.CPU_KERNEL_LOADER, "get_kernels", lambda pixel_count: kernels)


@pytest.mark.parametrize("bits", [8, 16])
def test_numba_kernels_are_bit_identical_to_numpy(monkeypatch, bits):
    results = []
    for kernels in (PixelKernels(), numba_kernels.NumbaKernels()):
        use_cpu_kernels(monkeypatch, kernels)
        results.append(run_kernels(create_panel(ArrayBackend(), bits)))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("bits", [8, 16])
def test_torch_kernels_match_cpu_kernels(device, bits):
    expected_steps, *expected_fields, expected_levels = run_kernels(create_panel(ArrayBackend(), bits))
    steps, *fields, levels = run_kernels(create_panel(ArrayBackend(torch, device), bits))
    assert np.abs((steps - expected_steps + 512) % 1024 - 512).max() <= 1
    np.testing.assert_array_equal(levels, expected_levels, strict=True)
    for expected, actual in zip(expected_fields, fields, strict=True):
        assert np.abs(actual - expected).max() < 3e-4 * np.abs(expected).max()


def render_two_holograms(panel, spacing_yx):
    """Return the second hologram's levels and its field while it replaces the first, then the inputs."""
    rng, backend = np.random.default_rng(3), panel.backend
    lattice = panel.get_lattice(spacing_yx)[0]
    grid, reference = panel.get_cell_grid(lattice), panel.compute_fixed_point_reference(TILT_RAD)
    model = SwitchingModel(grid.cell_shape, reference, grid.centre_weight, panel.twin.crosstalk, MAX_CRYSTAL_PHASE)
    cycles = rng.uniform(-0.3, 0.3, (2, 6)) / np.array(spacing_yx)[:, None]
    along_y, along_x = (a.build_fourier_matrix(c) for a, c in zip((lattice.y, lattice.x), cycles, strict=True))
    fields = [backend.to_device(along_y.T * np.exp(1j * scale * np.arange(6)) @ along_x) for scale in (1.0, 1.3)]
    first, second = (NodeHologram(grid.interpolate_to_nodes(field), reference) for field in fields)
    kernels = backend.get_kernels(reference)
    settled = kernels.render_switching(model, first, None, panel.level_table)
    result = kernels.render_switching(
        model, second, SwitchingInterval(settled.crystal_phase, DECAYS), panel.level_table
    )
    later = kernels.render_switching(model, second, SwitchingInterval(result.crystal_phase, DECAYS), None)
    outputs = [backend.to_numpy(grid.filter_cell_sums(r.sums)) for r in (result, later)]
    return settled.levels, result.levels, *outputs, backend.to_numpy(fields[1])


@pytest.mark.parametrize(("spacing_yx", "bits"), [((1, 1), 8), ((5.0, 10.0), 16), ((12.0, 40.0), 8), ((40.0, 20.0), 8)])
def test_switching_kernels_agree(monkeypatch, spacing_yx, bits):
    results, options = [], {"crosstalk": np.zeros((2, 2))} if bits == 16 else {}
    for kernels in (PixelKernels(), numba_kernels.NumbaKernels()):
        use_cpu_kernels(monkeypatch, kernels)
        results.append(render_two_holograms(create_panel(ArrayBackend(), bits, **options), spacing_yx))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    for device in TORCH_DEVICES:
        actual = render_two_holograms(create_panel(ArrayBackend(torch, device), bits, **options), spacing_yx)
        assert np.mean(np.abs(actual[1].astype(int) - results[0][1]) > 2**bits / 200) < 0.002
        for index in (2, 3):
            assert np.linalg.norm(actual[index] - results[0][index]) < 0.03 * np.linalg.norm(results[0][index])


@pytest.mark.parametrize("spacing_yx", [(3.0, 3.0), (12.0, 10.0)])
def test_switching_kernel_follows_exponential_relaxation(spacing_yx):
    panel = create_panel(ArrayBackend(), 16)
    lattice, reference_rad = panel.get_lattice(spacing_yx)[0], panel.compute_reference_phase(TILT_RAD)
    start_levels, levels, *fields, wave_sum = render_two_holograms(panel, spacing_yx)
    exact_rad = panel.twin.phase_rad[panel.encode_levels(panel.render_steps(lattice, wave_sum, reference_rad))]
    start_rad, target_rad = panel.twin.phase_rad[start_levels], panel.twin.phase_rad[levels]
    assert np.median(np.abs(target_rad - exact_rad)) < 0.02
    sample_decay, end_decay = DECAYS[:, (start_rad > target_rad) * 1]
    for field, decay in zip(fields, (sample_decay, end_decay * sample_decay), strict=True):
        padded_rad = np.pad(target_rad + (start_rad - target_rad) * decay, 2, "edge")
        phase_rad = smooth_padded_phase(padded_rad, compute_crosstalk_weights(panel.twin.crosstalk)) - reference_rad
        real, imaginary = (
            lattice.downsample_pixels(panel.centre_weight * part(phase_rad)) for part in (np.cos, np.sin)
        )
        expected = np.vdot(wave_sum, real + 1j * imaginary)
        assert np.vdot(wave_sum, field) == pytest.approx(expected, rel=0.005)


def test_decoding_inverts_encoding():
    panel, rng = create_panel(ArrayBackend()), np.random.default_rng(2)
    steps, offset_steps = (panel.quantize_phase(rng.uniform(0, 7, SHAPE)) for _ in range(2))
    levels = panel.encode_levels(steps, offset_steps)
    np.testing.assert_array_equal(panel.encode_levels(panel.decode_levels(levels, offset_steps), offset_steps), levels)


def test_compilation_cache_is_invalidated_by_changed_formulas():
    source = inspect.getsource(formulas) + inspect.getsource(fixed_point)
    assert hashlib.sha256(source.encode()).hexdigest()[:12] == numba_kernels.FORMULAS_DIGEST


@pytest.mark.parametrize("compiles", [True, False])
def test_numpy_kernels_serve_until_compilation_and_playback_end(monkeypatch, compiles):
    has_compiled = threading.Event()

    def wait_for_compiler(command, **options):
        assert has_compiled.wait(60)
        if not compiles:
            raise subprocess.CalledProcessError(1, command)

    monkeypatch.setattr(loader.subprocess, "run", wait_for_compiler)
    monkeypatch.setattr(loader, "_has_cached_kernels", lambda: False)
    kernel_loader = loader.CpuKernelLoader()
    with kernel_loader.defer_import():
        assert type(kernel_loader.get_kernels(10**12)) is PixelKernels
        has_compiled.set()
        kernel_loader._thread.join(0.05)
        assert type(kernel_loader.get_kernels(1)) is PixelKernels
    kernel_loader._thread.join(60)
    assert type(kernel_loader.get_kernels(1)) is (numba_kernels.NumbaKernels if compiles else PixelKernels)
