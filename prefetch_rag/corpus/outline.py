"""Markdown is split into blocks of text or table rows, each with the headings above it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# A longer line is a paragraph, whatever it begins with.
HEADING_CHARACTERS = 200
_STRUCTURE = re.compile(
    r"^ {0,3}(?P<fence>`{3,}+(?!.*`)|~{3,}+)(?s:.*?)(?:\n {0,3}(?P=fence).*|\Z)"
    rf"|^(?P<heading>(?P<hashes>#{{1,6}}) .{{1,{HEADING_CHARACTERS}}}$"
    rf"|(?:\A|(?<=\n\n))\w.{{0,{HEADING_CHARACTERS}}}\n(?P<rule>={{3,}}+|-{{3,}}+)$)"
    r"|^(?=.*\|)(?P<header>.++)\n(?=.*\|)(?=.*-)[-|: \t]++(?P<rows>(?:\n(?=.*\|).++)++)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    headings: tuple[str, ...]
    fresh: tuple[str, ...]
    """These headings have come since the block before."""
    text: str
    header: str = ""
    """If the block is a table, this is its header row, and the text is its other rows."""


def blocks(text: str) -> Iterator[Block]:
    above: dict[int, str] = {}
    fresh: list[str] = []

    def block(body: str, header: str = "") -> Block:
        made = Block(tuple(above.values()), tuple(fresh), body.strip("\n").rstrip(), header)
        fresh.clear()
        return made

    end = 0
    for match in _STRUCTURE.finditer(text):
        if match["fence"]:  # Code has neither headings nor tables.
            continue
        if (before := text[end : match.start()]).strip():
            yield block(before)
        if match["heading"]:
            level = len(match["hashes"] or "") or "=-".index(match["rule"][0]) + 1
            above = {at: line for at, line in above.items() if at < level}
            above[level] = re.sub(r"(\n[=-]{3}).*", r"\1", match["heading"])
            fresh.append(above[level])
        else:  # The spaces that pad a table's cells are dropped.
            yield block(*(re.sub(" {2,}", " ", match[name]) for name in ("rows", "header")))
        end = match.end()
    if fresh or text[end:].strip():
        yield block(text[end:])


def cells(row: str) -> list[str]:
    inner = row.strip().removeprefix("|").removesuffix("|")
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", inner)]
