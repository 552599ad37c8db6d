"""The vision tower of a model whose language model was continued. An export copies it over."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.families.multimodal import VISION_TENSOR, WRAPPERS, Wrapper, text_name
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.formats.source import HubDetails
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_PROCESSORS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


@dataclass(frozen=True)
class VisionTower:
    wrapper: Wrapper
    config: dict[str, Any]  # of the complete model
    tensors: Mapping[str, Callable[[], "Tensor"]]
    processors: list[Path]

    def around(
        self, text: Mapping[str, Callable[[], "Tensor"]]
    ) -> dict[str, Callable[[], "Tensor"]]:
        renamed = {self.wrapper.tensor_name(name): make for name, make in text.items()}
        return {**renamed, **self.tensors}

    def copy_processors(self, folder: Path) -> None:
        for path in self.processors:
            shutil.copyfile(path, folder / path.name)


def find_vision_tower(details: HubDetails, family: str) -> VisionTower | None:
    """In the model that the weights came from. Weeks of training must not hang on its presence."""
    if not (identity := details.vision_tower):
        return None
    files = ModelFiles(identity["location"], identity["revision"])
    try:
        config = files.config()
        if files.identity() != identity:
            raise UserError("It holds other weights today.")
        wrapper = WRAPPERS[config["model_type"]]
        if wrapper.family != family:
            raise UserError(f"It does not go with a {family} model.")
        stored = files.tensors()
        processors = list(filter(None, map(files.find, _PROCESSORS)))
    except UserError as error:
        logger.warning(
            "Only the language model is written, without the vision tower of %s. %s Put that "
            "model back and convert again to have both.",
            *(identity["location"], error),
        )
        return None
    readers = {name: t.read for name, t in stored.items() if VISION_TENSOR.match(text_name(name))}
    return VisionTower(wrapper, config, readers, processors)
