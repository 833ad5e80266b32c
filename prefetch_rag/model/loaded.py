"""This module makes a model ready to run, with its tokenizer and the names that identify it."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from prefetch_rag.config import Settings
from prefetch_rag.model import loading
from prefetch_rag.model.backends.base import Backend, LoadRequest
from prefetch_rag.model.backends.selection import BACKENDS
from prefetch_rag.model.generation_config import end_tokens
from prefetch_rag.model.positions import context_window
from prefetch_rag.model.runtime import shared_runtime
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.util.heap import trim_heap

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_SELF_CHECK_TEXT = (
    "The ferry left the north pier at 7:45 on 3 May, carrying 212 passengers, four bicycles and "
    "a crate of lemons; it was back, a little late, before dark."
)
_QUANTISED: dict[object, str] = {loading.DTYPES[it]: f" {it}" for it in ("int8", "int4")}


class LoadedModel:
    def __init__(self, settings: Settings, backends: Sequence[type[Backend]] = BACKENDS) -> None:
        dtype = loading.parse_dtype(settings.dtype)
        device = loading.parse_device(settings.device, settings.model)
        is_ours = loading.is_name(settings.model)
        model, tokenizer, identity, self.notes = loading.load_checkpoint(
            settings.model, settings.gguf_file, settings.tokenizer, dtype, device
        )

        self.name = str(settings.model if is_ours else model.name_or_path or type(model).__name__)
        if settings.gguf_file:
            self.name += f"/{settings.gguf_file}"
        self.signature = identity.signature
        self.encoder = PromptEncoder(tokenizer, context_window(model.config))
        sample = self.encoder.encode_text(_SELF_CHECK_TEXT)[0]
        weights = identity.fingerprint + _QUANTISED.get(dtype, "")
        request = LoadRequest(loading.text_model(model), weights, device, dtype, sample)
        self.runtime = shared_runtime(request, is_ours, backends)
        trim_heap()
        self.check_weights = loading.watch_weights([] if is_ours else model.parameters())
        self.generation_config = copy.deepcopy(model.generation_config)
        self.end_tokens = end_tokens(self.generation_config, tokenizer)
        self.generation_config.eos_token_id = sorted(self.end_tokens) or None

    @cached_property
    def grammar_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(self.encoder.backend.to_str(), eos_token=sorted(self.end_tokens))
