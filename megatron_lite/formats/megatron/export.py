"""Write a model in Megatron-DeepSpeed's layouts, at any tensor and pipeline size."""

import argparse
import re
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megatron_lite.config.options import flag
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.equivalence import behaviour, obstacles
from megatron_lite.families.mup_folding import fold_mup
from megatron_lite.formats.exporting import (
    ExportOptions,
    checked_tokenizer,
    usual_dtype,
    verify_checksums,
)
from megatron_lite.formats.fitted import Fitted
from megatron_lite.formats.megatron.args import read_args, write_args
from megatron_lite.formats.megatron.layouts import TRACKER, parallel_sizes
from megatron_lite.formats.megatron.names import megatron_tensors
from megatron_lite.formats.megatron.source import MegatronSource
from megatron_lite.formats.output_folder import writing_folder
from megatron_lite.formats.source import ModelSource, Progress
from megatron_lite.formats.tensor_files.torch_writer import TorchFileWriter
from megatron_lite.formats.verify import verify
from megatron_lite.runtime.errors import Problems, UserError


@dataclass(frozen=True)
class MegatronLayout:
    tensor_size: int
    stages: int
    layer_files: bool  # GPTModelPipe's layout, which is used unless --no-pipeline-parallel


def choose_layout(
    source: ModelSource, tensor_size: int | None, stages: int | None, no_pipeline: bool | None
) -> MegatronLayout:
    """What is not given is as in a Megatron source, and otherwise as for one device."""
    args = source.args if isinstance(source, MegatronSource) else {}
    stored_size, stored_stages = parallel_sizes(args)
    stages = stages or (1 if no_pipeline else stored_stages)
    if no_pipeline and stages > 1:
        raise UserError(f"--no-pipeline-parallel cannot have {stages} stages. Drop one of the two.")
    if no_pipeline is None:
        no_pipeline = stages == 1 and not (args.get("ds_pipeline_enabled") and stored_stages == 1)
    return MegatronLayout(tensor_size or stored_size, stages, not no_pipeline)


def export_megatron(
    source: ModelSource, output: Path, layout: MegatronLayout, options: ExportOptions
) -> list[str]:
    verify_checksums(source)
    tokenizer = checked_tokenizer(source, options.tokenizer)
    wanted, _ = fold_mup(source.model_config)
    args = write_args(wanted)
    config = read_args(args, source.model_config.vocab_size, source.description)
    _check(wanted, config, layout)
    meant = Fitted(source, config, options.dtype or usual_dtype(source))
    header = _header(meant, args, layout)
    tag = f"global_step{header['iteration']}"
    with writing_folder(output, "megatron", options.overwrite) as folder:
        (folder / tag).mkdir()
        _write_files(meant, folder / tag, layout, header)
        (folder / "latest").write_text(tag)
        (folder / TRACKER).write_text(str(header["iteration"]))
        if tokenizer is not None:
            (folder / "tokenizer").mkdir()
            tokenizer.save(folder / "tokenizer")
        report = verify(source, meant, MegatronSource(folder), options.compare_logits)
    flags = " ".join(_flags(config, layout))
    return [f"Wrote {output}, without optimizer state. Load it with: {flags}", *report]


def _flags(config: ModelConfig, layout: MegatronLayout) -> list[str]:
    """Megatron takes the architecture from its command line, and checks only part of it."""
    rotary, ranks = config.use_rotary_position_embeddings, layout.tensor_size
    known = write_args(config)
    values = {
        "finetune": True,
        "tensor_model_parallel_size": layout.tensor_size,
        "pipeline_model_parallel_size": layout.stages,
        "no_pipeline_parallel": not layout.layer_files,
        **{name: value for name, value in behaviour(config).items() if name in known},
        "num_key_value_heads": config.kv_heads,
        "disable_bias_linear": config.disable_bias_linear,
        # Megatron's fused kernel, which is on by default, would compute the tanh form.
        "no_bias_gelu_fusion": not (config.swiglu or config.openai_gelu),
        "rotary_position_embeddings_theta": rotary and int(config.rotary_position_embeddings_theta),
        # Megatron pads the tokenizer's size, which may be well below the model's.
        "make_vocab_size_divisible_by": config.padded_vocab_size(ranks) // ranks,
    }
    return [
        flag(name) + f" {value}" * (value is not True) for name, value in values.items() if value
    ]


