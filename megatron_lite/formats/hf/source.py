"""A Hugging Face model, read under our tensor names."""

from functools import cached_property
from typing import TYPE_CHECKING

from megatron_lite.families.names import hf_tensors
from megatron_lite.families.registry import FAMILIES, other_keys, read_config
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.formats.tensor_files.stored import StoredTensor, check_inventory
from megatron_lite.runtime.boxes import Box, full_box
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.loading import open_huggingface

if TYPE_CHECKING:
    from torch import Tensor


class HfSource(ModelSource):
    def __init__(self, location: str) -> None:
        self.description = location
        self.files = ModelFiles(location)
        self.stated = stated = self.files.config()
        self.model_config = read_config(stated, location)
        self.family = FAMILIES[stated["model_type"]]
        self._layout = hf_tensors(self.family.names, self.model_config)
        self._homes = {ours: name for name, held in self._layout.items() for ours in held.rows}

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """By the names that transformers gives them, checked to be just those of the config."""
        base, head = self.family.names.base, self.family.names.modules["head.output"]
        found = {
            name if name.startswith((base, f"{head}.")) else base + name: tensor
            for name, tensor in self.files.tensors().items()
            if not name.endswith(self.family.names.buffers)
        }
        if self.model_config.tied and (output := found.pop(f"{head}.weight", None)):
            embedding = found.setdefault(next(iter(self._layout)), output)
            if embedding != output and not embedding.read().equal(output.read()):
                raise UserError(
                    f"{self.description} says tie_word_embeddings, but its {head}.weight differs "
                    "from its embedding. Set tie_word_embeddings to false in config.json."
                )
        check_inventory(
            self.description,
            {name: tensor.shape for name, tensor in found.items()},
            {name: held.shape for name, held in self._layout.items()},
        )
        return found

    def weight(self, name: str) -> "Tensor":
        held = self._layout[self._homes[name]]
        shape = held.shape[::-1] if held.transposed else held.shape
        return self.read(name, full_box((held.rows[name], *shape[1:])))

    def read(self, name: str, box: Box, key: str | None = None) -> "Tensor":
        held, stored = self._layout[self._homes[name]], self.tensors[self._homes[name]]
        above = sum(list(held.rows.values())[: list(held.rows).index(name)])
        box = (range(above + box[0].start, above + box[0].stop), *box[1:])
        return stored.read(box[::-1]).T.contiguous() if held.transposed else stored.read(box)

    def reference_logits(self, tokens: "Tensor", rows: int, dtype: str | None) -> "Tensor":
        from megatron_lite.formats.verify import transformers_logits

        return transformers_logits(self.stated, self.tensors, tokens, rows, dtype)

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
        )
