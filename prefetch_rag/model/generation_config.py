"""This module applies a model's generation config through transformers' own logits processors."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import transformers

from prefetch_rag.config import Decoding

Processor = Callable[[Any, Any], Any]

GENERATE_TOP_K = 50
NOT_APPLIED = "not applied from the model's generation config"
# These fields change what `generate` writes, but do nothing here. Each maps to the value that turns
# it off.
_UNSUPPORTED = dict.fromkeys(
    ("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1
) | dict.fromkeys(
    (
        "penalty_alpha",
        "dola_layers",
        "encoder_no_repeat_ngram_size",
        "forced_bos_token_id",
        "watermarking_config",
        "max_time",
        "token_healing",
        "stop_strings",
        "top_h",
        "constraints",
        "force_words_ids",
    ),
    0,
)


def unsupported_note(config: Any, decoding: Decoding) -> str | None:
    names = [
        it for it, off in _UNSUPPORTED.items() if getattr(config, it, None) not in (None, off, [])
    ]
    if config.do_sample and decoding.do_sample is None and decoding.temperature is None:
        names.append("do_sample (answers are greedy unless you pass it too)")
    return f"{NOT_APPLIED}: {', '.join(names)}" if names else None


class OnAnswer(NamedTuple):
    """This processor sees the answer alone, since chunks that join make the prompt longer."""

    processor: Processor


def penalties(config: Any, decoding: Decoding, device: Any) -> Iterator[Processor]:
    if config.sequence_bias:
        yield transformers.SequenceBiasLogitsProcessor(config.sequence_bias)
    if (penalty := decoding.repetition_penalty or config.repetition_penalty or 1) != 1:
        yield transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
    if config.no_repeat_ngram_size:
        yield transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size)
    if config.bad_words_ids:
        yield transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, config.eos_token_id)
    if config.suppress_tokens:
        yield transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, device)


def length_rules(config: Any, decoding: Decoding, device: Any) -> Iterator[Processor | OnAnswer]:
    """Yield the rules for how an answer may begin and end. A grammar takes their place."""
    if (ends := config.eos_token_id) is not None:
        if config.min_new_tokens:
            yield OnAnswer(
                transformers.MinNewTokensLengthLogitsProcessor(
                    0, config.min_new_tokens, ends, device
                )
            )
        elif config.min_length:
            yield transformers.MinLengthLogitsProcessor(config.min_length, ends, device)
        if decay := config.exponential_decay_length_penalty:
            yield OnAnswer(transformers.ExponentialDecayLengthPenalty(decay, ends, 0))
    if (forced := config.forced_eos_token_id) is not None:
        yield OnAnswer(
            transformers.ForcedEOSTokenLogitsProcessor(decoding.max_new_tokens, forced, device)
        )
    if config.begin_suppress_tokens:
        yield OnAnswer(
            transformers.SuppressTokensAtBeginLogitsProcessor(
                config.begin_suppress_tokens, 0, device
            )
        )


def warpers(config: Any, decoding: Decoding) -> Iterator[Processor]:
    """Yield what sampling applies after the temperature. None of it reads the text."""
    if top_k := next(k for k in (decoding.top_k, config.top_k, GENERATE_TOP_K) if k is not None):
        yield transformers.TopKLogitsWarper(top_k)
    if top_p := decoding.top_p or config.top_p:
        yield transformers.TopPLogitsWarper(top_p)
    for value, warper in (
        (config.min_p, transformers.MinPLogitsWarper),
        (config.typical_p != 1 and config.typical_p, transformers.TypicalLogitsWarper),
        (config.epsilon_cutoff, transformers.EpsilonLogitsWarper),
        (config.eta_cutoff, transformers.EtaLogitsWarper),
    ):
        if value:
            yield warper(value)


def end_tokens(config: Any, tokenizer: Any) -> frozenset[int]:
    ends = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    found = frozenset([ends] if isinstance(ends, int) else ends or [])
    # A fine-tune often keeps its base model's config, and ends its turns with another token.
    template, own = str(tokenizer.chat_template), tokenizer.eos_token
    if own and (own in template or "eos_token" in template):
        return found | {tokenizer.eos_token_id}
    return found
