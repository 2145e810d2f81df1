import numpy as np
import pytest
import torch

from holo_lab.app.gladrow2019.samplers import load_sampler
from holo_lab.app.gladrow2019.training import train_model
from holo_lab.app.workspace.model_store import (
    GLADROW_MODEL_KINDS,
    ModelCompatibility,
    ModelInfo,
    get_best_model,
    list_models,
    load_weights,
    save_model,
)
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError, JobCancelledError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.gladrow2019.training_loop import TrainingDivergedError
from holo_lab.models.numerics.metrics import compute_nrmse
from tests.support.synthetic_data import compute_image, create_dataset, create_geometry

SHORT_SETTINGS = {"epochs": 3, "batch_size": 20}


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def has_equal_weights(workspace, first, second):
    first, second = load_weights(workspace, first), load_weights(workspace, second)
    return all(np.array_equal(first[key], second[key]) for key in first)


def create_job_cancelled_in_epoch_two():
    job = Job(lambda progress: "validation_error" in progress.values and job.cancel())
    return job


@pytest.mark.parametrize("kind", GLADROW_MODEL_KINDS)
def test_each_network_generalizes_to_held_out_targets(workspace, kind):
    geometry = create_dataset(workspace, pattern_count=600)
    info = train_model(workspace, kind, epochs=4, batch_size=32, learning_rate=1e-3)
    sample_f = load_sampler(workspace, kind, geometry)
    targets = np.array(
        [compute_image(PatternSampler.create_default(4, seed=9).sample_pattern(index)[0]) for index in range(30)]
    )
    results = np.array([[compute_image(f) for f in sample_f(target, 5, 0)] for target in targets])
    matched_error, mismatched_error = (
        compute_nrmse(results, references[:, None]).min(axis=1).mean() for references in (targets, targets[::-1])
    )
    assert matched_error < 0.5 < 0.9 < mismatched_error
    assert info.curves["validation_error"][-1] == info.score < info.curves["validation_error"][0]
    assert (info.data, info.frames) == ("synthetic", 1800)
    assert np.array_equal(sample_f(targets[0], 5, 1), sample_f(targets[0], 5, 1))
    assert not np.array_equal(sample_f(targets[0], 5, 1), sample_f(targets[0], 5, 2))


@pytest.mark.parametrize("kind", GLADROW_MODEL_KINDS)
def test_resumed_training_equals_uninterrupted_training(workspace, kind):
    create_dataset(workspace)
    uninterrupted = train_model(workspace, kind, **SHORT_SETTINGS)
    with pytest.raises(JobCancelledError):
        train_model(workspace, kind, job=create_job_cancelled_in_epoch_two(), **SHORT_SETTINGS)
    assert list_models(workspace) == [uninterrupted]
    reports = []
    resumed = train_model(workspace, kind, job=Job(reports.append), **SHORT_SETTINGS)
    first = next(report for report in reports if report.stage == f"training {kind}")
    assert first.done == first.total / 3 and first.values["loss"] > 0
    assert has_equal_weights(workspace, resumed, uninterrupted)
    assert resumed.curves == uninterrupted.curves
    assert not any((workspace.models / "unfinished").iterdir())
    assert [path.name for path in workspace.data.iterdir()] == ["synthetic.pairs"]


def test_damaged_or_mismatched_checkpoint_is_ignored(workspace):
    create_dataset(workspace)
    uninterrupted = train_model(workspace, "cvae", **SHORT_SETTINGS)
    with pytest.raises(JobCancelledError):
        train_model(workspace, "cvae", job=create_job_cancelled_in_epoch_two(), **SHORT_SETTINGS)
    assert train_model(workspace, "cvae", seed=1, **SHORT_SETTINGS).curves["loss"][0] != uninterrupted.curves["loss"][0]
    next(workspace.models.glob("unfinished/*/*/*.safetensors")).write_bytes(b"cut")
    assert has_equal_weights(workspace, train_model(workspace, "cvae", **SHORT_SETTINGS), uninterrupted)


@pytest.mark.parametrize("kind", GLADROW_MODEL_KINDS)
def test_divergence_raises_and_stores_no_model(workspace, kind):
    geometry = create_dataset(workspace)
    valid_model = train_model(workspace, kind, **SHORT_SETTINGS)
    with pytest.raises(TrainingDivergedError, match="lower learning rate"):
        train_model(workspace, kind, learning_rate=10.0, **SHORT_SETTINGS)
    assert list_models(workspace) == [get_best_model(workspace, kind, geometry)] == [valid_model]


def test_other_sizes_train_and_the_global_random_state_is_preserved(workspace):
    geometry = create_dataset(workspace, pattern_count=2, grid=7, roi_px=53)
    state = torch.get_rng_state()
    train_model(workspace, "cvae-forward", epochs=1)
    assert torch.equal(state, torch.get_rng_state())
    assert load_sampler(workspace, "cvae-forward", geometry)(np.ones((53, 53)), 2, 0).shape == (2, 7, 7)


@pytest.mark.parametrize("pattern_count", [0, 1])
def test_too_few_pairs_are_rejected(workspace, pattern_count):
    create_dataset(workspace, pattern_count=pattern_count)
    with pytest.raises(InputError, match="too few"):
        train_model(workspace, "cvae")


def test_unknown_kinds_and_settings_are_rejected(workspace):
    with pytest.raises(InputError, match="Choose from"):
        train_model(workspace, "expert")
    with pytest.raises(InputError, match='no setting "epoch"'):
        train_model(workspace, "cvae", epoch=3)


@pytest.mark.parametrize("settings", [{}, {"latent": 16}, {"latent": "many"}])
def test_incompatible_weights_are_named_in_the_error(workspace, settings):
    geometry = create_geometry()
    save_model(
        workspace,
        ModelInfo("cvae", ModelCompatibility.from_geometry(geometry), 0.1, settings=settings),
        {"w": np.ones(3)},
    )
    with pytest.raises(StorageError, match="0001 does not hold"):
        load_sampler(workspace, "cvae", geometry)
