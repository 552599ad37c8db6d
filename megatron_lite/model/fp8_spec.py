"""Which linear layers multiply in fp8, and which models can. Needs no torch."""

from collections.abc import Iterator

from megatron_lite.config.buffers import FP8_MULTIPLE
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.blocks.layer_spec import layer_spec
from megatron_lite.model.spec import Setting
from megatron_lite.parallel.axes import TENSOR


def fp8_layers(config: TrainConfig) -> range:
    """The layers whose linear products are in fp8. The output layer and MTP's layers never are."""
    precision, count = config.precision, config.model.num_layers
    if not precision.first_last_layers_bf16:
        return range(count if precision.fp8_format else 0)
    return range(precision.num_layers_at_start_in_bf16, count - precision.num_layers_at_end_in_bf16)


def fp8_faults(config: TrainConfig, is_native: bool = True) -> Iterator[str]:
    if not config.precision.fp8_format:
        return
    if not is_native or config.finetuning.lora_rank:
        yield "--fp8-format is not supported with LoRA or a transformers model. Drop it."
    elif config.model.num_experts > 1:
        yield "--fp8-format is not supported with --num-experts: experts have no fp8 kernel."
    elif not fp8_layers(config):
        yield (
            "--first-last-layers-bf16 leaves no layer for --fp8-format. Lower "
            "--num-layers-at-start-in-bf16 or --num-layers-at-end-in-bf16."
        )
    elif misfit := next(_misfits(config), None):
        yield (
            f"--fp8-format needs matrices whose sides are multiples of {FP8_MULTIPLE}, and "
            f"{misfit}. Change that width or --tensor-model-parallel-size, or drop --fp8-format."
        )


def _misfits(config: TrainConfig) -> Iterator[str]:
    ranks = config.parallel.tensor_model_parallel_size
    for index in fp8_layers(config):
        for name, spec in layer_spec(config.model, Setting(), index).tensors.items():
            cut = spec.split.get(TENSOR)
            sides = [side // ranks if d == cut else side for d, side in enumerate(spec.shape)]
            if len(sides) == 2 and any(side % FP8_MULTIPLE for side in sides):
                yield f"a rank's layers.{index}.{name} is {sides[0]} x {sides[1]}"
