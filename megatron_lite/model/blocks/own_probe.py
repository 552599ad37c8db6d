"""Running a user's block on a few tokens, to learn its costs and the layouts that suit it."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.config.layout import divisors
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.own import OwnAttention, OwnBlock, explained, own_block, refusal
from megatron_lite.model.blocks.own_tensors import (
    attributes_of,
    cut_dimensions,
    own_tensors,
    seeded_block,
)
from megatron_lite.model.blocks.parallel_linear import ParallelLinear
from megatron_lite.model.kernels.rope import rotation_at
from megatron_lite.model.micro_batch import Documents
from megatron_lite.model.probing import is_close, seeded_on_cpu, sketch
from megatron_lite.model.spec import TensorSpec
from megatron_lite.parallel.collectives import Ranks
from megatron_lite.parallel.split import WholeSequence

LENGTH, MOST_TENSOR_RANKS = 16, 64


class Growth(NamedTuple):
    """A token's cost in a row of n tokens is `fixed + n * by_length`."""

    fixed: float
    by_length: float


class Findings(NamedTuple):
    flops: Growth
    kept_values: Growth  # that wait for the backward pass
    crosses_documents: bool
    changes_products: bool  # in place, which selective recomputation cannot take
    fault_in_16_bits: str | None
    tensor_faults: dict[int, str]  # by the number of tensor ranks that it is wrong on
    fingerprint: list[float]


@dataclass(frozen=True)
class Described:
    """A block of one layer. It equals those of other layers that are built alike."""

    config: ModelConfig
    option: str
    build: str
    layer: int = field(compare=False)
    tensors: dict[str, TensorSpec] = field(compare=False)
    is_split: bool = field(compare=False)


def describe(config: ModelConfig, option: str, layer: int) -> Described | None:
    with torch.device("meta"):
        if (block := own_block(config, option, layer)) is None:
            return None
    tensors = own_tensors(block, config, option, layer)
    build = repr([_settings(block), [(key, spec.shape) for key, spec in tensors.items()]])
    return Described(config, option, build, layer, tensors, block.is_split)


def _settings(block: OwnBlock) -> str:
    return repr([(id(type(module)), attributes_of(module)) for module in block.modules()])


@functools.lru_cache(maxsize=1024)
def probe(described: Described) -> Findings:
    """Refuses a block whose result would depend on how the batch is cut."""
    config, option = described.config, described.option
    # Weights of a size at which every part of the block shows in its output.
    lively = replace(config, init_method_std=config.hidden_size**-0.5)
    block = seeded_block(lively, option, described.layer, 0).eval()
    given = "(hidden, context)" if isinstance(block, OwnAttention) else "(hidden)"
    advice = f"Its forward must take {given}, run on a CPU, and return one tensor."
    with seeded_on_cpu(1), torch.enable_grad(), explained(config, option, advice):
        length = max(2, min(LENGTH, config.max_position_embeddings or LENGTH))
        rows, half = torch.randn(2, length, config.hidden_size), length // 2
        for parameter in (p.data for p in block.parameters() if p.min() == p.max()):
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
        if fault := next(_faults(block, config, rows), None):
            raise refusal(config, option, fault)
        crosses = any(_crosses_documents(block.train(mode), config, rows) for mode in (True, False))
        output, *costs = _measured(block.eval(), config, rows)
        _, *short_costs = _measured(block, config, rows[:, :half])
        sizes = [n for n in divisors(config.num_attention_heads) if 1 < n <= MOST_TENSOR_RANKS]
        faults = {n: _tensor_fault(block, config, rows, n) for n in sizes if block.is_split}
        changes = _changes_products(block, config, rows)
        in_16_bits = _fault_in_16_bits(block, config, rows)

    def growth(long: float, short: float) -> Growth:
        by_length = max(0.0, (long - short) / (length - half))
        return Growth(max(0.0, long - length * by_length), by_length)

    flops, kept = map(growth, costs, short_costs)
    by_size = {size: fault for size, fault in faults.items() if fault}
    return Findings(flops, kept, crosses, changes, in_16_bits, by_size, sketch(output))


def _faults(block: OwnBlock, config: ModelConfig, rows: Tensor) -> Iterator[str]:
    """Those that no run could take."""
    run, half = functools.partial(_run, block, config), rows.shape[1] // 2
    settings, buffers = _settings(block), [buffer.clone() for buffer in block.buffers()]
    output, is_attention = run(rows), isinstance(block, OwnAttention)
    if output.shape != rows.shape:
        yield f"it turns {[*rows.shape]} into {[*output.shape]}, and must keep a shape."
    if not output.isfinite().all():
        yield "its output for random inputs is not finite."

    other_rows = "a row's output depends on the other rows, or on earlier calls."
    other_tokens = "a token's output depends on other tokens, as only attention's may."
    parts: list[tuple[Any, str]] = [(slice(1, 2), other_rows)]
    if is_attention:
        later = "a token's output depends on later tokens. Mask with context.visible()."
        parts.append(((slice(None), slice(half)), later))
    else:
        parts += [((slice(None), part), other_tokens) for part in (slice(half), slice(half, None))]
    yield from (fault for part, fault in parts if not is_close(run(rows[part]), output[part]))

    # In training the rest is replaced and not left out, so that dropout draws the same masks.
    with torch.no_grad():
        _call(block.train(), config, given := rows.clone(), None)
    if not torch.equal(given, rows):
        yield "it changes its input in place, which is a copy under some layouts."
    if not all(map(torch.equal, buffers, block.buffers())):
        yield "it changes a buffer, which each rank would do in its own way."
    if _settings(block) != settings:
        yield "it changes an attribute, which a resume would lose and recomputation would repeat."
    output = run(rows)
    for part, fault in parts:
        others = torch.randn_like(rows)
        others[part] = rows[part]
        if not is_close(run(others)[part], output[part]):
            yield f"in training, {fault}"


