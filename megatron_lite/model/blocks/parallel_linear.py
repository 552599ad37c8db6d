"""Column-parallel and row-parallel linear layers.

A user's block is built from them. Our own blocks' layers become them under tensor parallelism.
"""

from contextvars import ContextVar
from typing import ClassVar

from torch import Tensor, nn

from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.kernels.parallel_linear import column_parallel, row_parallel
from megatron_lite.parallel.split import SplitModule, WholeSequence

# Of the model that is being built: for column-parallel weights, and for row-parallel ones.
INITIAL_STDS: ContextVar[tuple[float, float]] = ContextVar("INITIAL_STDS", default=(0.02, 0.02))


class ParallelLinear(SplitModule, Linear):
    dimension: ClassVar[int]  # of the weight, which the tensor ranks cut

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INITIAL_STDS.get()[self.dimension])
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class ColumnParallelLinear(ParallelLinear):
    """Each tensor rank computes an equal run of the outputs, which are its columns."""

    dimension = 0

    def forward(self, inputs: Tensor) -> Tensor:
        if self.split.tensor.size == 1 or isinstance(self.split, WholeSequence):
            return super().forward(inputs)
        return column_parallel(inputs, self.weight, self.bias, self.split, self.fp8)

    def own_columns(self, values: Tensor) -> Tensor:
        """This rank's run of the last dimension, which has one value for each output or head."""
        ranks = self.split.tensor
        return values.unflatten(-1, (ranks.size, -1)).select(-2, ranks.rank)


class RowParallelLinear(ParallelLinear):
    """Takes each tensor rank's columns, and gives every rank the whole result."""

    dimension = 1

    def forward(self, inputs: Tensor) -> Tensor:
        return row_parallel(inputs, self.weight, self.bias, self.split, self.fp8)
