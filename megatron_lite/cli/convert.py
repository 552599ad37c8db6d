"""`megatron-lite convert`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from megatron_lite.config.export import ExportConfig
from megatron_lite.config.flags import parse_config
from megatron_lite.config.options import REQUIRED, flag, option
from megatron_lite.config.tokenizer import TokenizerConfig
from megatron_lite.runtime.atomic import refuse_existing
from megatron_lite.runtime.errors import Problems, UserError

if TYPE_CHECKING:
    from megatron_lite.checkpoint.source import ModelSource
    from megatron_lite.convert.peft_folder import PeftFolder
    from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class ConvertConfig:
    """Convert a model between our format, Hugging Face's and Megatron's, and check the result."""

    input: str = option(
        REQUIRED,
        "Run folder or checkpoint (ours or Megatron's), Hugging Face id or folder, or adapter.",
    )
    output: str = option(REQUIRED, "Folder to write.")
    to: Literal["hf", "native", "megatron"] = option(REQUIRED, "Format to write.")
    dtype: Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"] | None = option(
        None, "Type of the weights. Default: the model's own."
    )
    iteration: int | None = option(None, "Take this step's checkpoint, not the newest.", minimum=0)
    load_tag: str | None = option(None, "Take the checkpoint in this folder of --input.")
    overwrite: bool = option(False, "Replace --output if it is a model, and no training run.")
    no_verify: bool = option(False, "Do not compare logits. Tensors are checked all the same.")
    tensor_model_parallel_size: int | None = option(
        None,
        "--to megatron: ranks that share a layer. Default: a Megatron input's, or 1.",
        minimum=1,
    )
    pipeline_model_parallel_size: int | None = option(
        None, "--to megatron: pipeline stages. Default: a Megatron input's, or 1.", minimum=1
    )
    no_pipeline_parallel: bool | None = option(
        None,
        "--to megatron: write the layout of a job with this flag, as is the default for one "
        "stage. --pipeline-parallel writes a file a layer even then.",
    )
    merge_lora: bool | None = option(
        None, "--to hf: write a LoRA run or an adapter folder as a plain model."
    )
    push_to_hub: str | None = option(None, "--to hf: upload the result to this repository.")
    public: bool = option(False, "Let the --push-to-hub repository be public.")
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)


def run(argv: Sequence[str]) -> None:
    config = parse_config(ConvertConfig, argv, "convert")
    output = Path(config.output).expanduser()
    export = ExportConfig(push_to_hub=config.push_to_hub, public=config.public)
    _check(config, output, export)

    from megatron_lite.convert.publish import publish
    from megatron_lite.convert.sources import given_tokenizer

    tokenizer = given_tokenizer(config.tokenizer)
    source = _open(config, tokenizer)
    inputs = _places_read(source)
    if output.exists() and any(Path(p).resolve().is_relative_to(output.resolve()) for p in inputs):
        raise UserError(f"--output {output} holds the input. Choose another.")
    if config.overwrite:
        _check_replaceable(output)
    logger.info("Converting %s", inputs[0])
    print("\n".join(_write(config, source, output, tokenizer)), flush=True)
    publish(output, export)


def _open(config: ConvertConfig, tokenizer: "Tokenizer | None") -> "ModelSource | PeftFolder":
    from megatron_lite.convert.peft_folder import find_peft_folder
    from megatron_lite.convert.sources import NoNativeForm, open_source

    tag = config.load_tag if config.iteration is None else str(config.iteration)
    try:
        return open_source(
            config.input, tag=tag, tokenizer=tokenizer, training_state=config.to == "native"
        )
    except NoNativeForm:
        trust = config.tokenizer.trust_remote_code
        if config.merge_lora and (adapter := find_peft_folder(config.input, trust)):
            return adapter
        raise


def _places_read(source: "ModelSource | PeftFolder") -> list[str]:
    """The input, and the base model that it cannot do without."""
    from megatron_lite.checkpoint.store import Checkpoint
    from megatron_lite.convert.adapter import recipe_of
    from megatron_lite.convert.peft_folder import PeftFolder

    if isinstance(source, PeftFolder):
        return [source.location, source.base.location]
    if isinstance(source, Checkpoint) and not source.native:
        recipe = recipe_of(source)
        return [source.description] if recipe.configs else [source.description, recipe.location]
    return [source.description]


def _write(
    config: ConvertConfig,
    source: "ModelSource | PeftFolder",
    output: Path,
    tokenizer: "Tokenizer | None",
) -> list[str]:
    from megatron_lite.convert.export import export_hf, export_merged, export_native
    from megatron_lite.convert.megatron_export import choose_layout, export_megatron
    from megatron_lite.convert.peft_folder import PeftFolder

    settings: dict[str, Any] = {
        "overwrite": config.overwrite,
        "dtype": config.dtype and _DTYPES.get(config.dtype, config.dtype),
        "tokenizer": tokenizer,
    }
    if isinstance(source, PeftFolder):
        return export_merged(source, output, **settings)
    settings["compare_logits"] = not config.no_verify
    if config.to == "megatron":
        sizes = (config.tensor_model_parallel_size, config.pipeline_model_parallel_size)
        layout = choose_layout(source, *sizes, config.no_pipeline_parallel)
        return export_megatron(source, output, layout, **settings)
    if config.to == "native":
        return export_native(source, output, **settings)
    settings["trust_remote_code"] = config.tokenizer.trust_remote_code
    return export_hf(source, output, merge_lora=bool(config.merge_lora), **settings)


def _check(config: ConvertConfig, output: Path, export: ExportConfig) -> None:
    from megatron_lite.convert.publish import check_publishable

    problems = Problems()
    only_for = {
        "megatron": (
            "tensor_model_parallel_size",
            "pipeline_model_parallel_size",
            "no_pipeline_parallel",
        ),
        "hf": ("push_to_hub", "merge_lora"),
    }
    for target, names in only_for.items():
        for name in names:
            if config.to != target and getattr(config, name) is not None:
                problems.add(f"{flag(name)} is only for --to {target}.")
    if config.iteration is not None and config.load_tag is not None:
        problems.add("--iteration and --load-tag both choose the checkpoint. Pass one.")
    with problems.collect():
        if not config.overwrite:
            refuse_existing(output)
    if Path.cwd().is_relative_to(output.resolve()):
        problems.add(f"--output {output} would replace the working folder. Name a new folder.")
    with problems.collect():
        check_publishable(export)
    problems.raise_if_any()


def _check_replaceable(output: Path) -> None:
    """A slip of the hand must not delete what no conversion could write again."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    marks = ("config.json", "adapter_config.json", "iter_*", "global_step*")
    if (output / "metrics.jsonl").exists():
        fault = "a training run"
    elif (output / ".git").exists():
        fault = "a git repository"
    elif not any(any(output.glob(mark)) for mark in marks):
        fault = "no model's folder"
    else:
        return
    raise UserError(
        f"--output {output} is {fault}, which --overwrite does not delete. Choose another output."
    )
