"""The reader for text files that people save, in any of the encodings of Notepad and Excel."""

import math
from pathlib import Path

from charset_normalizer import from_bytes

from holo_lab.core.errors import InputError

MAX_FILE_BYTES = 64 * 2**20
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


def read_text_file(path: Path) -> str:
    """Return the text of `path`, which is in UTF-8, UTF-16 or cp1252, with LF line endings and no byte order mark."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Save it as .npy, or make it smaller.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its name and permissions.") from error
    # Nearly any bytes are valid cp1252, and the library's ranking favours it for a short text with µ or °. A valid
    # multi-byte encoding is therefore preferred, and no text is rejected for its unusual characters.
    matches = from_bytes(content, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    match = max(matches, key=lambda match: len(content) - len(str(match)), default=None)
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as plain text or CSV, in UTF-8.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
