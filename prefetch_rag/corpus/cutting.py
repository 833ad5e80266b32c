"""The cutter splits text into parts that are short enough for an embedder to read whole."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

from prefetch_rag.corpus.outline import Block, blocks, cells

# An unknown word of any length is one token to the embedder, but many to the LLM.
CHUNK_CHARACTERS = 1600
# The splitter takes quadratic time over text that has no spaces, so it gets this much at a time.
WINDOW = 20 * CHUNK_CHARACTERS


@dataclass(frozen=True)
class Cutter:
    count: Callable[[str], int]
    tokens: int
    """The embedder reads at most this many tokens of a text."""

    def size(self, text: str) -> int:
        by_length = math.ceil(len(text) * self.tokens / CHUNK_CHARACTERS)
        return by_length if by_length > self.tokens else max(by_length, self.count(text))

    def parts(self, text: str, room: int) -> list[str]:
        """Cut a text so that each part begins with its headings and its table's header."""
        parts: list[str] = []
        for block in blocks(text):
            whole = _joined(*block.fresh, _header(block) + block.text)
            if parts and self.size(longer := _joined(parts[-1], whole)) <= room:
                parts[-1] = longer
            else:
                parts += self._parts_of(block, room)
        return parts

    def _parts_of(self, block: Block, room: int) -> Iterator[str]:
        headings = block.headings
        while self.size(_joined(*headings)) > room // 3:
            headings = headings[1:]
        lead = _joined(*headings) + "\n\n" * bool(headings)
        # These headings have no text of their own, or are too long to repeat.
        others = _joined(*(each for each in block.fresh if each not in headings))
        if not block.text:
            yield from self.plain_parts(_joined(*block.fresh), room)
            return
        text, header = block.text, _header(block)
        if header and self.size(lead + header) + max(map(self.size, text.split("\n"))) <= room:
            lead += header
        elif header:  # The header is too wide to repeat.
            text = "\n\n".join(_named_cells(block.header, row) for row in text.split("\n"))
        widest = max(map(self.size, text.split("\n"))) if header else room // 2
        if self.size(_joined(others, lead)) + widest > room:
            yield from self.plain_parts(others, room)
            others = ""
        for part in self.plain_parts(text, room - self.size(_joined(others, lead))):
            yield _joined(others, lead + part)
            others = ""

    def plain_parts(self, text: str, room: int) -> list[str]:
        from semantic_text_splitter import TextSplitter

        splitter, start = TextSplitter.from_callback(self.size, max(room, 1)), 0
        parts: list[str] = []
        while start < len(text):
            found, step = splitter.chunk_indices(text[start : start + WINDOW]), WINDOW
            if start + WINDOW < len(text) and found and found[-1][0]:
                step = found.pop()[0]  # The window may have ended within this part.
            parts += (part for _, part in found)
            start += step
        return parts


BY_CHARACTERS = Cutter(len, CHUNK_CHARACTERS)


@cache
def cutter_for(embedder: str) -> Cutter:
    from sentence_transformers import SentenceTransformer  # The import takes seconds.

    model = SentenceTransformer(embedder, device="cpu")
    tokenizer = model.tokenizer.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    room = model.max_seq_length - model.tokenizer.num_special_tokens_to_add()
    return Cutter(lambda text: len(tokenizer.encode(text, add_special_tokens=False)), room)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _header(block: Block) -> str:
    return block.header and f"{block.header}\n|{' --- |' * len(cells(block.header))}\n"


def _named_cells(header: str, row: str) -> str:
    pairs = zip_longest(cells(header), cells(row), fillvalue="")
    return "\n".join(f"{name}: {cell}" if name else cell for name, cell in pairs if cell)