def _check(wanted: ModelConfig, held: ModelConfig, layout: MegatronLayout) -> None:
    wanted = replace(wanted, rotary_interleaved=False)  # `Fitted` reorders the rows to match.
    problems = Problems()
    if lost := obstacles(wanted, held) + ["--mtp-num-layers"] * bool(wanted.mtp_num_layers):
        problems.add(f"Megatron-DeepSpeed cannot hold a model with {', '.join(lost)}.")
    for name, size in (("key/value heads", held.kv_heads), ("feed-forward units", held.ffn_size)):
        if size % layout.tensor_size:
            problems.add(
                f"--tensor-model-parallel-size {layout.tensor_size} does not divide the model's "
                f"{size} {name}."
            )
    if held.num_layers % layout.stages:
        problems.add(
            f"--pipeline-model-parallel-size {layout.stages} does not divide the model's "
            f"{held.num_layers} layers."
        )
    problems.raise_if_any()


def _header(source: ModelSource, args: dict[str, Any], layout: MegatronLayout) -> dict[str, Any]:
    """What DeepSpeed's loader and Megatron's expect beside the weights."""
    config, progress = source.model_config, source.progress or Progress()
    padded = config.padded_vocab_size(layout.tensor_size)
    dtype = source.weight("layers.0.attention.output.weight").dtype
    run = {
        "padded_vocab_size": padded,
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "tensor_model_parallel_size": layout.tensor_size,
        "pipeline_model_parallel_size": layout.stages,
        "no_pipeline_parallel": not layout.layer_files,
        "ds_pipeline_enabled": layout.layer_files,
        "consumed_train_samples": progress.consumed_samples,
        "consumed_train_tokens": progress.consumed_tokens,
        "consumed_valid_samples": 0,
    }
    return {
        **dict.fromkeys(("optimizer", "lr_scheduler", "param_shapes", "data_sampler")),
        "args": argparse.Namespace(**args, **run),
        "checkpoint_version": 3.0,
        "iteration": progress.iteration,
        "tokens": progress.consumed_tokens,
        "global_steps": progress.iteration,
        "global_samples": progress.consumed_samples,
        "skipped_steps": 0,
        "buffer_names": [],
        "dp_world_size": 1,
        "mp_world_size": layout.tensor_size * layout.stages,
        "ds_config": {},
        "universal_checkpoint_info": {
            "original_vocab_size": config.vocab_size,
            "padded_vocab_size": padded,
        },
    }


def _write_files(
    source: ModelSource, folder: Path, layout: MegatronLayout, header: dict[str, Any]
) -> None:
    config, ranks = source.model_config, range(layout.tensor_size)
    tensors = megatron_tensors(config, header["args"].padded_vocab_size)
    files: dict[str, dict[str, tuple[str, ...]]] = {}  # a file's tensors, and their keys in it
    for name in tensors:
        file, keys = _in_pipeline(name, config) if layout.layer_files else _in_module(name)
        files.setdefault(file, {})[name] = keys

    for file, places in files.items():
        with ExitStack() as stack:
            start = {} if layout.layer_files else header
            writers = [
                stack.enter_context(TorchFileWriter(folder / file.format(rank), OrderedDict(start)))
                for rank in ranks
            ]
            for name, keys in places.items():
                ours = [source.weight(part) for part in tensors[name].rows]
                for writer, piece in zip(writers, tensors[name].cut(ours, len(ranks)), strict=True):
                    writer.add(keys, piece)
    if layout.layer_files:
        for rank in range(layout.tensor_size * layout.stages):
            torch.save(header | {"module": None}, folder / f"mp_rank_{rank:02}_model_states.pt")


def _in_module(name: str) -> tuple[str, tuple[str, ...]]:
    module, kind = name.split(".", 1)
    keys: tuple[str, ...] = ("encoder", name)
    if module.endswith("_embeddings"):
        keys = ("embedding", module, kind)
    elif module == "output_layer":
        keys = (module, kind)
    return "mp_rank_{:02}_model_states.pt", ("module", "language_model", *keys)


def _in_pipeline(name: str, config: ModelConfig) -> tuple[str, tuple[str, ...]]:
    number, key = 1, name
    if layer := re.fullmatch(r"layers\.(\d+)\.(.*)", name):
        number, key = int(layer[1]) + 2, layer[2]
    elif name.startswith("final_layernorm."):
        number, key = config.num_layers + 2, name.removeprefix("final_layernorm.")
    elif name.startswith("output_layer."):
        number, key = config.num_layers + 3, "lm_head.weight"
    return f"layer_{number:02}-model_{{:02}}-model_states.pt", (key,)
