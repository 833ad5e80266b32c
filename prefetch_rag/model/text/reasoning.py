"""Each family of models has its own marks for the reasoning that comes before an answer."""

from typing import Any, NamedTuple


class ReasoningStyle(NamedTuple):
    opening: str
    closing: str
    answer_opening: str = ""
    headers: tuple[str, ...] = ()
    """These marks are no part of the answer either, wherever they stand."""
    is_expected: bool = True
    """The template or the vocabulary has these marks. If not, a grammar allows no reasoning."""

    def is_open_in(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self.opening.strip())

    def may_follow(self, prompt_end: str) -> bool:
        """Say whether the model may still reason. A template stops that with an empty thought."""
        is_off = prompt_end.rstrip().endswith(self.closing) and not self.answer_opening
        return self.is_expected and not is_off


STYLES = (
    ReasoningStyle(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        (
            "<|channel|>commentary<|message|>",
            "<|end|><|start|>assistant",
            *(f"<|channel|>final <|constrain|>{it}<|message|>" for it in ("json", "JSON")),
        ),
    ),
    ReasoningStyle("<|channel>thought\n", "<channel|>"),
    ReasoningStyle("[THINK]", "[/THINK]"),
    THINK := ReasoningStyle("<think>", "</think>"),
)


def reasoning_style(tokenizer: Any) -> ReasoningStyle:
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for name in ("reasoning_content", "thinking", "reasoning"):
        marks = [fields.get(name, {}).get(side) for side in ("open", "close")]
        if all(isinstance(each, str) for each in marks) and marks[0] != STYLES[0].opening:
            return ReasoningStyle(*marks)
    known = f"{tokenizer.chat_template} {' '.join(tokenizer.get_added_vocab())}"
    for style in STYLES:
        if (style.answer_opening.partition("final")[0] or style.closing) in known:
            return style
    return THINK._replace(is_expected=False)
