"""Own blocks on one rank: how they start, generate and cost, and which are refused."""

import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._device import _device_constructors

from megatron_lite import BLOCKS, ColumnParallelLinear, ModelConfig, RowParallelLinear, main
from megatron_lite.evaluation.config import LoadConfig
from megatron_lite.evaluation.loading import load_model
from megatron_lite.model.activation_stats import ActivationStats
from megatron_lite.model.blocks.own_spec import probe_blocks
from megatron_lite.model.decoder_spec import count_parameters, tensor_specs, training_flops
from megatron_lite.model.initial_weights import initial_weight
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.spec import Setting
from megatron_lite.runtime.errors import UserError
from tests.engine.layouts import TENSOR
from tests.extensions.additions import BLOCK_OPTIONS, SharedKey, Tanh, register
from tests.reference import random_decoder
from tests.support import EXPERTS, LLAMA, job, series, train

PLAIN = ModelConfig(**LLAMA, vocab_size=50, max_position_embeddings=16, attention_dropout=0)
CONFIG = replace(PLAIN, **BLOCK_OPTIONS)


def test_a_block_is_built_after_transformers_has_swapped_torchs_functions(monkeypatch):
    with monkeypatch.context() as swapped:
        swapped.setattr(torch, "linspace", lambda *_: None)
        _device_constructors.cache_clear()
        _device_constructors()
    register()
    assert tensor_specs(replace(CONFIG, num_layers=1))["layers.0.attention.block.scale"].shape == (
        4,
    )


def test_weights_start_as_the_constructor_says_from_seed_and_name():
    register()
    specs = tensor_specs(CONFIG)

    def drawn(name, seed=0, box=None):
        torch.seed()
        return initial_weight(specs[name], seed, name, box)

    assert drawn("layers.0.mlp.block.skip").tolist() == [0.25]
    assert drawn("head.norm.block.weight").unique().tolist() == [1]
    assert drawn("layers.0.attention.block.scale").tolist() == torch.linspace(1, 2, 4).tolist()
    assert not drawn("layers.0.mlp.block.down.weight").any()
    assert drawn("layers.0.attention.block.output.weight").std() == pytest.approx(
        0.02 / 6**0.5, 0.1
    )
    up = "layers.0.mlp.block.up.weight"
    first = drawn(up)
    assert first.std() == pytest.approx(0.2, 0.1)
    assert not torch.equal(drawn(up, seed=1), first)
    assert not torch.equal(drawn(up.replace("0", "1")), first)
    assert torch.equal(drawn(up, box=(range(20, 40), range(32))), first[20:])


def test_generation_with_a_cache_and_filler_equals_whole_rows():
    register()
    model = random_decoder(replace(CONFIG, sliding_window=5), scale=2).eval()
    tokens = torch.randint(50, (2, 10), generator=torch.Generator().manual_seed(0))
    cache = KeyValueCache(torch.tensor([0, 3]))
    cached = torch.cat([model.logits(part, cache) for part in tokens.split([6, 1, 1, 1, 1], 1)], 1)
    torch.testing.assert_close(cached[0], model.logits(tokens[:1])[0])
    torch.testing.assert_close(cached[1, 3:], model.logits(tokens[1:, 3:])[0])


class LikeOurs(nn.Module):
    """Llama's attention if it is given a context, and else its feed-forward block."""

    def __init__(self, widths, inner):
        super().__init__()
        self.inputs = nn.ModuleList(ColumnParallelLinear(32, n, False) for n in widths)
        self.output = RowParallelLinear(inner, 32, False)

    def forward(self, hidden, context=None):
        parts = [layer(hidden) for layer in self.inputs]
        if context is None:
            return self.output(F.silu(parts[0]) * parts[1])
        query, key, value = (part.unflatten(-1, (-1, 8)) for part in parts)
        attended = context.attend(context.rotate(query), context.rotate(key), value)
        return self.output(attended.flatten(2))


def test_a_copy_of_our_blocks_computes_and_costs_the_same(corpus, tmp_path, capsys):
    BLOCKS.update(a=lambda *_: LikeOurs([32, 16, 16], 32), m=lambda *_: LikeOurs([40, 40], 40))
    options = {"attention_block": "a", "mlp_block": "m"}
    own = replace(PLAIN, **options)
    assert count_parameters(own) == count_parameters(PLAIN)
    setting = Setting(1024, tensor_size=2)
    assert training_flops(own, setting) == pytest.approx(training_flops(PLAIN, setting))

    tokens = torch.arange(16)[None]
    for variant in ({}, {"rotary_interleaved": True, "no_rope_freq": "2", "use_mup": True}):
        ours = random_decoder(replace(PLAIN, **variant), scale=5).eval()
        theirs = random_decoder(replace(own, **variant)).eval()
        for source, target in zip(ours.pieces().values(), theirs.pieces().values(), strict=True):
            target.parameter.data.copy_(source.of(source.parameter))
        torch.testing.assert_close(theirs.logits(tokens), ours.logits(tokens))

    plans, dry = [], {"dry_run": True, "json": True, "world_size": 8, "gpu_type": "h100"}
    for chosen in (options, {}):
        assert main(["train", *job(corpus, tmp_path, **dry | TENSOR | chosen)]) == 0
        plans.append(json.loads(capsys.readouterr().out))
    assert plans[0]["parameters"] == plans[1]["parameters"]


