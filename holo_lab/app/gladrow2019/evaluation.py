"""Section 4 of the paper on this bench: each method's samples for held-out targets are displayed and measured."""

import logging
import time
from collections.abc import Callable, Sequence

import numpy as np

from holo_lab.app.context import LabContext
from holo_lab.app.gladrow2019.samplers import GLADROW_METHODS, HologramSampler, SamplerProvider
from holo_lab.app.gladrow2019.scores import (
    EXAMPLE_COUNT,
    REPEAT,
    SYNTHETIC,
    TEST,
    Evaluation,
    EvaluationTrial,
    InvarianceFrame,
    Invariances,
    TargetSet,
)
from holo_lab.app.workspace.model_store import MODEL_KINDS, find_model
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.storage import get_timestamp
from holo_lab.models.aperture.sampling import PatternSampler, sample_gaussian_mixtures
from holo_lab.models.gladrow2019.encoding import compute_f_error
from holo_lab.models.numerics.metrics import compute_intensity_error, compute_nrmse

EVALUATED_METHODS = (*GLADROW_METHODS, "twin", "fast")
MAX_TARGETS, MAX_DRAWS = 5000, 100
_REFERENCE_INTERVAL_FRAMES = 60
_FIRST_TEST_PATTERN_INDEX = 2**40
"""Above any data set's pattern index, so that no test pattern was trained on, for any seed."""
_PHASE_STEP_COUNT = 24
_logger = logging.getLogger(__name__)


def evaluate_methods(
    context: LabContext,
    get_sampler: SamplerProvider,
    target_count: int = 500,
    sample_count: int = 5,
    seed: int = 0,
    methods: Sequence[str] | None = None,
    job: Job | None = None,
) -> Evaluation:
    """Measure each method on test targets and on synthetic targets.

    Args:
        context: The workspace and its bench.
        get_sampler: Provides each method's sampler.
        target_count: The number of targets in each of the two sets.
        sample_count: The number of f-matrices measured for each method and target.
        seed: The seed of the targets and the samples.
        methods: Names from `EVALUATED_METHODS`. None means all that are available.
        job: Receives progress, and can cancel.
    """
    job, start_s = job or Job(), time.perf_counter()
    validate_counts(target_count, sample_count)
    calibration = context.calibration
    geometry = calibration.geometry
    encoder, full_scale = geometry.encoder, geometry.readout.full_scale
    pattern_sampler = PatternSampler.create_default(encoder.grid, seed)
    samplers, skipped_methods = _load_samplers(get_sampler, methods)
    test_f = np.array(
        [pattern_sampler.sample_pattern(_FIRST_TEST_PATTERN_INDEX + index)[0] for index in range(target_count)]
    )
    synthetic_images = sample_gaussian_mixtures(target_count, encoder.roi_px, full_scale, np.random.default_rng(seed))

    initial_frame_count = context.session.bench.frame_count
    with context.open_compensated_bench() as compensated_bench:
        measure_image = _create_validated_measurement(compensated_bench)
        invariances = _measure_invariances(compensated_bench, measure_image, encoder.grid, encoder.aperture.slices, job)
        images = []
        for index, f in enumerate(test_f):
            job.report_progress("measuring test targets", index, target_count)
            images.append(measure_image(f))
        target_sets = [
            TargetSet(name=TEST, images=np.array(images), f=test_f, trials={}),
            TargetSet(name=SYNTHETIC, images=synthetic_images, f=None, trials={}),
        ]
        # Methods are interleaved, so that residual drift affects all of them equally.
        for target_set in target_sets:
            for index in range(target_count):
                for method in [*samplers, REPEAT] if target_set.f is not None else samplers:
                    job.report_progress(f"evaluating on {target_set.name} targets", index, target_count)
                    sampling_start_s = time.perf_counter()
                    if method == REPEAT:
                        sampled_f = test_f[index : index + 1]
                    else:
                        sampled_f = samplers[method](target_set.images[index], sample_count, seed * MAX_TARGETS + index)
                    trial = _measure_trial(
                        sampled_f, time.perf_counter() - sampling_start_s, target_set, index, measure_image, full_scale
                    )
                    target_set.trials.setdefault(method, []).append(trial)
        compensated_bench.measure_reference()

    models = {
        kind: info
        for kind in samplers.keys() & MODEL_KINDS
        if (
            info := context.get_selected_models().get(kind)
            or find_model(context.workspace, kind, geometry, calibration.name if kind == "fast" else None)
        )
    }
    return Evaluation(
        created=get_timestamp(),
        bench=geometry.bench,
        calibration=calibration.name,
        calibration_frames=calibration.frame_count,
        full_scale=full_scale,
        seed=seed,
        sets=target_sets,
        invariances=invariances,
        models={kind: models[kind] for kind in MODEL_KINDS if kind in models},
        skipped_methods=skipped_methods,
        frames=context.session.bench.frame_count - initial_frame_count,
        seconds=time.perf_counter() - start_s,
    )


