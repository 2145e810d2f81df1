"""Train ptychography's bundled network: `python -m benchmarks.ptychography_weights PHOTOGRAPHS OUT.safetensors`."""

import argparse
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file

from holo_lab import Job
from holo_lab.app.ptychography.photographs import load_test_photographs, load_training_photographs
from holo_lab.models.ptychography.forward_model import to_spectrum
from holo_lab.models.ptychography.geometry import ScanGeometry
from holo_lab.models.ptychography.learned.estimator import SparseScanEstimator
from holo_lab.models.ptychography.solvers.boundary_models import PeriodicMicroscope, RoundedShiftMicroscope
from holo_lab.models.ptychography.synthetic_objects import (
    FRAME_PX,
    OBJECT_PX,
    SPARSE_SCANS,
    generate_training_object,
    normalize_range,
)

BATCH_SIZE = 2


def create_collage(images, rng):
    """Return one of `images` with patches of others overlaid, because few photographs have sharp outlines."""
    image = images[rng.integers(len(images))]
    for _ in range(rng.choice((0, 2, 5, 12, 25))):
        mask, radius_px = Image.new("L", (2 * OBJECT_PX,) * 2), 2 * OBJECT_PX * rng.uniform(0.2, 0.8) ** 2
        corners = rng.uniform(0, 2 * OBJECT_PX, 2) + radius_px * rng.uniform(-1, 1, (rng.integers(3, 6), 2))
        draw, kind = ImageDraw.Draw(mask), rng.random()
        if kind < 0.45:
            draw.ellipse([*corners.min(axis=0), *corners.max(axis=0)], 255)
        elif kind < 0.8:
            draw.polygon(corners.ravel().tolist(), 255)
        else:
            draw.line(corners[:2].ravel().tolist(), 255, int(rng.integers(2, 14)))
        contrast, opacity = rng.uniform(0.2, 1), np.asarray(mask.reduce(2), np.float32) / 255
        patch = contrast * images[rng.integers(len(images))] + rng.uniform(0, 1 - contrast)
        image = image + opacity * (patch - image)
    return normalize_range(image)


def iter_batches(photographs, rng):
    """Yield batches of (frames, amplitude, phase), with a random scan, phase range and noise level."""
    images = [image for _ in range(300) for image in generate_training_object(photographs, OBJECT_PX, rng)]
    pool = [create_collage(images, rng) for _ in range(1500)]
    microscopes = [
        kind.create_ideal(
            ScanGeometry.from_apertures(scan.window_centres * scale, scan.pupil_radius),
            FRAME_PX,
            upsampling=OBJECT_PX // FRAME_PX,
        )
        for scan in SPARSE_SCANS
        for kind in (PeriodicMicroscope, RoundedShiftMicroscope)
        for scale in (0.975, 1, 1, 1, 1.025)
    ]

    def sample_image():
        image = np.rot90(pool[rng.integers(len(pool))], rng.integers(4))[:: rng.choice((-1, 1))]
        return (1 - image if rng.random() < 0.3 else image) ** np.float32(rng.uniform(0.7, 1.4))

    def simulate_example(microscope):
        min_intensity, phase_reduction = (np.float32(rng.random() * (rng.random() < 0.15)) for _ in range(2))
        amplitude, phase = (
            np.sqrt(min_intensity + (1 - min_intensity) * sample_image()),
            (1 - phase_reduction) * sample_image(),
        )
        frames = microscope.predict_amplitudes(to_spectrum(amplitude * np.exp(np.complex64(2j * np.pi) * phase)))
        if rng.random() < 0.2:
            frames = np.abs(frames + 0.03 * rng.random() ** 2 * rng.standard_normal(frames.shape, np.float32))
        return frames, amplitude, phase

    while True:
        microscope = microscopes[rng.integers(len(microscopes))]
        yield torch.utils.data.default_collate([simulate_example(microscope) for _ in range(BATCH_SIZE)])


def train_estimator(photographs, steps: int, stop_after: int | None) -> SparseScanEstimator:
    torch.manual_seed(0)
    network, start_s, loss_sums = SparseScanEstimator(), time.process_time(), np.zeros(2)
    matrix_parameters = [p for p in network.parameters() if p.ndim == 2 and p is not network.last.weight]
    other_parameters = [p for p in network.parameters() if p.ndim == 1] + [network.last.weight]
    optimizers = (
        torch.optim.Muon(matrix_parameters, 1.5e-3, 0.01, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(other_parameters, 7e-4, (0.9, 0.99), fused=True),
    )
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(item, lambda step: min(1, (step + 1) / 50, 1.3 * (1 - step / steps)))
        for item in optimizers
    ]
    # Low-frequency phase errors are the largest and the least informative, so higher frequencies get more weight.
    cycles = torch.hypot(torch.fft.fftfreq(OBJECT_PX)[:, None], torch.fft.rfftfreq(OBJECT_PX)) * OBJECT_PX
    weight = (cycles.clamp(max=24) / 8).sqrt()
    for step, (frames, amplitude, phase) in enumerate(
        islice(iter_batches(photographs, np.random.default_rng(0)), stop_after or steps)
    ):
        with torch.autocast("cpu", torch.bfloat16):
            predicted_amplitude, predicted_phase = network(frames)
        spectrum = torch.fft.rfft2(predicted_phase - phase, norm="forward") * weight
        amplitude_loss = (predicted_amplitude - amplitude).square().mean((1, 2)).sqrt().mean()
        phase_loss = (2 * torch.view_as_real(spectrum).square().sum((1, 2, 3))).sqrt().mean()
        network.zero_grad()
        (amplitude_loss + phase_loss).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for item in (*optimizers, *schedules):
            item.step()
        loss_sums += amplitude_loss.item(), phase_loss.item()
        if step % 100 == 99:
            print(step + 1, *np.round(loss_sums / 100, 4), f"{time.process_time() - start_s:.0f} s", flush=True)
            loss_sums[:] = 0
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=4000, help=f"of {BATCH_SIZE} objects")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="without changing the schedule")
    args = parser.parse_args()
    network = train_estimator(
        load_training_photographs(args.photographs, load_test_photographs(None, Job()), Job()),
        args.steps,
        args.stop_after,
    )
    save_file({name: values.half() for name, values in network.state_dict().items()}, args.out)


if __name__ == "__main__":
    main()
