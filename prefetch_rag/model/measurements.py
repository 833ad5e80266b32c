"""What is measured when a model loads is kept in the user's cache directory."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
import transformers
from pydantic import TypeAdapter, ValidationError

from prefetch_rag.chunk import content_hash
from prefetch_rag.errors import describe
from prefetch_rag.util.files import cache_dir, write_atomically

logger = logging.getLogger(__name__)

M = TypeVar("M")
FORMAT = 2


def measured_once(kind: type[M], subject: str, measure: Callable[[], M]) -> M:
    name = content_hash(f"{subject} {torch.__version__} {transformers.__version__}")
    path = cache_dir() / f"measured-v{FORMAT}" / f"{kind.__name__.lower()}-{name}.json"
    with suppress(OSError, ValidationError):
        return TypeAdapter(kind).validate_json(path.read_bytes())
    result = measure()
    try:
        write_atomically(path, TypeAdapter(kind).dump_json(result))
    except OSError as error:
        logger.warning("cannot save %s, so the next load measures again: %s", path, describe(error))
    return result
