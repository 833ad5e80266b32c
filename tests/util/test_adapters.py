"""Our adapters around cachetools and the tokenizer's stream decoder."""

import pytest
from tokenizers import Tokenizer, decoders, models

from prefetch_rag.model.text.stream import Detokenizer
from prefetch_rag.util.lru import Lru

WORD = 256


def test_the_least_recently_used_make_room_and_are_named():
    cache = Lru(4)
    assert [cache.put(key, key.upper()) for key in "abc"] == [[], [], []]
    assert (cache.get("a"), cache.get("z")) == ("A", None)
    assert cache.items() == [("b", "B"), ("c", "C"), ("a", "A")]
    assert cache.put("d", "D", size=3) == ["b", "c"]
    assert cache.put("a", "too large", size=5) == []
    assert cache.items() == [("d", "D")]


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ([WORD, *"\n🙂".encode(), WORD], "a\n🙂 a"),
        ([WORD, *"é".encode(), 0xC3, WORD, WORD], "aé\ufffd a a"),
        ([WORD, 0xF0, 0x9F], "a"),
    ],
    ids=["whole", "broken", "cut"],
)
def test_a_broken_character_spoils_no_other_text(tokens, text):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": WORD}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    stream = Detokenizer(tokenizer)
    assert "".join(map(stream.push, tokens)) + stream.finish() == text
