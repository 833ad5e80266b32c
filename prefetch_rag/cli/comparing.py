"""`prefetch-rag compare` answers questions on an index with stock transformers and with ours."""

from pathlib import Path

from prefetch_rag.chunk import well_formed
from prefetch_rag.cli.llm_options import settings_for
from prefetch_rag.cli.lookup import make_prompt, timed_answer
from prefetch_rag.cli.stock import Stock, describe_setup
from prefetch_rag.config import Decoding, Reuse
from prefetch_rag.corpus.index import Index
from prefetch_rag.engine.facade import Engine
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.reporting.comparison import WARM_UP, Timed, compare, gold_answers
from prefetch_rag.training.prefetch.questions import Question, read_question_file


def compare_on_index(
    folder: Path,
    questions: list[str],
    file: Path | None,
    top_k: int,
    max_new_tokens: int,
    reuse: Reuse,
) -> None:
    listed = [Question(text) for it in questions if (text := well_formed(it).strip())]
    listed += read_question_file(file) if file else []
    if not (asked := [each.text for each in listed]):
        raise PrefetchRagError("there are no questions: give some, or --questions FILE")
    answers = [gold_answers(each.text, each.answers) for each in listed]
    index = Index.open(folder)
    found = {question: index.search(question, top_k) for question in [WARM_UP, *asked]}
    model, decoding = index.manifest.model, Decoding(max_new_tokens=max_new_tokens)
    # A build in the background would slow the stock model.
    engine = Engine(settings_for(index.manifest, folder, {"reuse": reuse, "build_misses": False}))
    stock = Stock(model, engine.device, make_prompt(WARM_UP, found[WARM_UP][:1]))

    def theirs(question: str) -> Timed:
        return stock.answer(make_prompt(question, found[question]), max_new_tokens)

    def ours(question: str) -> Timed:
        return timed_answer(engine, question, found[question], decoding)

    print(compare(theirs, ours, asked, answers))
    print(f"\n{describe_setup(stock, engine)} Retrieval is not timed.")
