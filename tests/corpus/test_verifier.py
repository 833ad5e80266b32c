"""The verifier, and the retries that `ask` makes on its word."""

import pytest
from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode

from prefetch_rag import verify
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli.lookup import best_of, look_up
from prefetch_rag.config import Decoding
from prefetch_rag.corpus.chunking import Passage
from tests.seams import script
from tests.tiny import EOS, A, B, C, ids_of, scripted_model, tiny_tokenizer

SOURCE = (
    "Total revenue was $847M, from 1,930 people and nine ships. R&D was 14 percent, said "
    "Zoë Marsh of the Kestrels on 3 May 2024. A share cost $2.50."
)


@pytest.mark.parametrize(
    ("answer", "unsupported"),
    [
        ("Revenue was $847 million, and R&D was 14%.", []),
        ("However, it had 1930 people and 9 ships, at $2.5 a share.", []),
        ("1. In May 2024, Zoe Marsh's Kestrel spoke.\n2. Yes.", []),
        ("Revenue was $10M and R&D was 10%.", ["10M", "10%"]),
        ("It was $84M, or 847%, in 202.", ["84M", "847%", "202"]),
        ("It was said by Zoe Walsh in June.", ["Walsh", "June"]),
        ("It was $847B, or 847 billion, or 847.", ["847B", "847 billion"]),
        ("Paris.", ["Paris"]),
        ("Ada Marsh said so.", ["Ada"]),
    ],
)
def test_figures_and_names_are_checked(answer, unsupported):
    verdict = verify(answer, [SOURCE])
    assert (verdict.supported, verdict.unsupported) == (not unsupported, unsupported)


def test_the_question_and_either_frameworks_sources_count():
    sources = [Document("It cost 12."), NodeWithScore(node=TextNode(text="It sold 34."))]
    assert verify("In Lima, 12 and 34.", sources, question="What about lima?").supported


@pytest.mark.parametrize(
    ("top", "following", "methods", "best"),
    [
        (A, B, ["the top chunks"], 0),
        (B, A, ["the top chunks", "an exact prefill", "the next chunks"], 2),
        (B, C, ["the top chunks", "an exact prefill", "the next chunks"], 0),
    ],
    ids=["supported", "supported by the next", "never supported"],
)
def test_an_unsupported_answer_is_tried_again(make_llm, top, following, methods, best):
    llm, shown = make_llm(scripted_model([*ids_of("$847M"), EOS])), []
    llm.prebuild([A, B, C])
    passages = ([Passage(Chunk.of(text), "", "")] for text in (top, following))
    attempts = list(look_up(llm._engine, "How much?", *passages, Decoding(), shown.append))
    assert [each.method for each in attempts] == methods
    assert [each.report.exact for each in attempts] == [False, True, False][: len(methods)]
    assert best_of(attempts, "How much?") is attempts[best]
    assert "".join(shown).count("$847M") == len(methods)


FORTS = [
    "Fort Caroline stood on the river. It was rebuilt in 1964, as a memorial.",
    "Troops left Fort Duquesne in the autumn. The harvest had failed.",
]
FILM = [
    "Harbour Lights is a film that was directed by Ines Varga.",
    "Ines Maria Varga grew up in Trieste. She painted too.",
    "Otto Brandt grew up in Kiel.",
]


@pytest.mark.parametrize(
    ("sources", "question", "answer", "misplaced"),
    [
        (FORTS, "Which fort was rebuilt in 1964?", "It was Fort Caroline.", []),
        (FORTS, "Which fort was rebuilt in 1964?", "It was Fort Duquesne.", ["Duquesne"]),
        (FORTS, "Which fort was rebuilt in 1964?", "I do not know.", []),
        (FORTS, "", "It was Fort Duquesne.", []),
        (FILM, "Where is the director of the film Harbour Lights from?", "From Trieste.", []),
        (FILM, "Where is the director of the film Harbour Lights from?", "From Kiel.", ["Kiel"]),
    ],
)
def test_a_claim_must_stand_with_the_questions_subject(sources, question, answer, misplaced):
    verdict = verify(answer, sources, question)
    assert (verdict.supported, verdict.misplaced) == (not misplaced, misplaced)
    assert verdict.unsupported == misplaced


def test_a_misplaced_answer_is_tried_on_the_closest_chunk_first(make_llm, components):
    script(components, tiny_tokenizer(), ["Fort Duquesne.", "Fort Caroline."])
    top, question = [Passage(Chunk.of(it), "", "") for it in FORTS[::-1]], "Which was rebuilt?"
    attempts = list(look_up(make_llm()._engine, question, top, top, Decoding(), len))
    assert [each.method for each in attempts] == ["the top chunks", "the closest chunk"]
    assert best_of(attempts, question).passages == top[1:]
