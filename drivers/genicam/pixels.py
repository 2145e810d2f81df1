"""Decodes GenTL buffers in the monochrome formats of the Pixel Format Naming Convention."""

import numpy as np

PIXEL_FORMAT_BITS = {
    "Mono12": 12,
    "Mono12p": 12,
    "Mono12Packed": 12,
    "Mono16": 16,
    "Mono14": 14,
    "Mono14p": 14,
    "Mono10": 10,
    "Mono10p": 10,
    "Mono10Packed": 10,
    "Mono8": 8,
}
"""The bit depth of each format, in order of preference."""


def decode_buffer(data: np.ndarray, pixel_format: str, shape: tuple[int, int], padding: int = 0) -> np.ndarray:
    """Return a new array of `shape` (rows, columns) from uint8 `data`, in which `padding` bytes follow each row.

    harvesters' decoder is not used, because it does not strip padding and fails on packed rows that end within a byte.
    """
    bits, (height, width) = PIXEL_FORMAT_BITS[pixel_format], shape
    is_grouped, is_bit_stream = pixel_format.endswith("Packed"), pixel_format.endswith("p")
    stored_bits = 12 if is_grouped else bits if is_bit_stream or bits == 8 else 16
    # Packed pixels are contiguous across rows, unless the rows are padded.
    line_count, pixels_per_line = (height, width) if padding else (1, height * width)
    line_bytes = -(-pixels_per_line * stored_bits // 8)
    stride = line_bytes + padding
    if len(data) < (line_count - 1) * stride + line_bytes:
        raise ValueError(f"a buffer of {len(data)} bytes is too short for {width}x{height} {pixel_format}")
    rows = np.lib.stride_tricks.as_strided(data, (line_count, line_bytes), (stride, 1))
    if not (is_grouped or is_bit_stream):
        return rows.copy().view(np.uint8 if bits == 8 else "<u2").reshape(shape)

    # Four pixels always fill a whole number of bytes.
    group_bytes = stored_bits // 2
    groups = np.pad(rows, ((0, 0), (0, -line_bytes % group_bytes))).reshape(-1, group_bytes)
    pixels = np.zeros((len(groups), 4), np.uint16)
    for index in range(4):
        if is_grouped:  # two bytes of high bits, around one that holds the low bits of both
            first_byte, pair_index = 3 * (index // 2), index % 2
            low_bits = groups[:, first_byte + 1] >> 4 * pair_index & 2 ** (bits - 8) - 1
            pixels[:, index] = groups[:, first_byte + 2 * pair_index].astype(np.uint16) << bits - 8 | low_bits
        else:  # a stream of bits, the lowest first
            first_byte, bit_offset = divmod(index * bits, 8)
            byte_offsets = range(-(-(bit_offset + bits) // 8))
            word = sum(groups[:, first_byte + byte].astype(np.uint32) << 8 * byte for byte in byte_offsets)
            pixels[:, index] = word >> bit_offset & 2**bits - 1
    return pixels.reshape(line_count, -1)[:, :pixels_per_line].reshape(shape)


class BitAlignment:
    """Detects, from the first conclusive frame, whether a camera aligns its `bits` to the MSB of 16-bit words."""

    def __init__(self, bits: int) -> None:
        self._unused_bit_count = 16 - bits if bits > 8 else 0
        self._shift: int | None = None if self._unused_bit_count else 0

    def align_to_lsb(self, frame: np.ndarray) -> np.ndarray:
        """Return `frame` with its counts in the least significant bits."""
        if self._shift is None:
            used_bits = int(np.bitwise_or.reduce(frame, axis=None))
            if used_bits % 2**self._unused_bit_count:
                self._shift = 0
            elif used_bits >> 16 - self._unused_bit_count:
                self._shift = self._unused_bit_count
        # Inconclusive so far: noise would have set a low bit, so a frame without one is treated as MSB-aligned.
        shift = self._unused_bit_count if self._shift is None else self._shift
        return frame >> shift if shift else frame
