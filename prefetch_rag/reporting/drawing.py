"""A report is drawn as HTML that has no script and loads nothing from elsewhere."""

import html
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, groupby
from textwrap import shorten
from typing import Any

from prefetch_rag.reporting.trace import Origin, Token, Trace
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.words import WORD, stem, stems

Fields = dict[str, Any]

TINTS = {Origin.REUSED: "#cdebd3", Origin.REPAIRED: "#ffdf9e", Origin.COMPUTED: "#e3e5ea"}
BLUE, RED, PURPLE, GREEN, GREY = "#6b9bd1", "#c9372c", "#7a3fb8", "#1f845a", "#626f86"
# These are in pixels: the margin, a token's column, the two plots, a fetch's lane, and the tokens'
# text.
LEFT, COLUMN, PLOT, LANE, WORDS = 104, 15, 56, 30, 84
GAP = 14


def as_page(body: str) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<title>prefetch-rag report</title>\n{body}\n'


def draw(report: Fields, trace: Trace) -> str:
    parts = [f"<p>{_summary(report)}</p>"]
    if trace.tokens:
        parts += ["<b>The answer</b>", _timeline(report, trace)]
    if trace.origins:
        parts += _prompt(trace)
    remarks = [f"Miss: {it['id']}: {it['reason']}" for it in report["chunks"] if not it["hit"]]
    remarks += [f"Note: {note}" for note in report["notes"]]
    parts += [f"<p>{_text(remark)}</p>" for remark in remarks]
    style = "font:14px/1.5 sans-serif;color:#172b4d;background:#fff;padding:4px 14px 14px"
    # Without these classes, a notebook reads what stands between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def _text(text: str) -> str:
    return html.escape(printable(text))


def _summary(report: Fields) -> str:
    first = "no token" if report["ttft_s"] is None else f"first token {report['ttft_s']:.2f} s"
    hits = sum(each["hit"] for each in report["chunks"])
    return (
        f"<b>{report['output_tokens']} tokens in {report['total_s']:.2f} s</b>: {first}, "
        f"{report['retrieval_wait_s']:.2f} s waiting for retrieval, {report['drafted_tokens']} "
        f"drafted. {hits} of {len(report['chunks'])} chunks were hits."
    )


def _prompt(trace: Trace) -> list[str]:
    spans, start = [], 0
    for origin, run in groupby(zip(trace.origins, trace.ends, strict=True), lambda pair: pair[0]):
        *_, (_, stop) = run
        spans.append(_tinted(origin, _text(trace.prompt[start:stop])))
        start = stop
    key = " ".join(_tinted(it, f" {trace.origins.count(it)} {it} ") for it in Origin)
    style = "white-space:pre-wrap;overflow-wrap:anywhere;font:12px/1.6 monospace;margin-top:6px"
    return [
        f"<div><b>The prompt's tokens</b> {key}</div>",
        f'<div style="{style}">{"".join(spans)}</div>',
    ]


def _tinted(origin: Origin, markup: str) -> str:
    return f'<span title="{origin}" style="background:{TINTS[origin]}">{markup}</span>'


def _x(index: float) -> float:
    return LEFT + COLUMN * (index + 0.5)


