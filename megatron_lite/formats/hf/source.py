"""A Hugging Face model, read under our tensor names."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from megatron_lite.families.multimodal import VISION_TENSOR, text_config, text_name
from megatron_lite.families.names import hf_tensors, layer_of, mtp_copies
from megatron_lite.families.registry import FAMILIES, other_keys, read_config
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.formats.hf.spellings import HfStored, fp8_block, plain_name, plain_tensors
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.formats.tensor_files.stored import check_inventory
from megatron_lite.runtime.boxes import Box, full_box
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.loading import open_huggingface

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_MTP_PROJECTIONS = (".eh_proj.weight", "mtp.fc.weight")


class HfSource(ModelSource):
    def __init__(self, location: str, revision: str | None = None) -> None:
        self.description = location
        self.files = ModelFiles(location)
        self.files.revision = revision
        outer = self.files.config()
        self.stated = stated = text_config(outer)
        self._has_vision_tower = stated.get("model_type") != outer.get("model_type")
        self.fp8_block = fp8_block(stated)
        if self.fp8_block:
            del stated["quantization_config"]
        self.model_config = read_config(stated, location)
        self.family = FAMILIES[stated["model_type"]]
        if key := self.family.mtp_key:  # transformers saves the key, but not the layers.
            stated.pop("num_mtp_layers", None)
            stated[key] = sum(name.endswith(_MTP_PROJECTIONS) for name in self.files.tensor_names())
            self.model_config = read_config(stated, location)
        self._layout = hf_tensors(self.family.names, self.model_config)
        self._homes = {ours: name for name, held in self._layout.items() for ours in held.rows}

    @cached_property
    def tensors(self) -> dict[str, HfStored]:
        """By the names that the family gives them, checked to be just those of the config."""
        table, head = self.family.names, self.family.names.modules["head.output"]
        stored = {
            name: tensor
            for name, tensor in self.files.tensors().items()
            if not name.endswith(table.buffers)
            and not (self._has_vision_tower and VISION_TENSOR.match(text_name(name)))
        }
        spelled = {plain_name(name): name for name in self._layout}
        found = {}
        for name, tensor in plain_tensors(stored, self.fp8_block).items():
            name = name if name.startswith((table.base, f"{head}.", "mtp.")) else table.base + name
            found[spelled.get(name, name)] = tensor
        if self.model_config.tied and (output := found.pop(f"{head}.weight", None)):
            embedding = found.setdefault(next(iter(self._layout)), output)
            if embedding != output and not embedding.read().equal(output.read()):
                raise UserError(
                    f"{self.description} says tie_word_embeddings, but its {head}.weight differs "
                    "from its embedding. Set tie_word_embeddings to false in config.json."
                )
        copied = mtp_copies(table, self.model_config)
        copies = {name: found.pop(name) for name in copied if name in found}
        check_inventory(
            self.description,
            {name: tensor.shape for name, tensor in found.items()},
            {name: held.shape for name, held in self._layout.items()},
        )
        for name, copy in copies.items():
            if not _begin_alike(copy, found[shared := self._homes[copied[name]]]):
                logger.warning("%s differs from %s, which is used in its place.", name, shared)
        if self.fp8_block:
            logger.info("The fp8 weights of %s are read as fp32.", self.description)
        return found

    def weight(self, name: str) -> "Tensor":
        held = self._layout[self._homes[name]]
        shape = held.shape[::-1] if held.transposed else held.shape
        return self.read(name, full_box((held.rows[name], *shape[1:])))

    def read(self, name: str, box: Box, key: str | None = None) -> "Tensor":
        import torch

        held, stored = self._layout[self._homes[name]], self.tensors[self._homes[name]]
        sizes, which = [n // held.groups for n in held.rows.values()], list(held.rows).index(name)
        size, rows, parts = sizes[which], box[0], []
        for group in range(rows.start // size, -(-rows.stop // size)) or range(1):
            shift = group * (sum(sizes) - size) + sum(sizes[:which])
            start, stop = max(rows.start, group * size), min(rows.stop, (group + 1) * size)
            place = (range(shift + start, shift + stop), *box[1:])
            parts.append(stored.read(place[::-1]).T if held.transposed else stored.read(place))
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    def reference_logits(self, tokens: "Tensor", rows: int, dtype: str | None) -> "Tensor":
        from megatron_lite.formats.hf.reference import transformers_logits

        tensors = {
            plain_name(name): tensor
            for name, tensor in self.tensors.items()
            if layer_of(min(self._layout[name].rows)) < self.model_config.num_layers
        }
        return transformers_logits(self.stated, tensors, tokens, rows, dtype)

    def tokenizer(self) -> Tokenizer | None:
        return open_huggingface(self.description) if self.files.has_tokenizer() else None

    def hub_details(self) -> HubDetails:
        return HubDetails(
            family=self.stated["model_type"],
            activation=self.family.activation(self.stated),
            base_model=self.description if self.files.on_hub else None,
            dtype=self.stated.get("dtype") or self.stated.get("torch_dtype"),
            config=other_keys(self.stated),
            generation_config=self.files.json("generation_config.json"),
            vision_tower=self.files.identity() if self._has_vision_tower else None,
        )


def _begin_alike(first: HfStored, second: HfStored) -> bool:
    """Every rank asks, and the matrices are the model's largest."""
    box = full_box((min(second.shape[0], 64), *second.shape[1:]))
    return first.shape == second.shape and first.read(box).equal(second.read(box))
