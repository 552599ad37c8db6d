"""A Megatron-DeepSpeed or Megatron-LM checkpoint, read under our tensor names."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.config.megatron.flavor import tokenizer_meanings
from megatron_lite.config.options import build, override
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.formats.checkpoint.store import checkpoint_folders
from megatron_lite.formats.megatron.adam import ADAM_KEYS, MASTER
from megatron_lite.formats.megatron.args import (
    adam_name,
    flavor_of,
    has_nvidias_tokenizer,
    read_args,
)
from megatron_lite.formats.megatron.layouts import (
    EMBEDDING,
    OUTPUT,
    TRACKER,
    Ranks,
    args_of,
    is_step_folder,
    parallel_sizes,
    read_step_folder,
)
from megatron_lite.formats.megatron.names import megatron_tensors
from megatron_lite.formats.megatron.zero import read_zero_state
from megatron_lite.formats.source import HubDetails, ModelSource, Progress, SavedOptimizer
from megatron_lite.formats.tensor_files.stored import ITEM_SIZES, check_inventory, differ
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.tokenizer import (
    Tokenizer,
    is_saved_tokenizer,
    load_tokenizer,
    open_saved_tokenizer,
)

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

# The schedule's saved settings, and what older code called them.
_SCHEDULE_KEYS = {
    "max_lr": "start_lr",
    "min_lr": None,
    "lr_warmup_steps": "warmup_steps",
    "lr_decay_steps": "decay_steps",
    "lr_decay_style": "decay_style",
}


def find_megatron(folder: Path) -> bool:
    """Whether this is a folder that Megatron saved to, or one step's folder in it."""
    trackers = ("latest",) if checkpoint_folders(folder) else ("latest", TRACKER)
    tracked = any((folder / name).is_file() for name in trackers)
    return tracked or is_step_folder(folder) or bool(_step_folders(folder))


def _step_folders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*/") if is_step_folder(path))


def _choose_step_folder(folder: Path, tag: str | None) -> Path:
    if tag and tag.isdecimal():
        names = (f"global_step{int(tag)}", f"iter_{int(tag):07}")
        found = (name for name in names if name == folder.name or (folder / name).is_dir())
        tag = next(found, tag)
    if is_step_folder(folder) and tag in (None, folder.name):
        return folder
    # DeepSpeed's layouts have the other tracker too, but no folder that it would name.
    if tag is None and (folder / "latest").is_file():
        tag = (folder / "latest").read_text(errors="replace").strip()
    elif tag is None and (folder / TRACKER).is_file():
        tag = (folder / TRACKER).read_text(errors="replace").strip()
        tag = f"iter_{int(tag):07}" if tag.isdecimal() else tag
    if tag and is_step_folder(folder / tag):
        return folder / tag
    fault = f"has no Megatron checkpoint {tag}" if tag else f"has neither `latest` nor {TRACKER}"
    others = listed(_step_folders(folder))
    raise UserError(f"{folder} {fault}." + f" Name one of its folders: {others}." * bool(others))


