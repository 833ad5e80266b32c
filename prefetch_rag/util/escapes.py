"""Control characters are escaped, so that a text cannot control whatever shows it."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(_escaped, text)


def one_line(text: str) -> str:
    """Escape the line breaks of a name too, so that it cannot pass for a line of ours."""
    return re.sub("[\n\u2028\u2029]", _escaped, printable(text))


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
