"""Stored generators with random weights, which take no time to train."""

from holo_lab.app.workspace.model_store import ModelCompatibility, ModelInfo, save_model
from holo_lab.models.gladrow2019.networks import HologramNetworkFactory
from holo_lab.models.gladrow2019.training_loop import use_random_seed
from holo_lab.models.gladrow2019.weight_keys import convert_to_stored_key


def save_untrained_model(lab, kind):
    geometry = lab.calibration.geometry
    with use_random_seed(0):
        decoder = HologramNetworkFactory(geometry.encoder.grid).create_decoder(16)
    weights = {convert_to_stored_key(key): value.numpy() for key, value in decoder.state_dict().items()}
    list(weights.values())[-1][0] = 1  # the amplitude's bias, so that f is not zero
    info = ModelInfo(kind, ModelCompatibility.from_geometry(geometry), score=1.02, settings={"latent": 16})
    return save_model(lab.workspace, info, weights)