def validate_counts(target_count: int, sample_count: int = 1) -> None:
    """Raise `InputError` unless `target_count` and `sample_count` are within their limits."""
    if not 2 <= target_count <= MAX_TARGETS:
        raise InputError(f"targets must be from 2 to {MAX_TARGETS}, not {target_count}.")
    if not 1 <= sample_count <= MAX_DRAWS:
        raise InputError(f"draws must be from 1 to {MAX_DRAWS}, not {sample_count}.")


def _load_samplers(
    get_sampler: SamplerProvider, methods: Sequence[str] | None
) -> tuple[dict[str, HologramSampler], dict[str, str]]:
    """Return the available samplers, and the reason for each unavailable one. A method in `methods` is required."""
    samplers, skipped_methods = {}, {}
    for method in methods or EVALUATED_METHODS:
        if method not in EVALUATED_METHODS:
            raise InputError(f'Cannot evaluate "{method}". Choose from {", ".join(EVALUATED_METHODS)}.')
        try:
            samplers[method] = get_sampler(method)
        except InputError as error:
            if methods:
                raise
            _logger.info("Not evaluating %s: %s", method, error.message)
            skipped_methods[method] = error.message
    return samplers, skipped_methods


def _create_validated_measurement(compensated_bench: DriftCompensatedBench) -> Callable[[np.ndarray], np.ndarray]:
    """Wrap `measure_image` to measure the reference periodically, and to retake a dark frame after a reference."""
    frame_count = 0

    def measure_image(f: np.ndarray) -> np.ndarray:
        nonlocal frame_count
        frame_count += 1
        if frame_count % _REFERENCE_INTERVAL_FRAMES == 0:
            compensated_bench.measure_reference()
        image = compensated_bench.measure_image(f)
        if compensated_bench.is_dark(image):
            _logger.warning("Retaking evaluation frame %d: it is dark", frame_count)
            compensated_bench.measure_reference()
            return compensated_bench.measure_image(f)
        return image

    return measure_image


def _measure_trial(
    sampled_f: np.ndarray,
    seconds: float,
    target_set: TargetSet,
    index: int,
    measure_image: Callable[[np.ndarray], np.ndarray],
    full_scale: float,
) -> EvaluationTrial:
    images, target = np.array([measure_image(f) for f in sampled_f]), target_set.images[index]
    errors = compute_nrmse(images, target)
    return EvaluationTrial(
        f=sampled_f,
        nrmse=errors,
        intensity_error=compute_intensity_error(images, target, full_scale),
        f_error=None if target_set.f is None else compute_f_error(sampled_f, target_set.f[index]),
        seconds=seconds,
        image=images[errors.argmin()] if index >= len(target_set.images) - EXAMPLE_COUNT else None,
    )


def _measure_invariances(
    compensated_bench: DriftCompensatedBench,
    measure_image: Callable[[np.ndarray], np.ndarray],
    grid: int,
    aperture: tuple[slice, slice],
    job: Job,
) -> Invariances:
    low, middle, high = grid // 8, grid // 2, grid - 1 - grid // 8
    indices = [(low, low), (high, high), (middle, low)]

    def create_f(*elements: complex) -> np.ndarray:
        f = np.zeros((grid, grid), np.complex64)
        for index, element in zip(indices, elements, strict=False):
            f[index] = element
        return f

    def measure_frame(label: str, *elements: complex) -> InvarianceFrame:
        f = create_f(*elements)
        return InvarianceFrame(
            label=label, f=f, levels=compensated_bench.encode_gray_levels(f)[aperture].copy(), image=measure_image(f)
        )

    pairs = [
        (measure_frame("one element", 1), measure_frame("a third of the gain", 1 / 3)),
        (measure_frame("two elements", 1, 1), measure_frame("one shifted by π", 1, -1)),
        (measure_frame("three elements", 1, 1, 1), measure_frame("one shifted by π", 1, 1, -1)),
    ]
    phase_rad = np.linspace(0, 2 * np.pi, _PHASE_STEP_COUNT, endpoint=False)
    power = np.zeros(_PHASE_STEP_COUNT)
    for step, phase in enumerate(phase_rad):
        job.report_progress("measuring invariances", step, _PHASE_STEP_COUNT)
        power[step] = measure_image(create_f(np.exp(1j * phase))).sum()
    return Invariances(pairs, phase_rad, power / power.mean())
