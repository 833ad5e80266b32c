"""Settings, checked once and shared by both integrations and the command line."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator

Reuse = Literal["repair", "exact", "off"]
CodecName = Literal["auto", "transform", "smallest", "int8", "compact", "lossless"]
Calibration = Literal["auto", "fitted"] | Path
# Each stop string is compared with the end of the answer at every token.
MAX_STOPS = MAX_STOP_CHARACTERS = 1000
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
]


class PrefetchConfig(BaseModel):
    """When the model looks things up while it writes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Literal["predictive", "sync", "off"] = "predictive"
    need_rate: float = Field(default=10, gt=0, le=1000)
    """θ is calibrated so that this many tokens in 1,000 are needs."""
    entropy_threshold: float | None = Field(default=None, ge=0)
    """Overrides θ: the next-token entropy, in nats, above which the model needs more."""
    max_retrievals: int = Field(default=4, ge=0)
    """The budget of one answer, unused prefetches included."""
    timeout_s: float = Field(default=5.0, gt=0, allow_inf_nan=False)
    """The longest that the loop stands still for one retrieval."""
    predictor: Literal["auto", "rule"] | Path = Field(default="auto", union_mode="left_to_right")
    """A folder of trained parts; the shipped ones where they fit; or the untrained rule."""
    # For each of these four, `None` is what training found best.
    fire_threshold: float | None = Field(default=None, ge=0, le=1)
    reuse_threshold: float | None = Field(default=None, ge=0, le=1)
    wait_for_context: bool | None = None
    generate_queries: bool | None = None
    eager_start: bool = False
    """For a prompt without chunks: retrieve, start writing, and join at token `eager_tokens`."""
    eager_tokens: int = Field(default=8, ge=0)
    adaptation: Path | None = None
    """The file that online adaptation learns into. `None` turns it off."""
    look_ahead: bool | None = None
    """Fetch what the chunks lack before the first token. `None` is on, unless the fetches in the
    middle of an answer have settings of their own."""

    def has_mid_answer_settings(self) -> bool:
        general = {"max_retrievals", "timeout_s", "eager_start", "eager_tokens", "look_ahead"}
        return bool(self.model_dump(exclude_defaults=True, exclude=general))


class Decoding(BaseModel):
    """The settings that a single call may override."""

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
    """A call's are added to the LLM's."""

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ServerDecoding(Decoding):
    """With what the OpenAI protocol has besides."""

    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = {}


class Settings(Decoding):
    """Every argument of `PredictivePrefetchLLM` but the retriever."""

    # Excluded, because both frameworks serialise an LLM's fields for their callbacks.
    model: Any = Field(exclude=True, repr=False)
    gguf_file: str | None = None
    """This names a GGUF file in the hub repository or folder that `model` names."""
    tokenizer: Any = Field(default=None, exclude=True, repr=False)
    device: Any = Field(default=None, exclude=True)
    dtype: Any = Field(default=None, exclude=True)
    store: str | Path | None = None
    reuse: Reuse = "repair"
    repair_share: float | None = Field(default=None, ge=0, le=1)
    """With `None`, each prompt gets the share that keeps it within the error budget."""
    calibration: Calibration = Field(default="auto", union_mode="left_to_right")
    codec: CodecName = "auto"
    """`"auto"` is `"transform"`, but leaves entries of other codecs as they are."""
    build_misses: bool = True
    disk_cap_mb: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    memory_cap_mb: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """`None` follows the model's window and the machine's memory."""
    working_kv_mb: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """`None` is 4096, or on CUDA 70% of the memory that is free once the model is loaded."""
    max_calls: int = Field(default=1000, gt=0)
    prefetch: PrefetchConfig = PrefetchConfig()
