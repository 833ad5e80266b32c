"""This codec turns each head's keys or values into a fitted basis, rounds and entropy-codes them.

The basis is scaled so that an error of one step costs the answer the same in every component, so
one step size gives each the bits that it earns. Text unlike the fit's takes more bytes.
"""

from dataclasses import dataclass

import numpy as np
import torch
import zstandard
from torch import Tensor

from prefetch_rag.store.codecs.base import Codec, Tensors
from prefetch_rag.store.tensor_file import MissError, TensorFile

# An error in a chunk's mean is shared by all its tokens, so attention does not average it away.
MEAN_STEP = 0.25
# A component whose variance in a chunk is below this many squared steps keeps only its mean.
MIN_VARIANCE = 0.12
_INT8, _INT16 = 127, 32767


@dataclass(frozen=True)
class TransformCodec(Codec):
    step_name: str
    """This names the one of the transform's steps that the codec uses."""
    needs_transform = True

    def encode(self, kv: Tensor, transform: TensorFile | None) -> Tensors:
        assert transform
        # On CUDA, only the entropy coding is left to the host.
        kv, tokens = kv if kv.is_cuda else kv.cpu(), kv.shape[3]
        fit = {
            name: transform.tensors[name].to(kv.device) for name in ("analysis", "centre", "order")
        }
        step = transform.tensors[self.step_name]
        values = (fit["analysis"] @ kv.mT).flatten(0, 3)
        centre = fit["centre"].flatten()
        means = ((values.mean(1) - centre) / (MEAN_STEP * step)).round().clamp(-_INT16, _INT16)
        values -= (centre + MEAN_STEP * step * means)[:, None]
        # A gain multiplies the step where the codes would not fit a byte. It is 0 for a component
        # that gets no codes.
        peaks = torch.maximum(values.amax(1), -values.amin(1))
        gains = (peaks / (_INT8 * step)).ceil().clamp_max(_INT16)
        gains *= values.norm(dim=1) > step * (MIN_VARIANCE * tokens) ** 0.5
        codes = values.div_(step * gains.clamp_min(1)[:, None]).round_().clamp_(-_INT8, _INT8)
        kept = fit["order"][gains[fit["order"]] > 0]
        sides = torch.stack([means, gains])[:, fit["order"]].short().contiguous()
        return {
            "codes": _compress(codes.to(torch.int8).index_select(0, kept)),
            "sides": _compress(_by_byte(sides)),
            "step": step.clone(),
            "tokens": torch.tensor(tokens),
        }

    def unpack(self, stored: Tensors, transform: TensorFile | None) -> Tensors:
        # This uses numpy, because torch would start a second pool of threads beside the model's.
        assert transform
        centre, order = (transform.tensors[name].numpy() for name in ("centre", "order"))
        step, tokens = np.float32(stored["step"]), int(stored["tokens"])
        sides = np.empty((2, len(order)), np.float32)
        sides[:, order] = _from_bytes(_decompress(stored["sides"], 4 * len(order)))
        kept = order[sides[1, order] > 0]
        rows = _decompress(stored["codes"], len(kept) * tokens).view(np.int8)
        codes = np.zeros((len(order), tokens), np.int8)
        codes[kept] = rows.reshape(len(kept), tokens)
        means, gains = sides.reshape(2, *centre.shape) * step
        return {
            "codes": torch.from_numpy(codes.reshape(*centre.shape, tokens)),
            "steps": torch.from_numpy(gains),
            "means": torch.from_numpy(centre + np.float32(MEAN_STEP) * means),
            "basis": transform.tensors["basis"],
        }

    def decode(self, tensors: Tensors, rows: slice) -> Tensor:
        means, steps = tensors["means"][..., None], tensors["steps"][..., None]
        return (
            torch.addcmul(means, tensors["codes"][..., rows], steps).mT @ tensors["basis"].float()
        )


def for_encoding(transform: TensorFile) -> TensorFile:
    """Return a transform with the inverse of its basis, which is not stored."""
    analysis = torch.linalg.inv(transform.tensors["basis"].double().mT).float()
    return TensorFile(transform.tensors | {"analysis": analysis}, transform.metadata)


def _by_byte(sides: Tensor) -> Tensor:
    """Move each 16-bit value's sign to its lowest bit, and put all the low bytes first."""
    folded = (sides.int() << 1) ^ (sides.int() >> 31)
    return torch.stack([folded & 255, folded >> 8]).to(torch.uint8)


def _from_bytes(data: np.ndarray) -> np.ndarray:
    low, high = data.reshape(2, 2, -1).astype(np.int32)
    folded = low | high << 8
    values: np.ndarray = (folded >> 1) ^ -(folded & 1)
    return values


def _compress(values: Tensor) -> Tensor:
    # Matches would only be chance, so this leaves the work to the Huffman tables. Each serves a
    # block, and that is why components are written in the order of their variance.
    settings = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
    data = zstandard.ZstdCompressor(compression_params=settings).compress(
        values.cpu().numpy().tobytes()
    )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _decompress(data: Tensor, size: int) -> np.ndarray:
    try:
        if zstandard.frame_content_size(frame := data.numpy().data) == size:
            return np.frombuffer(zstandard.decompress(frame), np.uint8)
    except zstandard.ZstdError as error:
        raise MissError("its file is damaged") from error
    raise MissError("its codes do not fit the transform that it names")