def _fault_in_16_bits(block: OwnBlock, config: ModelConfig, rows: Tensor) -> str | None:
    """It leaves the block in bf16."""
    for parameter in block.parameters():
        parameter.data = parameter.data.bfloat16()
    try:
        _run(block, config, rows[:1, :2].bfloat16())
    except RuntimeError as error:
        return str(error)
    return None


def _call(
    block: OwnBlock, config: ModelConfig, rows: Tensor, documents: Documents | None
) -> Tensor:
    if not isinstance(block, OwnAttention):
        return block(rows)
    rotation = rotation_at(config, torch.arange(rows.shape[1])[None])
    return block(rows, rotation if config.use_rotary_position_embeddings else None, documents)


@torch.no_grad()
def _run(
    block: OwnBlock, config: ModelConfig, rows: Tensor, documents: Documents | None = None
) -> Tensor:
    with seeded_on_cpu(2):
        return _call(block, config, rows.clone(), documents)


def _measured(block: OwnBlock, config: ModelConfig, rows: Tensor) -> tuple[Tensor, float, float]:
    """The output, and a token's FLOPs and kept values."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)

    def attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])  # Half are masked.

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counter = FlopCounterMode(display=False, custom_mapping={kernel: attention_flops})
    with counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = _call(block, config, rows.clone().requires_grad_().clone(), None)
    for weight in itertools.chain(block.parameters(), block.buffers()):
        kept.pop(weight.untyped_storage().data_ptr(), None)
    values, tokens = sum(t.untyped_storage().nbytes() for t in kept.values()) / 4, rows[..., 0]
    return output.detach(), counter.get_total_flops() / tokens.numel(), values / tokens.numel()


def _crosses_documents(block: OwnBlock, config: ModelConfig, rows: Tensor) -> bool:
    """Whether a second document's output depends on the first."""
    length, half = rows.shape[1], rows.shape[1] // 2
    bounds = torch.tensor([0, half, length], dtype=torch.int32)
    joined = (torch.cat([row[:half], rows[0, half:]])[None] for row in rows)
    first, second = (_run(block, config, row, Documents(bounds, bounds)) for row in joined)
    return not is_close(first[:, half:], second[:, half:])


def _changes_products(block: OwnBlock, config: ModelConfig, rows: Tensor) -> bool:
    """Whether a second pass from the kept products gives another output. torch sees only some."""
    outputs, kept = [], [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]

    def call(given: Tensor) -> Tensor:
        outputs.append(_call(block, config, given.clone(), None))
        return (outputs[-1] * given).sum()

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
    given = rows[:1].clone().requires_grad_()
    with checkpoint.set_checkpoint_early_stop(False):
        total = checkpoint.checkpoint(call, given, use_reentrant=False, context_fn=contexts)
    try:
        torch.autograd.grad(total, given)
    except RuntimeError:
        return True
    return not is_close(outputs[-1].detach(), outputs[0].detach())


@dataclass(frozen=True)
class _Simulated(WholeSequence):
    """One tensor rank. Its row-parallel layers are told the totals of the unsplit block."""

    totals: list[Tensor] = field(default_factory=list)
    partials: list[Tensor] = field(default_factory=list)

    def reduce_from_tensor_parallel(self, partial: Tensor) -> Tensor:
        self.partials.append(partial.clone())
        return self.totals[len(self.partials) - 1].clone() if self.totals else partial


def _tensor_fault(block: OwnBlock, config: ModelConfig, rows: Tensor, size: int) -> str | None:
    cuts = cut_dimensions(block)
    if width := next((p.shape[cut] for p, cut in cuts.items() if p.shape[cut] % size), None):
        return f"that does not divide the {width} columns of one of its layers"
    unsplit = {parameter: parameter.data for parameter in cuts}

    def run_as(rank: _Simulated) -> Tensor:
        for module in (each for each in block.modules() if isinstance(each, ParallelLinear)):
            module.split = rank
        for parameter, cut in cuts.items():
            parameter.data = unsplit[parameter].chunk(rank.tensor.size, cut)[rank.tensor.rank]
        return _run(block, config, rows)

    expected = run_as(alone := _Simulated())
    ranks = [_Simulated(Ranks(rank, size), totals=alone.partials) for rank in range(size)]
    try:
        is_right = all(is_close(run_as(rank), expected) for rank in ranks)
        by_layer = zip(*(rank.partials for rank in ranks), strict=True)
        sums = (torch.stack(partials).sum(dim=0) for partials in by_layer)
        is_right = is_right and all(map(is_close, sums, alone.partials))
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        return f"it fails on a rank's share of the columns ({error})"
    finally:
        run_as(_Simulated())
    return None if is_right else "its result changes when the columns are split"
