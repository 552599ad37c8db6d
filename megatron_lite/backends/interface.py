"""What training, the planner, conversion and evaluation ask of a model, whoever builds it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.config.checks import ModelRules
from megatron_lite.config.options import override
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.exporting import ExportOptions
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.runtime.boxes import Box
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from megatron_lite.backends.language_model import LanguageModel
    from megatron_lite.model.trainable import TrainableModel
    from megatron_lite.parallel.mesh import Mesh


@dataclass(frozen=True)
class LoadOptions:
    dtype: "torch.dtype"
    device: "torch.device"
    tokenizer: Tokenizer | None  # in place of the model's own
    trust_remote_code: bool
    architecture: ModelConfig | None = None  # in place of our decoder's stored one

    def tokenizer_for(self, source: ModelSource) -> Tokenizer:
        tokenizer = self.tokenizer or source.tokenizer()
        if tokenizer is None:
            raise UserError(f"{source.description} holds no tokenizer. Pass --tokenizer-model.")
        return tokenizer.trusting(self.trust_remote_code)


class Backend(ABC):
    """One model: a stored one, or for a new run none yet. Making a backend reads nothing."""

    rules: ModelRules  # what the flags must say of the model, and how ranks can split it
    has_block_specs: bool  # from which time and activation memory are estimated
    has_static_shapes: bool  # on plain text, so that kernels can be chosen once for them
    has_our_tensor_names: bool  # which a checkpoint records as `native`
    encoder_decoder: bool = False  # whether an example is a source and a target, not one sequence

    # Planning a run. `prepare` comes before the other methods here and in the next part.

    def prepare(self, config: TrainConfig) -> None:  # noqa: B027
        """Read what the model is, without its weights, and refuse flags that it cannot follow."""

    def check_given(self, names: Collection[str]) -> None:  # noqa: B027
        """Refuse options that were given at their default value, but that the model cannot take."""

    def fit(self, stored: ModelConfig, given: Mapping[str, Any], seq_length: int) -> ModelConfig:
        """The model to train, if the flags in `given` are laid over the stored one."""
        return override(stored, **given)

    def as_built(self, config: TrainConfig) -> TrainConfig:
        """With the sizes of the model that `build` gives, where the run's options lack them."""
        return config

    @abstractmethod
    def parameter_counts(self, config: TrainConfig, stage: int | None = None) -> tuple[int, int]:
        """All parameters and the trained ones: of the model, or of one rank of a pipeline stage."""

    @abstractmethod
    def check_export(self, model: ModelConfig, tokenizer: Tokenizer | None = None) -> None:
        """Refuse a model, or its tokenizer, that no Hugging Face folder could hold."""

    # Training.

    def read_share(
        self,
        config: TrainConfig,
        mesh: "Mesh",
        tokenizer: Tokenizer | None,
        special_ids: Collection[int],
    ) -> list["torch.Tensor"]:
        """Statistics of this rank's share of the stored weights. The caller sums them over all
        ranks, in place, before `build`.
        """
        return []

    @abstractmethod
    def build(
        self,
        config: TrainConfig,
        mesh: "Mesh",
        dtype: "torch.dtype",
        tokenizer: Tokenizer | None,
        special_ids: Collection[int],
    ) -> "TrainableModel":
        """This rank's part. `special_ids` are the added and control tokens that examples hold."""

    @abstractmethod
    def starting_weight(self, config: TrainConfig, name: str, box: Box) -> "torch.Tensor":
        """That box of a tensor of what `build` gave: a trained or frozen one, or a buffer."""

    @abstractmethod
    def hub_details(self) -> HubDetails:
        """For the run's checkpoints."""

    # The stored model.

    def recorded_flags(self) -> Mapping[str, Any] | None:
        """The flags that made it, if they describe it, for --use-checkpoint-args."""
        return None

    @abstractmethod
    def places_read(self) -> list[str]:
        """The model, and any other that it cannot do without. No output may replace them."""

    @abstractmethod
    def as_decoder(self) -> ModelSource:
        """Under our tensor names, which the formats `native` and `megatron` are written from."""

    @abstractmethod
    def export_hf(self, output: Path, options: ExportOptions) -> list[str]:
        """Returns the lines that say what was written and checked."""

    @abstractmethod
    def load(self, options: LoadOptions) -> "LanguageModel":
        """For generation and scoring."""
