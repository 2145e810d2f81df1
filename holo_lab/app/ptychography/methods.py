"""Create a reconstruction method from its name. Only the neural-network methods load torch."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from holo_lab.app.ptychography.network_store import TrainedNetwork, TrainedNetworkStore, validate_input_size
from holo_lab.app.ptychography.options import (
    DEFAULT_ITERATIONS,
    METHODS,
    NETWORK_KINDS,
    NetworkTrainingSettings,
    validate_range,
)
from holo_lab.core.errors import InputError
from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.reconstruction import ReconstructionMethod
from holo_lab.models.ptychography.solvers.classical import iter_alternating_projections, iter_wirtinger_flow


def validate_method(name: str, iteration_count: int | None) -> None:
    """Raise `InputError` unless `name` is one of `METHODS` and accepts `iteration_count`."""
    if name not in METHODS:
        raise InputError(f'There is no method "{name}". Choose from {", ".join(METHODS)}.')
    if iteration_count is not None:
        if name not in DEFAULT_ITERATIONS:
            raise InputError(f"The method {name} takes no number of iterations. Omit it.")
        validate_range("number of iterations", iteration_count, 1, 10**6)


def create_method(
    name: str,
    networks: TrainedNetworkStore | dict[str, TrainedNetwork],
    iteration_count: int | None = None,
    width: int = NetworkTrainingSettings.width,
) -> ReconstructionMethod | None:
    """Return the method called `name`, or None for "auto".

    Args:
        name: One of `METHODS`.
        networks: The source of trained networks: a store, or a dictionary by kind.
        iteration_count: None selects the method's default.
        width: The first layer's channel count, for a network that starts from random weights.
    """
    validate_method(name, iteration_count)
    if name == "auto":
        return None

    def iter_spectra(microscope: MicroscopeModel, measured: np.ndarray) -> Iterator[np.ndarray]:
        if name in ("ap", "wirtinger"):
            return (iter_alternating_projections if name == "ap" else iter_wirtinger_flow)(microscope, measured)
        validate_input_size(microscope)
        from holo_lab.models.ptychography.learned.inference import iter_deep_image_prior, iter_network_prediction

        if name in ("dip", "cdip"):
            return iter_deep_image_prior(microscope, measured, name == "cdip", width)
        kind = name if name in NETWORK_KINDS else "cgan-fp"
        network = networks[kind] if isinstance(networks, dict) else networks.load_latest(kind, microscope)
        if name in NETWORK_KINDS:
            return iter_network_prediction(microscope, measured, kind, network.training.width, network.weights)
        return iter_deep_image_prior(microscope, measured, True, network.training.width, network.weights)

    count = iteration_count or DEFAULT_ITERATIONS.get(name, 1)
    return ReconstructionMethod(name, lambda *inputs: islice(iter_spectra(*inputs), count), count)
