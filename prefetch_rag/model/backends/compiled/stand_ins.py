"""These modules stand in for a transformers model's own, where torch does not hold the weights."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from prefetch_rag.model.backends.compiled.binding import Format, Kernels, Matrix
from prefetch_rag.model.backends.compiled.panels import panel_bytes


class KernelLinear(nn.Module):
    """This linear layer runs on the kernels. It never changes, so copies of a model share it."""

    def __init__(self, matrix: Matrix, kernels: Kernels) -> None:
        super().__init__()
        self.out_features, self.in_features = matrix.outputs, matrix.inputs
        self.matrix = matrix
        self._kernels = kernels

    @property
    def weight(self) -> Tensor:
        """Return the weights, which some models ask for a device or dtype. Quantised ones raise."""
        if self.matrix.format >= Format.INT8:
            raise AttributeError("weight")
        weights: Tensor = self.matrix.held["weights"]
        return weights

    def __deepcopy__(self, _: object) -> Self:
        return self

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, self.in_features).float().contiguous()
        out = self._kernels.multiply(self.matrix, rows)
        return out.view(*hidden.shape[:-1], self.out_features).to(hidden.dtype)

    def part(self, outputs: slice) -> Matrix:
        """Return some of the outputs. In a quantised format, they must begin with a panel."""
        start, stop, _ = outputs.indices(self.out_features)
        held, format = self.matrix.held, Format(self.matrix.format)
        skipped = start if format < Format.INT8 else panel_bytes(start, self.in_features, format)
        own = {
            name: held[name][start:] for name in ("scales", "bias") if held.get(name) is not None
        }
        return Matrix(
            **held | own | {"weights": held["weights"][skipped:], "outputs": stop - start}
        )


class LookedUpEmbedding(nn.Module):
    """These embeddings are fetched for each token, from wherever `rows` keeps them."""

    def __init__(self, rows: Callable[[list[int]], Tensor]) -> None:
        super().__init__()
        self._rows = rows

    def forward(self, ids: Tensor) -> Tensor:
        return self._rows(ids.flatten().tolist()).view(*ids.shape, -1)
