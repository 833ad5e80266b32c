"""This module sets the arguments and exit codes. A command, and torch, load only when it runs."""

import math
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.llm_options import DTYPES, checked_prompt, with_llm_options
from prefetch_rag.cli.terminal import escape_what_the_locale_lacks, quiet_libraries, warn
from prefetch_rag.config import Decoding, Reuse, Settings
from prefetch_rag.errors import describe, require_extra

app = typer.Typer(
    help="Faster RAG answers from a local Hugging Face model.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

IndexFolder = Annotated[Path, typer.Option("--index", help="The folder of the index.")]
TopK = Annotated[int, typer.Option(min=1, help="How many chunks to read.")]
MAX_NEW_TOKENS = Decoding().max_new_tokens
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]
Chroma = Annotated[
    str | None, typer.Option(metavar="URL", help="A Chroma server. By default the index's own.")
]
Prompt = Annotated[
    str | None,
    typer.Option(callback=checked_prompt, help="Your own prompt, with {context} and {question}."),
]
ReuseMode = Annotated[Reuse, typer.Option(help="Which stored KV may be used.")]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"prefetch-rag {metadata.version('prefetch-rag')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="A hub id, a folder or a GGUF file.")] = DEFAULT_MODEL,
) -> None:
    """Answer questions about a sample corpus, beside stock transformers."""
    from prefetch_rag.cli.demo import run_demo

    run_demo(model)


@app.command()
def index(
    paths: Annotated[
        list[Path],
        typer.Argument(help="Text, HTML, PDF, Office, EPUB, CSV, JSON(L), notebooks; or folders."),
    ],
    folder: IndexFolder,
    model: Annotated[
        str | None,
        typer.Option(
            help=f"A hub id, folder or GGUF file. By default the index's own, or {DEFAULT_MODEL}."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help=f"{DTYPES}; or auto. By default the index's own.")
    ] = None,
    chroma: Chroma = None,
    store: Annotated[
        str | None, typer.Option(help="A folder or an fsspec URL for the KV, outside the index.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Store the KV on this many Ray workers.")
    ] = None,
    allow_empty: Annotated[
        bool,
        typer.Option("--allow-empty", help="Remove the documents of a folder that is now empty."),
    ] = False,
) -> None:
    """Bring an index up to date with these files, and store their KV."""
    from prefetch_rag.cli.indexing import index_files

    if not index_files(paths, folder, model, dtype, chroma, store, workers, allow_empty):
        raise typer.Exit(1)


@app.command()
@with_llm_options
def ask(
    folder: IndexFolder,
    llm_options: dict[str, Any],
    question: Annotated[
        str | None, typer.Argument(help="Without one, it asks for questions until you leave.")
    ] = None,
    top_k: TopK = 5,
    prompt: Prompt = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    chroma: Chroma = None,
) -> None:
    """Answer a question from an index."""
    from prefetch_rag.cli.asking import ask_index

    if not ask_index(folder, chroma, question, top_k, prompt, llm_options, as_json):
        raise typer.Exit(1)


@app.command()
@with_llm_options
def serve(
    folder: IndexFolder,
    llm_options: dict[str, Any],
    chroma: Chroma = None,
    replicas: Annotated[int, typer.Option(min=1, help="Several need Ray and a Chroma server.")] = 1,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a key in PREFETCH_RAG_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8080,
    top_k: TopK = 5,
    prompt: Prompt = None,
) -> None:
    """Answer from an index over the OpenAI chat protocol."""
    from prefetch_rag.cli.serving import serve_index

    serve_index(folder, chroma, replicas, host, port, top_k, prompt, llm_options)


@app.command()
def compare(
    folder: IndexFolder,
    questions: Annotated[list[str] | None, typer.Argument()] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--questions", help="Text with one on each line, or JSONL of {question, answers}."
        ),
    ] = None,
    top_k: TopK = 5,
    max_new_tokens: MaxNewTokens = MAX_NEW_TOKENS,
    reuse: ReuseMode = "repair",
) -> None:
    """Time your questions against stock transformers, and count the right answers lost and won."""
    from prefetch_rag.cli.comparing import compare_on_index

    compare_on_index(folder, questions or [], file, top_k, max_new_tokens, reuse)


@app.command()
def store(
    path: Annotated[
        Path | None, typer.Argument(help="A store or an index. By default the user's own store.")
    ] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Read and check every entry.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Delete what cannot be used.")] = False,
    max_mb: Annotated[
        float | None, typer.Option(min=0, help="Evict the least recently used down to this size.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show, verify or prune stored KV."""
    from prefetch_rag.cli.upkeep import tend_store

    if not tend_store(path, verify, prune, max_mb, as_json):
        raise typer.Exit(1)


@app.command()
def doctor(
    model: Annotated[str, typer.Option(help="A hub id, a folder or a GGUF file.")] = DEFAULT_MODEL,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the path that a model gets on this machine, and what would make it faster."""
    from prefetch_rag.cli.doctor import examine

    examine(model, as_json)


@app.command()
def calibrate(
    model: Annotated[str, typer.Option(help="A hub id, a folder or a GGUF file.")] = DEFAULT_MODEL,
    corpus: Annotated[
        list[Path] | None,
        typer.Option(help="Your documents, as for `index`. By default the package's own text."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="When to stop.")] = 30,
    out: Annotated[
        Path | None,
        typer.Option(help="A folder for `calibration=`. By default every LLM finds it."),
    ] = None,
) -> None:
    """Learn a codec that about halves a model's store. Run it again to resume."""
    if not 0 < minutes < math.inf:
        raise typer.BadParameter("it must be a number above 0", param_hint="--minutes")
    from prefetch_rag.cli.calibrating import calibrate_on_files

    if not calibrate_on_files(model, corpus or [], minutes, out):
        raise typer.Exit(1)


@app.command()
def train(
    corpus: Annotated[
        list[Path], typer.Option(help="A file or folder, as for `index`. May be repeated.")
    ],
    questions: Annotated[
        list[Path], typer.Option(help="JSONL of {question, gold_ids}. May be repeated.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the trained parts.")],
    model: Annotated[str, typer.Option(help="A hub id, a folder or a GGUF file.")] = DEFAULT_MODEL,
    limit: Annotated[int | None, typer.Option(min=1, help="Use this many questions.")] = None,
    dtype: Annotated[str | None, typer.Option(help=f"{DTYPES}. The parts serve any.")] = None,
) -> None:
    """Train a model's predictor, monitor and query generator. Run it again to resume."""
    require_extra("peft", "train")
    from prefetch_rag.cli.training import train_parts

    if not train_parts(Settings(model=model, dtype=dtype), corpus, questions, out, limit):
        raise typer.Exit(1)


def run() -> NoReturn:
    quiet_libraries()
    escape_what_the_locale_lacks()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except Exception as error:
        is_usage = hasattr(error, "format_message")
        warn(f"error: {error.format_message() if is_usage else describe(error)}")  # type: ignore[attr-defined]
        sys.exit(2 if is_usage else 1)
