"""Word shows the numbers of lists and headings but does not save them, so they are counted here."""

import re
from collections import defaultdict
from typing import Any

from lxml import etree

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
LEVELS = 9
# The private-use characters are those of the font Wingdings.
_BOXES = dict.fromkeys("☐□\uf0a8\uf06f", "[ ]") | dict.fromkeys("☑☒\uf0fe\uf0fd", "[x]")
_ONES = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")


def write_numbers(body: Any, numbering: Any, styles: Any) -> None:
    """Make each numbered paragraph a plain one that begins with its number."""
    lists, by_id = _Lists(numbering), _by("styleId", styles.iter(f"{_W}style"))
    for settings in list(body.iterfind(f".//{_W}p/{_W}pPr")):
        if any(settings.find(f"{_W}rPr/{_W}{gone}") is not None for gone in ("del", "moveFrom")):
            continue
        if label := lists.next(*_place(settings, by_id)):
            for old in settings.findall(f"{_W}numPr"):
                settings.remove(old)
            no_list = etree.SubElement(settings, f"{_W}numPr")
            for name in ("ilvl", "numId"):
                etree.SubElement(no_list, _W + name, {f"{_W}val": "0"})
            settings.addnext(run := etree.Element(f"{_W}r"))
            etree.SubElement(run, f"{_W}t").text = f"{label} "


class _Lists:
    def __init__(self, numbering: Any) -> None:
        self._lists = _by("numId", numbering.iter(f"{_W}num"))
        self._shapes = _by("abstractNumId", numbering.iter(f"{_W}abstractNum"))
        self._named = {_value(shape, "styleLink"): shape for shape in self._shapes.values()}
        # Lists of one shape share their count, unless one says where it starts.
        self._counts: defaultdict[Any, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str, int]] = set()

    def next(self, id: str, depth: int) -> str:
        """Count a list's next item, and return its label. A bullet has none, unless it is a box."""
        own = self._lists.get(id)
        shape = self._shapes.get(_value(own, "abstractNumId"))
        if name := _value(shape, "numStyleLink"):
            shape = self._named.get(name)
        if own is None or shape is None:
            return ""
        levels = _by("ilvl", [*shape.iter(f"{_W}lvl"), *own.iter(f"{_W}lvl")])
        level, counts = levels.get(str(depth)), self._counts[shape]

        def count_of(at: int) -> int:
            return counts.get(at, int(_value(levels.get(str(at)), "start") or 1))

        counts[depth] = count_of(depth) + (depth in counts)
        override = _by("ilvl", own.iter(f"{_W}lvlOverride")).get(str(depth))
        if (start := _value(override, "startOverride")) and (id, depth) not in self._begun:
            counts[depth] = int(start)
        self._begun.add((id, depth))
        for at in [at for at in counts if at > depth]:
            if _value(levels.get(str(at)), "lvlRestart") != "0":
                del counts[at]
        if level is None or _value(level, "numFmt") == "bullet":
            return _BOXES.get(_value(level, "lvlText"), "")

        def spelled(match: re.Match[str]) -> str:
            at, is_legal = int(match[1]) - 1, level.find(f"{_W}isLgl") is not None
            return _spell(count_of(at), "" if is_legal else _value(levels.get(str(at)), "numFmt"))

        return re.sub("%([1-9])", spelled, _value(level, "lvlText")[:100])


def _place(settings: Any, styles: dict[str, Any]) -> tuple[str, int]:
    """Return a paragraph's list and depth, which its style may set."""
    id, depth = _value(settings, "numPr", "numId"), _value(settings, "numPr", "ilvl")
    style = styles.get(_value(settings, "pStyle"))
    for _ in range(LEVELS):  # Styles may be based on each other in a circle.
        id = id or _value(style, "pPr", "numPr", "numId")
        depth = depth or _value(style, "pPr", "numPr", "ilvl")
        style = styles.get(_value(style, "basedOn"))
    return id, int(depth or 0)


def _spell(number: int, form: str) -> str:
    text = f"{number:02}" if form == "decimalZero" else str(number)
    if form.endswith("Letter") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif form.endswith("Roman") and 0 < number < 1000:
        places = zip(f"{number:03}", ("cdm", "xlc", "ivx"), strict=True)
        text = "".join(
            _ONES[int(it)].translate(str.maketrans("ivx", signs)) for it, signs in places
        )
    return "" if form == "none" else text.upper() if form.startswith("upper") else text


def _by(attribute: str, elements: Any) -> dict[str, Any]:
    return {each.get(_W + attribute): each for each in elements}


def _value(element: Any, *path: str) -> str:
    found = None if element is None else element.find("/".join(_W + step for step in path))
    return "" if found is None else str(found.get(f"{_W}val", ""))