class MegatronSource(ModelSource):
    def __init__(
        self,
        folder: Path,
        tag: str | None = None,
        tokenizer: Tokenizer | None = None,
        training_state: bool = True,
        first_copy: bool = False,
    ) -> None:
        self.path = _choose_step_folder(folder, tag)
        self.description = str(self.path)
        try:
            contents = read_step_folder(self.path)
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise UserError(
                f"{self.path} is in no layout of Megatron's that we know ({error!r})."
            ) from None
        self.header = contents.header
        self.args = args_of(self.header, self.path)
        self.flavor = flavor_of(self.args)
        self.has_nvidias_tokenizer = has_nvidias_tokenizer(self.args)
        if self.header.get("checkpoint_version", 0) < 2:
            raise UserError(
                f"{self.path} has checkpoint_version {self.header.get('checkpoint_version', 0)}, "
                "which orders attention's rows in another way. Megatron itself reads it: load "
                "and save it there once."
            )
        # Megatron itself takes a release for weights alone, and counts from step 0.
        iteration = self.header.get("iteration")
        is_release = self.path.name == "release" or not isinstance(iteration, int)
        self.progress = None if is_release else _progress(self.header, self.args)
        info = self.header.get("universal_checkpoint_info") or {}
        self._stated_vocab_size: int | None = info.get("original_vocab_size")
        self._tokenizer = tokenizer or self.find_tokenizer()
        self._dtype = getattr(self.args.get("params_dtype"), "__name__", None)

        state = contents.optimizer if training_state else None
        if contents.headers and (training_state or not contents.ranks):
            state = read_zero_state(self.path, contents, parallel_sizes(self.args)[0])
        self._state = state.tensors if state else {}
        if not (contents.ranks or self._state):
            raise UserError(
                f"{self.path} lacks ZeRO-3's *_optim_states.pt, which hold its weights."
            )
        self._weights = contents.ranks
        self._training_state, self._first_copy = training_state, first_copy

        ranks = contents.ranks or self._state[MASTER]
        rows = ranks[0][EMBEDDING].shape[0] * len(ranks) if EMBEDDING in ranks[0] else 0
        padded = rows or self.args.get("padded_vocab_size", 0)
        self.model_config = read_args(self.args, self._vocab_size(padded), self.description)
        if self.model_config.tied and not first_copy and _tied_copies_differ(contents.ranks):
            logger.info(
                "In %s the output layer's copy of the tied embedding has drifted from it. Both "
                "are kept, as a model with untied embeddings.",
                self.path,
            )
            self.model_config = override(
                self.model_config, untie_embeddings_and_output_weights=True
            )
        self._layout = megatron_tensors(self.model_config, padded)
        self._homes = {ours: name for name, held in self._layout.items() for ours in held.rows}
        for ranks in (contents.ranks, *self._state.values()):
            self._check(ranks)
        self._check_copies(contents.ranks, list(self._layout))

        name = adam_name(self.args)
        if training_state and name and ADAM_KEYS[0] in self._state and state:
            step = self.header.get("iteration", 0) if state.step is None else state.step
            keys = {tensor: list(ADAM_KEYS) for tensor in self._homes}
            self.optimizer = SavedOptimizer(name, keys, {"step": step})

    def _check(self, ranks: Ranks) -> None:
        copy = OUTPUT if self.model_config.tied else None  # A last stage has its own.
        for tensors in ranks:
            check_inventory(
                self.description,
                {name: tensor.shape for name, tensor in tensors.items() if name != copy},
                {name: held.rank_shape(len(ranks)) for name, held in self._layout.items()},
            )

    def _check_copies(self, ranks: Ranks, names: list[str]) -> None:
        """Each tensor rank ran with its own copy, so no one model computes what they did."""
        drifted = [
            name
            for name in names
            if self._layout[name].split_axis is None
            and any(differ(ranks[0][name], rank[name]) for rank in ranks[1:])
        ]
        if drifted and not self._first_copy:
            raise UserError(
                f"In {self.path}, the tensor-parallel ranks hold different copies of "
                f"{listed(drifted)}, so no single model computes what that job did. To take rank "
                "0's all the same, run `megatron-lite convert --first-copy` and use its output."
            )

    def _vocab_size(self, padded: int) -> int:
        if self._stated_vocab_size:
            return self._stated_vocab_size
        size = self._tokenizer.vocab_size if self._tokenizer else self.args.get("vocab_size")
        if not size:
            raise UserError(
                f"{self.path} does not say how many of its {padded} embedding rows are padding, "
                "and its tokenizer was not found. Pass --tokenizer-model."
            )
        multiple = self.args.get("make_vocab_size_divisible_by", 128) * parallel_sizes(self.args)[0]
        if padded - multiple < size <= padded:
            return size
        logger.warning(
            "%s has %d embedding rows, which is not what a tokenizer of %d tokens is padded to. "
            "All rows are kept. Is it the right tokenizer?",
            *(self.path, padded, size),
        )
        return padded

    def _read(self, ranks: Ranks, name: str) -> "Tensor":
        home = self._homes[name]
        return self._layout[home].extract(name, [rank[home].read() for rank in ranks])

    def weight(self, name: str) -> "Tensor":
        import torch

        if MASTER not in self._state:
            return self._read(self._weights, name)
        master = self._read(self._state[MASTER], name)
        if not self._weights:
            self._check_copies(self._state[MASTER], [self._homes[name]])
            rounds = self._dtype in ITEM_SIZES and not self._training_state
            return master.to(getattr(torch, str(self._dtype))) if rounds else master
        # An optimizer says little about its layout, so the model's own copy vouches for it.
        rounded = self._read(self._weights, name)
        if not master.to(rounded.dtype).equal(rounded):
            raise UserError(
                f"In {self.path}, the master copy of {self._homes[name]} is not the model's "
                "weight, so the optimizer's state is from another step or run. Pass --finetune to "
                "take the weights alone, or move ZeRO's *_optim_states.pt files aside."
            )
        return master

    def optimizer_tensor(self, name: str, key: str) -> "Tensor":
        return self._read(self._state[key], name)

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def find_tokenizer(self) -> Tokenizer | None:
        """The one that the run named, if its files are found and fit the embedding."""
        beside = self.path.parent / "tokenizer"  # where `convert --to megatron` leaves it
        if is_saved_tokenizer(beside):
            return open_saved_tokenizer(beside)
        names = ("tokenizer_model", "vocab_file", "merge_file")
        files = {name: self._locate(self.args[name]) for name in names if self.args.get(name)}
        if not files or not all(files.values()):
            return None
        place, kind = next(iter(files.values())), self.args.get("tokenizer_type")
        meant = tokenizer_meanings("nvidia", kind, 0) if self.has_nvidias_tokenizer else {}
        try:
            found = load_tokenizer(build(TokenizerConfig, files | {"tokenizer_type": kind} | meant))
            if self._stated_vocab_size not in (None, found.vocab_size):
                raise UserError(f"It has {found.vocab_size} tokens, not {self._stated_vocab_size}.")
        except UserError as error:
            logger.warning("The run's tokenizer, %s, is not used. %s", place, error)
            return None
        logger.info("Using the tokenizer that the run named: %s", place)
        return found

    def _locate(self, named: str) -> str | None:
        places = [self.path / "tokenizer" / Path(named).name]
        run, save = self.path.absolute().parent, Path(self.args.get("save") or "/")
        if Path(named).is_absolute():
            places.append(Path(named))
        elif not save.is_absolute() and save.parts and run.match(str(save)):
            places.append(run.parents[len(save.parts) - 1] / named)  # where the job was started
        return next((str(place) for place in places if place.exists()), None)

    def hub_details(self) -> HubDetails:
        return HubDetails(dtype=self._dtype if self._dtype in ITEM_SIZES else None)


def _progress(header: dict[str, Any], args: dict[str, Any]) -> Progress:
    saved = header.get("opt_param_scheduler") or header.get("lr_scheduler") or {}
    schedule = {new: saved.get(new, saved.get(old)) for new, old in _SCHEDULE_KEYS.items()}
    for phase in ("warmup", "decay"):  # Megatron-DeepSpeed can count either in tokens.
        if tokens := saved.get(f"lr_{phase}_tokens"):
            schedule[f"lr_{phase}_steps"] = tokens / args["seq_length"]
    samples = args.get("consumed_train_samples") or 0
    return Progress(
        iteration=header["iteration"],
        consumed_samples=samples,
        consumed_tokens=header.get("tokens") or samples * (args.get("seq_length") or 0),
        schedule_samples=saved.get("num_steps", samples),
        schedule={key: value for key, value in schedule.items() if value is not None} or None,
    )


def _tied_copies_differ(ranks: Ranks) -> bool:
    with_copy = (rank for rank in ranks if EMBEDDING in rank and OUTPUT in rank)
    return any(differ(rank[EMBEDDING], rank[OUTPUT]) for rank in with_copy)
