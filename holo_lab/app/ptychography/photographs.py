"""Disjoint sets of photographs for training and for testing, as float32 greyscale arrays."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

from holo_lab.core.errors import InputError
from holo_lab.core.images import convert_to_luminance, read_image
from holo_lab.core.jobs import Job
from holo_lab.models.ptychography.synthetic_objects import resize_image

# scikit-image bundles these. Each is CC0, in the public domain, or free of known restrictions.
_TEST_FILES = ("camera.png", "coffee.png", "astronaut.png", "chelsea.png", "rocket.jpg", "coins.png")
_TRAINING_FILES = (
    *("brick.png", "cell.png", "clock_motion.png", "grass.png", "gravel.png"),
    *("hubble_deep_field.jpg", "ihc.png", "retina.jpg", "text.png"),
)
_PHOTOGRAPH_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"}
_MAX_SHORT_SIDE_PX, _MAX_PHOTOGRAPH_COUNT = 512, 2000
_DUPLICATE_CORRELATION = 0.98


def load_test_photographs(directory: Path | None, job: Job) -> list[np.ndarray]:
    """Return the photographs under `directory`, or six of scikit-image's if it is None."""
    return _read_photographs(_list_photographs(directory) if directory else _get_bundled_paths(_TEST_FILES), job)


def load_training_photographs(directory: Path | None, test_photographs: list[np.ndarray], job: Job) -> list[np.ndarray]:
    """Return nine of scikit-image's photographs and any under `directory`, except duplicates of `test_photographs`."""
    test_fingerprints = np.array([_compute_fingerprint(image) for image in test_photographs])
    paths = _get_bundled_paths(_TRAINING_FILES) + (_list_photographs(directory) if directory else [])
    return [
        image
        for image in _read_photographs(paths, job)
        if (test_fingerprints @ _compute_fingerprint(image)).max() < _DUPLICATE_CORRELATION
    ]


def _get_bundled_paths(names: tuple[str, ...]) -> list[Path]:
    return [Path(str(files("skimage") / "data" / name)) for name in names]


def _list_photographs(directory: Path) -> list[Path]:
    paths = sorted(path for path in directory.rglob("[!.]*") if path.suffix.lower() in _PHOTOGRAPH_SUFFIXES)
    if not 2 <= len(paths) <= _MAX_PHOTOGRAPH_COUNT:
        raise InputError(
            f"{directory} contains {len(paths)} photographs. "
            f"Give a directory of 2 to {_MAX_PHOTOGRAPH_COUNT} JPEG, PNG or TIFF files."
        )
    return paths


def _read_photographs(paths: list[Path], job: Job) -> list[np.ndarray]:
    photographs = []
    for index, path in enumerate(paths):
        job.report_progress("reading photographs", index, len(paths))
        image = Image.fromarray(convert_to_luminance(read_image(path, draft_px=_MAX_SHORT_SIDE_PX)))
        scale = min(1, _MAX_SHORT_SIDE_PX / min(image.size))
        photographs.append(np.asarray(image.resize((round(image.width * scale), round(image.height * scale)))))
    return photographs


def _compute_fingerprint(image: np.ndarray) -> np.ndarray:
    """Return a thumbnail as a zero-mean unit vector, so that a dot product of two is their correlation."""
    thumbnail = resize_image(image, 16).ravel()
    return (thumbnail - thumbnail.mean()) / (np.linalg.norm(thumbnail - thumbnail.mean()) + 1e-12)
