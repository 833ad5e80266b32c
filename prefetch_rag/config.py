"""The settings are checked here once, for both integrations and the command line."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator

Reuse = Literal["repair", "exact", "off"]
CodecName = Literal["auto", "transform", "smallest", "int8", "compact", "lossless"]
Calibration = Literal["auto", "fitted"] | Path
DEFAULT_NEED_RATE = 10.0
# Each stop string is compared with the end of the answer at every token.
MAX_STOPS = MAX_STOP_CHARACTERS = 1000
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
]


class PrefetchConfig(BaseModel):
    """This says what is fetched for an answer, beyond the pipeline's own retrieval.

    Setting `mode`, or any field from `need_rate` on, asks for fetches in the middle of every
    answer, and says that the LLM's retriever is the whole way by which text reaches the prompt.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Literal["predictive", "sync", "off"] | None = None
    """`None` acts like `"predictive"`, but only where the pipeline's filters are known to apply."""
    look_ahead: bool | None = None
    """With `False`, this LLM does not ask its `AsyncPrefetchRetriever` to look ahead."""
    max_retrievals: int = Field(default=4, ge=0)
    """An answer makes at most this many fetches, including those for looking ahead."""
    timeout_s: float = Field(default=5.0, gt=0, allow_inf_nan=False)
    """A fetch times out after this long. Changing it moves looking ahead to other threads."""
    eager_tokens: int = Field(default=8, ge=0)
    need_rate: float | None = Field(default=None, gt=0, le=1000)
    """The entropy threshold is set so that this many tokens in 1,000 are needs. `None` is 10."""
    entropy_threshold: float | None = Field(default=None, ge=0)
    """The model needs more text where the next token's entropy is above this many nats."""
    predictor: Literal["auto", "rule"] | Path = Field(default="auto", union_mode="left_to_right")
    """This is a folder that `train` wrote, `"auto"` for the shipped parts, or `"rule"`."""
    # For each of these four, `None` is what training found best.
    fire_threshold: float | None = Field(default=None, ge=0, le=1)
    reuse_threshold: float | None = Field(default=None, ge=0, le=1)
    wait_for_context: bool | None = None
    generate_queries: bool | None = None
    eager_start: bool = False
    """A prompt without chunks starts its answer at once, and they join at token `eager_tokens`."""
    adaptation: Path | None = None
    """Online adaptation keeps what it learns in this file. `None` turns it off."""

    @property
    def looks_ahead(self) -> bool:
        return self.mode != "off" and self.look_ahead is not False and self.max_retrievals > 0

    @property
    def names_the_way(self) -> bool:
        """Say whether the user has asked for fetches mid-answer, through the LLM's retriever."""
        general = {"look_ahead", "max_retrievals", "timeout_s", "eager_tokens"}
        return self.mode != "off" and bool(self.model_dump(exclude_defaults=True, exclude=general))

    @property
    def allows_threads(self) -> bool:
        """Say whether the user has asked for something that calls their code on other threads."""
        return self.names_the_way or "timeout_s" in self.model_dump(exclude_defaults=True)


class Decoding(BaseModel):
    """These settings say how an answer is decoded. A single call may override them."""

    max_new_tokens: int = Field(
        default=256, gt=0, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    do_sample: bool | None = None
    """`None` samples if there is a temperature above 0."""
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    seed: int | None = None
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    stop: Stops | None = None
    stopping_ids: list[int] | None = None
    drafts: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    """These are variables for the chat template. A call's are added to the LLM's."""

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ServerDecoding(Decoding):
    """This adds the decoding settings that only the OpenAI protocol has.

    Clients ask for more than any model could write, so here `max_new_tokens` is lowered to fit.
    """

    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = {}


class Method(BaseModel):
    """These settings say how an answer reuses KV and fetches. A single call may override them."""

    reuse: Reuse = "repair"
    repair_share: float | None = Field(default=None, ge=0, le=1)
    """With `None`, each prompt gets the share that keeps it within the error budget."""
    prefetch: PrefetchConfig = PrefetchConfig()


class Settings(Decoding, Method):
    """This holds every argument of `PredictivePrefetchLLM` but the retriever."""

    # Objects are excluded, because both frameworks serialise an LLM's fields for their callbacks.
    model: Any = Field(exclude=True, repr=False)
    gguf_file: str | None = None
    """This names a GGUF file in the hub repository or folder that `model` names."""
    tokenizer: Any = Field(default=None, exclude=True, repr=False)
    device: Any = Field(default=None, exclude=True)
    dtype: Any = Field(default=None, exclude=True)
    store: str | Path | None = None
    calibration: Calibration = Field(default="auto", union_mode="left_to_right")
    codec: CodecName = "auto"
    """`"auto"` is `"transform"`, but leaves entries of other codecs as they are."""
    build_misses: bool = True
    disk_cap_mb: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    memory_cap_mb: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """`None` follows the model's window and the machine's memory."""
    working_kv_mb: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """`None` is 4096, or on CUDA 60% of the memory that is free once the model is loaded."""
    max_calls: int = Field(default=1000, gt=0)
