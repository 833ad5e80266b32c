"""Some multimodal checkpoints keep their chat template where only a processor looks for it."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.text.chat import BLANK, Chat, Message, render

FILE = "chat_template.json"
# Some processors' templates read a message's content only as a list of parts.
_AS_PARTS = (
    "{% set as_parts = namespace(messages=[]) %}{% for each in messages %}"
    "{% set part = {'type': 'text', 'text': each.content} %}"
    "{% set as_parts.messages = as_parts.messages + [dict(each, content=[part])] %}"
    "{% endfor %}{% set messages = as_parts.messages %}"
)


def with_processors_template(tokenizer: Any) -> Any:
    """Give a tokenizer that has no template the one in its checkpoint's `chat_template.json`.

    transformers reads that file only for a processor. The tokenizer that was passed is not changed.
    """
    if tokenizer.chat_template or not (template := _read(tokenizer.name_or_path)):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = template
    with suppress(PrefetchRagError):
        if BLANK in render(tokenizer, Chat([Message("user", BLANK)])):
            return tokenizer
    tokenizer.chat_template = _AS_PARTS + template
    return tokenizer


def _read(source: str) -> str | None:
    try:
        path = source and cached_file(source, FILE)
    except (OSError, ValueError):  # most checkpoints have no such file
        return None
    try:
        return str(json.loads(Path(path).read_bytes())["chat_template"] or "") if path else None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise PrefetchRagError(f"cannot read {FILE} of {source!r}: {describe(error)}") from error
