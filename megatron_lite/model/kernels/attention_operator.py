"""What autograd and the compiler must be told of an attention operator of ours."""

from typing import Any

from torch import Tensor

_TENSORS = 5  # query, key, value, the documents' bounds and the seed; plain settings follow


def register_attention(operator: Any, gradients: Any) -> None:
    """`gradients` takes the output's gradient and then `operator`'s inputs, and returns those of
    the query, the key and the value.
    """

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:_TENSORS])
        ctx.settings = inputs[_TENSORS:]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (*ctx.saved_tensors, *ctx.settings)
        return *gradients(gradient, *inputs), *[None] * (len(inputs) - 3)

    operator.register_autograd(backward, setup_context=save_inputs)
    operator.register_fake(lambda query, *_: query.new_empty(query.shape))
    gradients.register_fake(lambda _, *inputs: [t.new_empty(t.shape) for t in inputs[:3]])
