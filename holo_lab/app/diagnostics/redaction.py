"""Removes secrets and user names from the text that leaves the computer."""

import getpass
import logging
import re
from pathlib import Path

from holo_lab.core.logs import suppress_and_log

_logger = logging.getLogger(__name__)
_SECRET_VALUE = re.compile(
    r"""((?:token|password|passwd|secret|api_?key)\w*["']?\s*[=:]\s*)("{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"""
    r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|[^\s,}]+)""",
    re.IGNORECASE,
)
_USER_PATTERNS = (
    re.compile(r"""([\\/]Users[\\/]+)(?:[^\\/\n"':]+(?=[\\/])|[^\\/\s"']+)""", re.IGNORECASE),
    re.compile(r"""(/home/)[^/\s"']+"""),
    re.compile(r"(, run by )[^)\n]+"),
    re.compile(r"(://)[^/\s@]+(?=@)"),
)


class Redactor:
    """Redacts the strings `secrets`, values whose key names a secret, this user's name and any home directory."""

    def __init__(self, secrets: list[str]) -> None:
        self._secrets, names = [secret for secret in secrets if secret], set()
        with suppress_and_log(_logger, "reading the user's name", OSError, KeyError, RuntimeError):
            names.add(getpass.getuser())
            names.add(Path.home().name)
        alternatives = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
        # "lab" is a common account name, and must not match within "holo-lab".
        self._name_pattern = re.compile(rf"(?<![^\W_])(?<!holo[-_])(?:{alternatives or '(?!)'})(?![^\W_])", re.I)

    def redact_text(self, text: str) -> str:
        """Return `text` with "<secret>" and "<user>" substituted."""
        for secret in self._secrets:
            text = text.replace(secret, "<secret>")
        text = self._name_pattern.sub("<user>", text)
        for pattern in _USER_PATTERNS:
            text = pattern.sub(r"\1<user>", text)
        return _SECRET_VALUE.sub(r'\1"<secret>"', text)
