"""`megatron-lite convert`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron_lite.backends.choice import backend_for, open_model
from megatron_lite.backends.interface import Backend
from megatron_lite.config.options import REQUIRED, flag, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.config.sections.export import ExportConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.formats.checkpoint.store import Checkpoint, pinned
from megatron_lite.formats.exporting import ExportOptions, export_native
from megatron_lite.formats.hf.publish import check_publishable, publish
from megatron_lite.formats.megatron.source import find_megatron
from megatron_lite.formats.output_folder import check_folder
from megatron_lite.formats.output_record import EXPORT_FOLDER, origin_of
from megatron_lite.formats.source import ModelSource
from megatron_lite.formats.sources import given_tokenizer
from megatron_lite.runtime.errors import Problems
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
    overwrite: bool = option(False, "Replace the files of an earlier conversion in --output.")
    no_verify: bool = option(False, "Do not compare logits. Tensors are checked all the same.")
    first_copy: bool = option(
        False, "Where Megatron's ranks hold different copies of a weight, take rank 0's."
    )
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

    tokenizer = given_tokenizer(config.tokenizer)
    opened = open_model(
        config.input,
        config.tokenizer.trust_remote_code,
        tag=config.load_tag if config.iteration is None else str(config.iteration),
        tokenizer=tokenizer,
        training_state=config.to == "native",
        first_copy=config.first_copy,
    )
    with pinned(opened) as source:
        backend = backend_for(source)
        inputs = backend.places_read()
        check_folder(output, inputs, overwrite=config.overwrite)
        logger.info("Converting %s", inputs[0])
        options = _options(config, source, output, tokenizer)
        print("\n".join(_write(config, backend, output, options)), flush=True)
    publish(output, export)


def _write(
    config: ConvertConfig, backend: Backend, output: Path, options: ExportOptions
) -> list[str]:
    if config.to == "hf":
        return backend.export_hf(output, options)
    from megatron_lite.formats.megatron.export import choose_layout, export_megatron

    source = backend.as_decoder()
    if config.to == "native":
        return export_native(source, output, options)
    sizes = (config.tensor_model_parallel_size, config.pipeline_model_parallel_size)
    layout = choose_layout(source, *sizes, config.no_pipeline_parallel)
    return export_megatron(source, output, layout, options)


def _options(
    config: ConvertConfig, source: ModelSource, output: Path, tokenizer: Tokenizer | None
) -> ExportOptions:
    dtype = _DTYPES.get(config.dtype, config.dtype) if config.dtype else None
    merge, origin = bool(config.merge_lora), None
    # A run's newest checkpoint, converted into <run>/hf, is that run's export and follows it.
    chosen = config.iteration is not None or config.load_tag or config.tokenizer.names_a_tokenizer
    in_run = output.resolve() == Path(config.input, EXPORT_FOLDER).expanduser().resolve()
    if isinstance(source, Checkpoint) and in_run and not chosen:
        origin = origin_of(source, dtype, merge)
    return ExportOptions(
        overwrite=config.overwrite,
        dtype=dtype,
        tokenizer=tokenizer,
        compare_logits=not config.no_verify,
        merge_lora=merge,
        trust_remote_code=config.tokenizer.trust_remote_code,
        origin=origin,
    )


def _check(config: ConvertConfig, output: Path, export: ExportConfig) -> None:
    problems = Problems()
    only_for = {
        "tensor_model_parallel_size": "megatron",
        "pipeline_model_parallel_size": "megatron",
        "no_pipeline_parallel": "megatron",
        "push_to_hub": "hf",
        "merge_lora": "hf",
    }
    for name, target in only_for.items():
        if config.to != target and getattr(config, name) is not None:
            problems.add(f"{flag(name)} is only for --to {target}.")
    if config.first_copy and not find_megatron(Path(config.input).expanduser()):
        problems.add("--first-copy is only for an --input that Megatron wrote.")
    if config.iteration is not None and config.load_tag is not None:
        problems.add("--iteration and --load-tag both choose the checkpoint. Pass one.")
    with problems.collect():
        given = config.tokenizer
        inputs = [config.input, given.tokenizer_model, given.vocab_file, given.merge_file]
        check_folder(output, filter(None, inputs), overwrite=config.overwrite)
    with problems.collect():
        check_publishable(export)
    problems.raise_if_any()
