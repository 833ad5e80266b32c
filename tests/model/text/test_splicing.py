"""A prompt that is tokenised around its stored chunks gets the tokens of the whole text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from prefetch_rag.model.text import prompt
from prefetch_rag.model.text.chat import Message
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.model.text.splicing import Known
from tests.helpers import SMALL_MODEL, ask, rag_prompt
from tests.tiny import ROWS, A, B, tiny_tokenizer


def trained(pre_tokenizer, later=None, **parts):
    """`later` is the pre-tokenizer once it is trained."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizer
    trainer = BpeTrainer(vocab_size=400, special_tokens=["<unk>", "</s>"], show_progress=False)
    backend.train_from_iterator([row["text"] for row in ROWS[:8]], trainer)
    backend.pre_tokenizer = later or pre_tokenizer
    for name, part in parts.items():
        setattr(backend, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def with_stripping_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("and", rstrip=True)])
    return tokenizer


WORDS, WHOLE = pre_tokenizers.Metaspace(), pre_tokenizers.Metaspace(split=False)
SUFFIX = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
TOKENIZERS = {
    "byte-level": (lambda: tiny_tokenizer(adds_bos=True), True),
    "SmolLM2": (lambda: AutoTokenizer.from_pretrained(SMALL_MODEL), True),
    "SentencePiece": (lambda: trained(WORDS, WHOLE, normalizer=normalizers.NFC()), True),
    "tokens of several words": (lambda: trained(WHOLE), False),
    "a prefix for each text": (lambda: trained(WORDS, normalizer=normalizers.Prepend("x")), False),
    "a token behind each text": (lambda: trained(WORDS, post_processor=SUFFIX), False),
    "a token that strips spaces": (with_stripping_token, False),
}
PIECES = ["the", " and", " harbour", "s", " ", "  ", "\n", "\n\n", "'s", " A", "12", ".", " \u00e9"]
PIECES += ["\u0301", "\u6771\u4eac", "\U0001f600", "</s>", "<|im_end|>", " of the"]
texts = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_chunks_leave_the_prompts_tokens_as_they_are(name):
    make, is_spliced = TOKENIZERS[name]
    encoder = PromptEncoder(make(), window=10_000)
    assert encoder._can_splice == is_spliced

    @settings(max_examples=60)
    @given(st.lists(texts, min_size=1, max_size=5), st.booleans())
    def check(parts, is_chat):
        def known(text):
            # They stand anywhere, so they may begin in a word, overlap, or lie inside each other.
            for chunk in filter(None, [*parts, "".join(parts[1:3]), "".join(parts)[3:]]):
                if (at := text.find(chunk)) >= 0:
                    yield Known(at, at + len(chunk), *encoder.encode_text(chunk))

        request = [Message("user", "".join(parts))] if is_chat else "".join(parts)
        assert encoder.encode(request, known=known) == encoder.encode(request)

    check()


def test_chunks_in_memory_are_not_tokenised_again(make_llm, monkeypatch):
    llm, tokenised, encoded = make_llm(max_new_tokens=2), [], prompt._encoded
    llm.prebuild([A, B])
    expected = ask(llm, rag_prompt(A, B))
    monkeypatch.setattr(
        prompt, "_encoded", lambda *given: [tokenised.append(given[1]), encoded(*given)][1]
    )
    text, report = ask(llm, rag_prompt(A, B))
    assert (text, report.prompt_tokens) == (expected[0], expected[1].prompt_tokens)
    assert not any(A[50:70] in each or B[50:70] in each for each in tokenised)
