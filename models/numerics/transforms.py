"""Operations that are valid for both numpy arrays and torch tensors.

A stack of matrices has the shape (rows, n, columns): with the batch axis in the middle, a separable transform of the
whole stack is two plain matrix products.
"""

from typing import Any

ArrayOrTensor = Any


def apply_separable_transform(left: ArrayOrTensor, stack: ArrayOrTensor, right: ArrayOrTensor) -> ArrayOrTensor:
    """Return the stack of `left` @ X @ `right` for each matrix X of `stack`."""
    row_count, batch_size, column_count = stack.shape
    left_product = (left @ stack.reshape(row_count, batch_size * column_count)).reshape(-1, column_count)
    return (left_product @ right).reshape(left.shape[0], batch_size, right.shape[1])


def compute_intensity(field: ArrayOrTensor) -> ArrayOrTensor:
    """Return |`field`|², element by element."""
    return field.real**2 + field.imag**2