class AttendingTwice(nn.Module):
    """Its largest logit is 8 x 2 x 2 / sqrt(8), in the second call."""

    def forward(self, hidden, context):
        heads = torch.ones_like(hidden).unflatten(-1, (-1, 8))
        first = context.attend(heads, heads, heads)
        return context.attend(2 * first, 2 * first, heads).flatten(2)


def test_layer_statistics_see_every_call_of_attend():
    BLOCKS["twice"] = lambda *_: AttendingTwice()
    model = random_decoder(replace(PLAIN, attention_block="twice"))
    stats, tokens = ActivationStats(model), torch.arange(16)[None]
    model(MicroBatch(tokens, tokens[0]))
    found = [float(logit) for logit in stats.largest_logits.values()]
    assert found == pytest.approx([32 / 8**0.5] * PLAIN.num_layers)


def test_only_other_code_makes_it_another_block(corpus, tmp_path, capsys):
    class Doubled(LikeOurs):
        def forward(self, hidden, context=None):
            return 2 * super().forward(hidden, context)

    for run, kind in (("doubled", Doubled), ("plain", LikeOurs)):
        BLOCKS["a"] = lambda *_, kind=kind: kind([32, 16, 16], 32)
        train(job(corpus, tmp_path / run, attention_block="a", train_iters=1, eval_iters=0))
    doubled, plain, mean = (str(tmp_path / name) for name in ("doubled", "plain", "mean"))
    assert main(["average", plain, doubled, "--output", mean]) == 2
    assert "--attention-block a computed something else" in capsys.readouterr().err

    # `inspect` scores a stage's first steps with its RoPE, on the weights of the stage before.
    stored = load_model(LoadConfig(plain)).network.config
    rebased = replace(stored, rotary_position_embeddings_theta=2.0)
    assert load_model(LoadConfig(plain), None, rebased).network.config == rebased
    with pytest.raises(UserError, match="computes something else"):
        load_model(LoadConfig(doubled), None, rebased)


@pytest.mark.slow
def test_in_bf16_beside_experts_and_multi_token_prediction(corpus, tmp_path):
    register()
    options = BLOCK_OPTIONS | {"attention_block": "shared", "mtp_num_layers": 1, "train_iters": 3}
    options |= {"loss_terms": ["size=0.1", "again=0.5"], "eval_iters": 0, "use_mup": True}
    BLOCKS["shared"] = SharedKey
    train(job(corpus, tmp_path / "fp32", EXPERTS, **options))
    train(job(corpus, tmp_path / "bf16", EXPERTS, **options, bf16=True))
    for key in ("loss", "size_loss", "mtp_1_loss"):
        expected = series(tmp_path / "fp32", key)
        assert series(tmp_path / "bf16", key) == pytest.approx(expected, rel=0.02)


def block(forward, **parts):
    """A factory. Each part is made by a function, so that each block has its own."""

    def factory(config, layer):
        module = type("Block", (nn.Module,), {"forward": forward})()
        for name, make in parts.items():
            setattr(module, name, make())
        return module

    return factory


def split(between, inner=32):
    up, down = (lambda: ColumnParallelLinear(32, 32)), (lambda: RowParallelLinear(inner, 32))
    return block(lambda self, x: self.down(between(self.up(x))), up=up, down=down)


def unchanged(_, hidden):
    return hidden


def counting(self, hidden):
    self.calls += self.training
    return hidden


