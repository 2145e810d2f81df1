"""Formatting of quantities for display."""

from datetime import datetime


def format_duration(seconds: float) -> str:
    """Round `seconds` to a suitable unit, such as "4.5 h"."""
    for unit_s, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 1.5 * unit_s:
            count = seconds / unit_s
            return f"{count:.1f} {unit}" if unit == "h" and count < 10 else f"{count:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_byte_count(byte_count: float) -> str:
    """Format `byte_count` in MB or GB."""
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"


def format_timestamp(timestamp: str) -> str:
    """Shorten an ISO 8601 `timestamp` to its date, hour and minute."""
    return timestamp[:16].replace("T", " ")


def format_age(timestamp: str) -> str:
    """Describe how long ago an ISO 8601 `timestamp` was."""
    try:
        seconds = (datetime.now().astimezone() - datetime.fromisoformat(timestamp).astimezone()).total_seconds()
    except ValueError:
        return "at an unknown time"
    return "just now" if seconds < 90 else f"{format_duration(seconds)} ago"


def capitalize_first(text: str) -> str:
    """Upper-case the first character only, unlike `str.capitalize`."""
    return text[:1].upper() + text[1:]
