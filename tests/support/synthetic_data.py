"""Small data sets from a closed-form bench: each element of f is a Gaussian field, and the fields interfere."""

import numpy as np

from holo_lab.app.workspace.datasets import Dataset, DatasetHeader, DriftEntry, Pair
from holo_lab.calibration.common.records import BenchGeometry, DriftReference
from holo_lab.core.records import BenchIdentity, Readout, Roi
from holo_lab.models.aperture.encoding import HologramEncoder, compute_grid_offsets_px
from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT


def compute_image(f, roi_px=24):
    """Return the image (roi_px, roi_px) of `f` (grid, grid), with a peak of 180 counts."""
    offsets = compute_grid_offsets_px(len(f), roi_px)
    position = np.arange(roi_px) - (roi_px - 1) / 2
    fields = np.exp(-(((position[:, None] - offsets) / (offsets[1] - offsets[0])) ** 2))
    image = np.abs(fields @ f @ fields.T) ** 2
    return 180 * image / image.max()


def create_geometry(grid=4, roi_px=24, dark_counts=8.0, wavelength_nm=1064.0, aperture_px=64):
    """Return the geometry of a small bench with these sizes."""
    bench = BenchIdentity(
        slm_driver="simulated",
        camera_driver="simulated",
        panel_shape=(128, 128),
        panel_bits=8,
        sensor_shape=(256, 256),
        sensor_bits=8,
        wavelength_nm=wavelength_nm,
    )
    levels = (np.arange(PHASE_STEP_COUNT) // 4).astype(np.uint8)
    aperture = Roi(0, 0, aperture_px, aperture_px)
    encoder = HologramEncoder(
        panel_shape=(128, 128),
        panel_bits=8,
        aperture=aperture,
        grid=grid,
        roi_px=roi_px,
        carrier_xy=np.full(2, 0.1),
        px_per_cycle=500 * np.eye(2),
        level_of_phase=levels,
        correction_rad=np.zeros((1, 1)),
    )
    readout = Readout(
        roi=Roi(10, 20, roi_px, roi_px),
        exposure_s=0.01,
        dark_counts=dark_counts,
        dark_noise_counts=1.0,
        saturation_counts=255.0,
        hot_pixel_xy=np.array([[12, 23]]),
    )
    f = np.eye(grid, dtype=np.complex64)
    reference = DriftReference(f=f, image=compute_image(f, roi_px), jitter_px=0.0, power_noise=0.0)
    return BenchGeometry(bench=bench, encoder=encoder, readout=readout, settle_s=0.1, reference=reference)


def create_dataset(workspace, name="synthetic", pattern_count=20, seed=0, **geometry_options):
    """Store a data set of three pairs for each pattern, and return its geometry."""
    geometry = create_geometry(**geometry_options)
    readout, sampler = geometry.readout, PatternSampler.create_default(geometry.encoder.grid, seed)
    header = DatasetHeader(
        created="2020-01-01",
        grid=sampler.grid,
        readout=readout,
        raw_dtype="|u1",
        geometry=geometry,
        sampling=sampler,
        pattern_count=pattern_count,
    )
    with Dataset.create_log(workspace.get_dataset_path(name), header) as dataset:
        for pattern in range(pattern_count):
            for sample_index, f in enumerate(sampler.sample_pattern(pattern)):
                raw = np.rint(compute_image(f, readout.roi.width) * readout.full_scale / 255 + readout.dark_counts)
                dataset.add_pair(Pair(id=3 * pattern + sample_index, pattern=pattern, f=f, raw=raw))
        dataset.log_drift(DriftEntry(next_id=0, unix_s=1.0, x_px=0.5, y_px=-0.5, power=1.0, error_px=0.1))
        dataset.commit_writes()
    return geometry


def read_all_pairs(workspace, name):
    """Return the data set `name` as one batch."""
    with workspace.open_dataset(name) as dataset:
        return dataset.read_batch(dataset.read_index()[0])
