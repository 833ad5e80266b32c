"""This module counts the common English words that looking ahead weighs a text by."""

import json
import math
import re
from collections import Counter
from pathlib import Path

from prefetch_rag.util.words import FUNCTION_WORDS

WORDS = 5000
# This leaves out a sentence's first word, which has a capital whatever it is.
_WORD = re.compile(r"(?<![.!?] )(?<!^)\b[A-Za-z0-9]+\b")


def write_word_table(texts: list[str], folder: Path) -> None:
    """Write each common word's rarity, and the share of its uses that have a capital."""
    holders, uses, capitals = Counter[str](), Counter[str](), Counter[str]()
    for text in texts:
        words = [it for it in _WORD.findall(text) if it.lower() not in FUNCTION_WORDS]
        holders.update(dict.fromkeys(map(str.lower, words), 1))
        uses.update(map(str.lower, words))
        capitals.update(it.lower() for it in words if it[0].isupper())
    table = {
        word: (round(1 - math.log(count, len(texts)), 2), round(capitals[word] / uses[word], 1))
        for word, count in holders.most_common(WORDS)
    }
    text = json.dumps({"version": 1, "words": table}, separators=(",", ":"))
    (folder / "words.json").write_text(f"{text}\n")
