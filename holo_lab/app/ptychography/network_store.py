"""A workspace's trained networks. Each is valid only for the geometry that it was trained for."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from holo_lab.app.ptychography.options import NetworkTrainingSettings
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.jobs import Job
from holo_lab.core.record_store import RecordStore
from holo_lab.core.storage import Array, stored_record
from holo_lab.models.ptychography.forward_model import MicroscopeModel

_MAX_INPUT_VALUE_COUNT = 2**27

# Applied here because `options` is imported by `--help`, which must not load numpy.
stored_record()(NetworkTrainingSettings)


@stored_record(
    "Network",
    pupil_radius="radius",
    window_centres="centres",
    source_frame_index="owners",
    photograph_digest="photographs",
)
@dataclass(frozen=True, kw_only=True, repr=False)
class TrainedNetwork:
    """A network's weights, with its training conditions. The geometry fields are as in `ScanGeometry`."""

    kind: str
    frame_px: int
    pupil_radius: float
    window_centres: Array
    source_frame_index: Array
    training: NetworkTrainingSettings
    photograph_digest: str
    """The SHA-256 of the subsampled training photographs."""
    cpu_s: float
    weights: dict[str, Array]

    def __repr__(self) -> str:
        return (
            f"TrainedNetwork(kind={self.kind!r}, frame_px={self.frame_px}, {len(self.window_centres)} LEDs, "
            f"training={self.training}, cpu_s={self.cpu_s:.0f})"
        )

    def matches_geometry(self, microscope: MicroscopeModel) -> bool:
        """Return whether `microscope` has the training geometry, to within half a pixel of a frame's spectrum."""
        scan = microscope.scan
        if self.frame_px != microscope.frame_px or not np.array_equal(self.source_frame_index, scan.source_frame_index):
            return False
        centre_error = np.abs(self.window_centres - scan.window_centres).max()
        return max(abs(self.pupil_radius - scan.pupil_radius), centre_error) * self.frame_px < 0.5


def validate_input_size(microscope: MicroscopeModel) -> None:
    """Raise `InputError` if a network's input tensor for `microscope` would exceed 512 MB."""
    if microscope.scan.frame_count * microscope.object_px**2 > _MAX_INPUT_VALUE_COUNT:
        raise InputError(
            f"A network's input would be {microscope.scan.frame_count} channels of {microscope.object_px}² pixels, "
            "which exceeds 512 MB. Crop the frames, or use the default method."
        )


class TrainedNetworkStore:
    """Finds and trains the networks in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._records = RecordStore(TrainedNetwork, directory)

    def _load_matching(self, kind: str, microscope: MicroscopeModel) -> list[TrainedNetwork]:
        networks, _ = self._records.load_all()
        return [network for network in networks if network.kind == kind and network.matches_geometry(microscope)]

    def load_latest(self, kind: str, microscope: MicroscopeModel) -> TrainedNetwork:
        """Return the newest network of `kind` for the geometry of `microscope`, or raise `InputError`."""
        if not (networks := self._load_matching(kind, microscope)):
            raise InputError(
                f"This workspace has no {kind} network for these frames' geometry. The default method needs none.",
                Remedy.TRAIN_PTYCHOGRAPHY_NETWORK,
            )
        return networks[-1]

    def load_or_train(
        self,
        kind: str,
        microscope: MicroscopeModel,
        photographs: list[np.ndarray],
        training: NetworkTrainingSettings,
        job: Job,
    ) -> TrainedNetwork:
        """Return a stored network with the same kind, geometry, photographs and settings, or train and store one."""
        from holo_lab.models.ptychography.learned.training import train_network  # defers torch

        validate_input_size(microscope)
        digest = hashlib.sha256(b"".join(image[::8, ::8].tobytes() for image in photographs)).hexdigest()
        for network in self._load_matching(kind, microscope):
            if (network.training, network.photograph_digest) == (training, digest):
                return network
        start_s, scan = time.process_time(), microscope.scan
        weights = train_network(kind, microscope, photographs, training.steps, training.width, training.seed, job)
        network = TrainedNetwork(
            kind=kind,
            frame_px=microscope.frame_px,
            pupil_radius=scan.pupil_radius,
            window_centres=scan.window_centres,
            source_frame_index=scan.source_frame_index,
            training=training,
            photograph_digest=digest,
            cpu_s=time.process_time() - start_s,
            weights=weights,
        )
        return self._records.add_record(network)
