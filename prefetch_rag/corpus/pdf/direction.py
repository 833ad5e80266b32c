"""A PDF holds Arabic, Persian and Hebrew as they are shown, so we put them in reading order."""

import regex

_RIGHT = r"\p{Bidi_Class=R}\p{Bidi_Class=AL}"
RIGHT_TO_LEFT = regex.compile(f"[{_RIGHT}]")
_LEFT_TO_RIGHT = regex.compile(r"\p{Bidi_Class=L}")
_RIGHT_RUN = regex.compile(rf"\p{{Mn}}*[{_RIGHT}](?:\P{{Bidi_Class=L}}*[{_RIGHT}])?")
# Unicode's bidirectional algorithm shows these from left to right. In Hebrew, but not in Arabic,
# a number takes its hyphens and signs along.
_LEFT_RUN = rf"\p{{Bidi_Class=L}}(?:[^{_RIGHT}]*[\p{{Bidi_Class=L}}\d])?"
_IN_ARABIC = regex.compile(rf"({_LEFT_RUN}|\d+(?:[.,:/\u066b\u066c]\d+)*)")
_IN_HEBREW = regex.compile(rf"({_LEFT_RUN}|\p{{Sc}}?\d+(?:[-.,:/]\d+)*[%\p{{Sc}}]?)")
_MIRRORED = str.maketrans("()[]{}«»<>", ")(][}{»«><")
_OPENS = regex.compile(r"(?<!\S)[)\]}»](?=\w)")
_CLOSES = regex.compile(r"(?<=[\w%])[(\[{«](?!\w)")


def reads_leftwards(text: str) -> bool:
    return not text.isascii() and len(RIGHT_TO_LEFT.findall(text)) > len(
        _LEFT_TO_RIGHT.findall(text)
    )


def in_reading_order(shown: str) -> str:
    """Reorder a line whose characters are given as they stand, from left to right."""
    if reads_leftwards(shown):
        return _reversed(shown)
    return shown if shown.isascii() else _RIGHT_RUN.sub(lambda it: _reversed(it[0]), shown)


def _reversed(shown: str) -> str:
    parts = (_IN_HEBREW if regex.search(r"\p{Hebrew}", shown) else _IN_ARABIC).split(shown)
    parts[::2] = (part[::-1].translate(_MIRRORED) for part in parts[::2])
    # A bracket may have been mirrored once already, but the spaces around it show which it is.
    text = _OPENS.sub(lambda it: it[0].translate(_MIRRORED), "".join(reversed(parts)))
    return _CLOSES.sub(lambda it: it[0].translate(_MIRRORED), text)