def _label(x: float, y: float, text: str, colour: str = GREY, more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" fill="{colour}" {more}>{_text(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, more: str = "") -> str:
    return f'<line x1="{x1:g}" y1="{y1:g}" x2="{x2:g}" y2="{y2:g}" stroke="{colour}" {more}/>'


def _from_joins(trace: Trace) -> set[int]:
    """Return the tokens of those words of the answer that only a chunk which had joined holds."""
    ends, found = list(accumulate(len(token.text) for token in trace.tokens)), set[int]()
    known = set(stems(trace.prompt))
    new = [(join.token, set(stems(join.text)) - known) for join in trace.joins]
    for word in WORD.finditer("".join(token.text for token in trace.tokens)):
        first, last = bisect_right(ends, word.start()), bisect_left(ends, word.end())
        if any(at <= first and stem(word[0]) in words for at, words in new):
            found.update(range(first, last + 1))
    return found


def _timeline(report: Fields, trace: Trace) -> str:
    tokens, changed = trace.tokens, _from_joins(trace) if trace.joins else set()
    shapes, y = list(_entropies(report, tokens, GAP + PLOT)), GAP + PLOT + 6
    shapes.append(_label(0, y + 14, "Token"))
    for index, token in enumerate(tokens):
        turn = f'transform="rotate(90 {_x(index) - 4:g} {y})"'
        shown = token.text.replace("\n", "\u21b5").strip()[:12]
        colour, weight = (GREEN, 'font-weight="bold"') if index in changed else ("#172b4d", "")
        shapes.append(_label(_x(index) - 4, y, shown, colour, f"{turn} {weight}"))
    y += WORDS
    if any(token.need is not None for token in tokens):
        shapes += _needs(tokens, y := y + PLOT)
    for retrieval in report["retrievals"]:
        shapes += _fetch(retrieval, trace, y := y + LANE)
    width = max(_x(len(tokens)) + 60, 620)
    return (
        f'<div style="overflow-x:auto"><svg role="img" aria-label="Timeline of the answer" '
        f'width="{width:g}" height="{y + GAP}" style="max-width:none" font-size="12">'
        f"{''.join(shapes)}</svg></div>"
    )


def _entropies(report: Fields, tokens: list[Token], floor: int) -> Iterator[str]:
    theta = report["entropy_threshold"]
    scale = PLOT / max(1, theta or 0, *(token.entropy for token in tokens))
    yield _label(0, floor - 4, "Entropy")
    yield _line(LEFT, floor, _x(len(tokens) - 0.5), floor, GREY)
    for index, token in enumerate(tokens):
        height = scale * token.entropy
        yield (
            f'<rect x="{_x(index) - 5:g}" y="{floor - height:.1f}" width="10" '
            f'height="{height:.1f}" fill="{RED if index in report["needs"] else BLUE}">'
            f"<title>Token {index}: {token.entropy:.2f} nats, at {token.at_s:.2f} s</title></rect>"
        )
    if theta is not None:
        y = floor - scale * theta
        yield _line(LEFT, y, _x(len(tokens) - 0.5), y, RED, 'stroke-dasharray="4"')
        yield _label(_x(len(tokens)), y + 4, f"\u03b8 {theta:.2f}", RED)


def _needs(tokens: list[Token], floor: int) -> Iterator[str]:
    yield _label(0, floor - 4, "Predicted need")
    for chance in (0, 1):
        y = floor - PLOT * chance
        yield _line(LEFT, y, _x(len(tokens) - 0.5), y, TINTS[Origin.COMPUTED])
        yield _label(_x(len(tokens)), y + 4, str(chance))
    points = (
        f"{_x(index):g},{floor - PLOT * token.need:.1f}"
        for index, token in enumerate(tokens)
        if token.need is not None
    )
    yield f'<polyline points="{" ".join(points)}" fill="none" stroke="{PURPLE}" stroke-width="2"/>'


def _fetch(retrieval: Fields, trace: Trace, y: int) -> Iterator[str]:
    tokens = trace.tokens
    fired, needed, last = retrieval["fired_at"], retrieval["needed_at"], len(tokens) - 1
    times, arrived = [token.at_s for token in tokens], last
    if retrieval["duration_s"] is not None:
        arrived = bisect_left(times, times[min(fired, last)] + retrieval["duration_s"])
    arrived = min(arrived, last if needed is None else needed)
    yield _label(0, y + 4, "Fetch")
    yield f"<g><title>{_text(retrieval['query'])}</title>"
    yield _line(_x(fired - 0.4), y, _x(max(arrived, fired) + 0.4), y, GREEN, 'stroke-width="7"')
    if needed is not None:
        yield _line(_x(fired), y, _x(needed), y, GREEN, 'stroke-dasharray="2"')
        yield f'<circle cx="{_x(needed):g}" cy="{y}" r="5" fill="{RED}"/>'
    anchor = 'text-anchor="end"' if _x(fired) > 420 else ""
    outcome = _outcome(retrieval, [id for it in trace.joins if it.token == needed for id in it.ids])
    yield _label(_x(fired + (0.4 if anchor else -0.4)), y - 8, outcome, GREY, anchor)
    yield "</g>"


def _outcome(retrieval: Fields, ids: list[str]) -> str:
    if retrieval["error"]:
        return f"failed: {retrieval['error'][:40]}"
    if retrieval["needed_at"] is None:
        return "not needed"
    join_ms = 1000 * retrieval["join_s"]
    joined = (
        f"{shorten(', '.join(ids), 48, placeholder='...')} joined in {join_ms:.0f} ms"
        if join_ms
        else "nothing joined"
    )
    return f"waited {1000 * retrieval['wait_s']:.0f} ms, {joined}"
