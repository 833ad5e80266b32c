"""Time us, Ollama and llama.cpp on one GGUF file, and score our answers.

python -m benchmarks.peers DATA FILE --out FOLDER --timed 40 --scored 20

`ollama` and `llama-server` must be on the PATH. A run adds to what the folder holds, so repeat it
to resume, with higher counts to add prompts, or with another file to get both in one table.
A file's first run also times its first start, so `PREFETCH_RAG_CACHE` must not know the file yet.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.data import Split
from benchmarks.output import run
from benchmarks.peers.arms import PEERS
from benchmarks.peers.measuring import Track
from benchmarks.peers.results import Race, Results, Scored, Start
from benchmarks.peers.summary import draw, print_tables
from benchmarks.workloads.arm import ScoringArm
from benchmarks.workloads.judging import References, judge
from benchmarks.workloads.prompts import WORKLOADS, Group, Messages, Prompt
from prefetch_rag.util.progress import progress

WORKLOAD_NAMES = ("passages", "articles")
WARM_UP = [{"role": "user", "content": "Say yes, and nothing else."}]

Numbered = tuple[str, int, Group]


@dataclass(frozen=True)
class SteeredPrompt(Prompt):
    system: str

    def messages(self) -> Messages:
        return _steered(super().messages(), self.system)


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds the question sets.")],
    file: Annotated[Path, typer.Argument(help="The GGUF file.", exists=True, dir_okay=False)],
    out: Annotated[Path, typer.Option(help="It gets the results, the plot and our store.")],
    timed: Annotated[int, typer.Option(min=0, help="Time one prompt of so many groups.")] = 40,
    scored: Annotated[int, typer.Option(min=0, help="Score all prompts of so many groups.")] = 20,
    peer: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(PEERS)}.")] = None,
    system: Annotated[str, typer.Option(help="It ends every system message.")] = "",
    quick: Annotated[
        bool, typer.Option(help="Score no group that has the question first.")
    ] = False,
    split: Split = "test",
) -> None:
    if unknown := set(peer or []) - set(PEERS):
        raise typer.BadParameter(f"there is no peer {unknown.pop()!r}")
    out.mkdir(parents=True, exist_ok=True)
    results, store = Results(out / "peers.jsonl"), out / "kv"
    groups = list(islice(_groups(data, split, system), max(timed, scored, 1)))

    def missing(kind: type[Race | Scored], count: int) -> list[Numbered]:
        done = {(it.workload, it.number) for it in results.of(kind).get(file.name, [])}
        return [it for it in groups[:count] if it[:2] not in done]

    is_new = file.name not in results.of(Start)
    if is_new or missing(Race, timed):
        track = Track(file, store)
        if is_new:
            results.add(track.start(groups[0][2].prompts[0]))
        if races := missing(Race, timed):
            with ExitStack() as stack, progress("Timing", len(races)) as advance:
                track.open_peers(peer or list(PEERS), stack, _steered(WARM_UP, system))
                for workload, number, group in races:
                    results.add(track.race(workload, number, group.prompts[0]))
                    advance()
    unscored = missing(Scored, scored)
    if quick:  # prompts that open with their question share no prefill, and take thrice as long
        unscored = [it for it in unscored if it[2].prompts[0].template != "question first"]
    if unscored:
        ours, references = ScoringArm(str(file), store=store), References(str(file))
        with progress("Scoring", len(unscored)) as advance:
            for workload, number, group in unscored:
                judged = list(judge(group, ours, references))
                results.add(Scored(file=file.name, workload=workload, number=number, judged=judged))
                advance()
    print_tables(results)
    if races_by_file := results.of(Race):
        draw(races_by_file, out / "peers.png")


def _groups(data: Path, split: Split, system: str) -> Iterator[Numbered]:
    """Yield the groups of the two workloads in turn."""
    sources = [WORKLOADS[name].groups(data, split) for name in WORKLOAD_NAMES]
    for number, groups in enumerate(zip(*sources, strict=False)):
        for name, group in zip(WORKLOAD_NAMES, groups, strict=True):
            prompts: list[Prompt] = [
                SteeredPrompt(**vars(it), system=system) for it in group.prompts
            ]
            yield name, number, Group(prompts)


def _steered(messages: Messages, system: str) -> Messages:
    if not system:
        return messages
    own = [it["content"] for it in messages if it["role"] == "system"]
    others = [it for it in messages if it["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join([*own, system])}, *others]


if __name__ == "__main__":
    run(main)