CHANGES, PACKED = "changes when the columns are split", {"reset_attention_mask": True}
REFUSED = {
    "glu in one layer": ("mlp", split(F.glu, 16), CHANGES),
    "softmax over columns": ("mlp", split(lambda x: x.softmax(-1)), CHANGES),
    "fixed width": ("mlp", split(lambda x: x * torch.ones(32)), "fails on a rank's share"),
    "token shift": ("mlp", block(lambda _, x: x.roll(1, 1)), "depends on other tokens"),
    "batch statistics": ("norm", block(lambda _, x: x - x.mean(0)), "depends on the other rows"),
    "not causal": ("attention", block(lambda _, x, __: x.flip(1)), "depends on later tokens"),
    "no documents": ("attention", block(lambda _, x, __: x.cumsum(1)), "the document before"),
    "another shape": ("mlp", block(lambda _, x: x[..., 1:]), "must keep a shape"),
    "plain tensor": ("mlp", block(unchanged, mask=lambda: torch.ones(3)), "Make it a buffer"),
    "frozen": ("mlp", block(unchanged, p=lambda: nn.Parameter(torch.ones(3), False)), "frozen"),
    "integers": ("mlp", block(unchanged, b=lambda: nn.Buffer(torch.arange(3))), "be float32"),
    "state": ("mlp", block(counting, calls=lambda: nn.Buffer(torch.ones(1))), "changes a buffer"),
    "shared": ("mlp", lambda *_, one=nn.Linear(32, 32): one, "made anew"),  # noqa: B008
    "input in place": ("norm", block(lambda _, x: x.mul_(2)), "changes its input"),
    "product in place": (
        "mlp",
        block(lambda self, x: self.up(x).add_(1).tanh(), up=lambda: nn.Linear(32, 32, False)),
        "selective recomputation",
    ),
    "leak in training": (
        "attention",
        block(lambda self, x, _: F.dropout(x.roll(-self.training, 1), 0.1, self.training)),
        "in training, a token's output depends on later",
    ),
    "mean in training": (
        "mlp",
        block(lambda s, x: x - s.training * x.mean()),
        "in training, a row",
    ),
    "counter": ("mlp", block(counting, calls=int), "changes an attribute"),
    "list": ("mlp", block(unchanged, layers=lambda: [nn.Linear(2, 2)]), "ModuleList"),
    "fp32": (
        "mlp",
        block(lambda self, x: self.up(x + torch.ones(32)), up=lambda: nn.Linear(32, 32)),
        "fails in 16 bits",
    ),
    "tuple": ("mlp", block(lambda _, x: (x, None)), "return one tensor"),
    "no context": ("attention", block(unchanged), "must take (hidden, context)"),
    "torch's class": ("norm", nn.RMSNorm, "function of (config, layer)"),
    "nowhere": ("mlp", lambda *_: None, "is in no layer"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_dry_run_refuses(corpus, tmp_path, capsys, case):
    kind, BLOCKS[case], message = REFUSED[case]
    options = {f"{kind}_block": case, "dry_run": True, "world_size": 2}
    options |= {"recompute_granularity": "selective", "bf16": True}
    assert main(["train", *job(corpus, tmp_path, **options | TENSOR | PACKED)]) == 2
    error = capsys.readouterr().err
    assert f"--{kind}-block {case}" in error and message in error


def test_a_resume_refuses_a_block_that_computes_something_else(corpus, tmp_path, capsys):
    class Edited(Tanh):
        def forward(self, hidden):
            return 1.01 * super().forward(hidden)

    BLOCKS["edited"] = Tanh
    arguments = job(corpus, tmp_path, norm_block="edited", exit_interval=1, eval_iters=0)
    train(arguments)
    BLOCKS["edited"] = Edited
    assert main(["train", *arguments]) == 2
    assert "--norm-block edited computes something else" in capsys.readouterr().err
    assert main(["generate", "--model", str(tmp_path), "--prompt", "1"]) == 2
    assert "--norm-block edited computes something else" in capsys.readouterr().err


def test_dropout_is_allowed_buffers_are_not_counted_and_mup_follows_the_fan_in():
    def factory(config, layer):
        width = config.hidden_size
        return block(
            lambda self, x: F.dropout(x, 0.5, self.training),
            wide=lambda: nn.Linear(width, 1, False),
            narrow=lambda: nn.Linear(4, width, False),
            depthwise=lambda: nn.Conv1d(width, width, 3, groups=width, bias=False),
            gain=lambda: nn.Parameter(torch.ones(1, 1, width)),
            square=lambda: nn.Parameter(torch.ones(width, width)),
            table=lambda: nn.Buffer(torch.ones(7)),
        )(config, layer)

    BLOCKS["many"] = factory
    config = replace(PLAIN, mlp_block="many", use_mup=True, mup_base_hidden_size=16)
    specs = tensor_specs(config)
    assert probe_blocks(config)
    assert count_parameters(config) == sum(math.prod(s.shape) for s in specs.values()) - 3 * 7
    own = {n.split(".")[4]: spec for n, spec in specs.items() if n.startswith("layers.0.mlp.")}
    assert {name for name, spec in own.items() if not spec.has_fixed_fan_in} == {"wide", "square"}
