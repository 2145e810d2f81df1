"""Matrices and vectors of numbers, from text tables and .npy files."""

from pathlib import Path

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.core.tables import read_table


def read_text_matrix(path: Path) -> np.ndarray:
    """Return the numbers (rows, columns) in the table at `path`. Captions, comments and empty rows are skipped."""
    return read_table(path).parse_matrix()


def read_vector(path: Path) -> np.ndarray:
    """Return the values (n,) of a text or .npy file that has one row or one column."""
    is_npy = path.suffix.lower() == ".npy"
    values = np.atleast_2d(open_npy(path)) if is_npy else read_table(path, is_vector=True).parse_matrix()
    if values.ndim != 2 or min(values.shape) != 1:
        raise InputError(f"{path} has {values.shape[-1]} columns. Give one value on each line.")
    return np.array(values, float).ravel()


def open_npy(path: Path, allow_complex: bool = False) -> np.ndarray:
    """Return the array of numbers in the .npy file `path`, memory-mapped. They are real unless `allow_complex`."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as an array of numbers ({error}). Save it with numpy.save.") from error
    if array.dtype.kind not in "biuf" + "c" * allow_complex:
        raise InputError(f"{path} is an array of type {array.dtype}. Give real numbers.")
    return array
