"""Where each of Megatron's checkpoint layouts keeps its arguments and tensors."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.formats.megatron.adam import Named, read_adam_state
from megatron_lite.formats.megatron.names import plain_name
from megatron_lite.formats.tensor_files.stored import Readable, StoredTensor, damaged
from megatron_lite.formats.tensor_files.torch_reader import load_pickle, load_torch_file
from megatron_lite.runtime.errors import UserError, listed

if TYPE_CHECKING:
    from torch import Tensor

Ranks = list[dict[str, Readable]]  # by tensor rank, then by plain name
TRACKER = "latest_checkpointed_iteration.txt"
EMBEDDING, OUTPUT = "word_embeddings.weight", "output_layer.weight"
_NO_WEIGHT = re.compile(r"_extra_state|inv_freq$|^(optimizer|rng_state|rerun_state|chained_\d)")


@dataclass
class OptimizerState:
    tensor_size: int
    tensors: dict[str, Ranks] = field(default_factory=dict)  # by MASTER and ADAM_KEYS
    step: float | None = None

    def add(self, key: str, rank: int, tensors: Iterable[tuple[str, Readable]]) -> None:
        ranks = self.tensors.setdefault(key, [{} for _ in range(self.tensor_size)])
        _add_tensors(ranks[rank], tensors)


@dataclass
class Contents:
    """One step's folder."""

    header: dict[str, Any]  # the first rank's entries, such as the iteration
    ranks: Ranks  # empty under ZeRO-3, where only the optimizer's files hold weights
    # DeepSpeed's layouts: each model-parallel rank's entries, and its parameters' plain names.
    headers: list[dict[str, Any]] = field(default_factory=list)
    file_prefixes: dict[str, str] = field(default_factory=dict)
    optimizer: OptimizerState | None = None  # where it is saved beside the weights

    def parameter_name(self, name: str) -> str:
        """A pipeline calls a parameter by the number of its layer file."""
        number, _, rest = name.partition(".")
        if number == "tied_modules":
            return plain_name(rest.partition(".")[2])
        return plain_name(self.file_prefixes[number] + rest if number.isdecimal() else name)


def _add_tensors(rank: dict[str, Readable], tensors: Iterable[tuple[str, Readable]]) -> None:
    """A pipeline saves a tied embedding a second time, where it serves as the output layer."""
    for name, tensor in tensors:
        if name == OUTPUT:  # Multi-token prediction has that copy beside an untied output layer.
            rank[name] = tensor
        rank.setdefault(OUTPUT if name == EMBEDDING and name in rank else name, tensor)


def is_step_folder(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*")) or any(folder.glob("*.distcp"))


def read_step_folder(folder: Path) -> Contents:
    if any(folder.glob("*.distcp")):
        return _read_distributed(folder)
    if any(folder.glob("*mp_rank_*_states.pt")):
        return _read_deepspeed(folder)
    return _read_rank_folders(folder)


def args_of(header: Any, where: object) -> dict[str, Any]:
    args = getattr(header.get("args"), "state", None) if isinstance(header, dict) else None
    if not isinstance(args, dict):
        raise UserError(f"{where} has no Megatron args, so its architecture is unknown.")
    return args


def parallel_sizes(args: dict[str, Any]) -> tuple[int, int]:
    return args.get("tensor_model_parallel_size", 1), args.get("pipeline_model_parallel_size", 1)


def load_all(paths: list[Path]) -> list[Any]:
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise UserError(f"The checkpoint is missing the shard {listed(missing)}. Copy it again.")
    return [load_torch_file(path) for path in paths]


def _flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, StoredTensor]]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _flatten(value, f"{prefix}{key}.")
    elif isinstance(tree, StoredTensor) and not _NO_WEIGHT.search(prefix[:-1]):
        yield plain_name(prefix[:-1]), tree


def _read_deepspeed(folder: Path) -> Contents:
    stage_3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    pattern = "zero_pp_rank_0_" * stage_3 + "mp_rank_{:02}_model_states.pt"
    (header,) = load_all([folder / pattern.format(0)])
    tensor_size, stages = parallel_sizes(args_of(header, folder))
    others = load_all([folder / pattern.format(i) for i in range(1, tensor_size * stages)])
    contents = Contents(header, [], [header, *others])
    if header.get("module") is None:
        _read_layer_files(folder, tensor_size, contents)
    elif not stage_3:
        contents.ranks = [dict(_flatten(saved["module"])) for saved in contents.headers]
    return contents


def _read_layer_files(folder: Path, tensor_size: int, contents: Contents) -> None:
    """Versions differ in which numbers they skip, so a file is known by what it holds."""
    files = folder.glob("layer_*-model_*-model_states.pt")
    numbers = sorted({int(path.name.split("-")[0].removeprefix("layer_")) for path in files})
    contents.ranks = [{} for _ in range(tensor_size)]
    layer_files: list[int] = []
    for number in numbers:
        pattern = f"layer_{number:02}-model_{{:02}}-model_states.pt"
        saved = load_all([folder / pattern.format(rank) for rank in range(tensor_size)])
        prefix = "final_layernorm." if "weight" in saved[0] else ""
        if any("query" in name for name in saved[0]):
            prefix = f"layers.{len(layer_files)}."
            layer_files.append(number)
        contents.file_prefixes[str(number)] = prefix
        for rank, tensors in zip(contents.ranks, saved, strict=True):
            _add_tensors(rank, _flatten(tensors, prefix))
    wanted = args_of(contents.header, folder)["num_layers"]
    if len(layer_files) < wanted:
        gaps = [f"layer_{number:02}-*" for number in range(2, wanted + 2) if number not in numbers]
        raise UserError(
            f"{folder} has files for {len(layer_files)} of its {wanted} layers: it is missing "
            f"the shard {listed(gaps)}. Copy it again."
        )


def _read_rank_folders(folder: Path) -> Contents:
    first = min(folder.glob("mp_rank_*"))
    (header,) = load_all([first / "model_optim_rng.pt"])
    args = args_of(header, folder)
    tensor_size, stage_count = parallel_sizes(args)
    suffixes = [f"_{stage:03}" for stage in range(stage_count)] if stage_count > 1 else [""]
    ranks: Ranks = [{} for _ in range(tensor_size)]
    if isinstance(args.get("num_experts"), int):
        return Contents(
            header, [_with_experts(folder, args, r, suffixes) for r in range(tensor_size)]
        )
    state, is_readable = OptimizerState(tensor_size), True
    for rank in range(tensor_size):
        stages = load_all([folder / f"mp_rank_{rank:02}{s}/model_optim_rng.pt" for s in suffixes])
        for saved, weights in zip(stages, _weights_by_stage(stages), strict=True):
            _add_tensors(ranks[rank], weights.items())
            if (adam := read_adam_state(saved.get("optimizer"), weights)) is None:
                is_readable = False
                continue
            found, state.step = adam
            for key, tensors in found.items():
                state.add(key, rank, tensors.items())
    return Contents(header, ranks, optimizer=state if is_readable else None)


def _with_experts(
    folder: Path, args: dict[str, Any], rank: int, suffixes: list[str]
) -> dict[str, Readable]:
    """A tensor rank's weights. Each expert rank has a file, and numbers its experts from 0."""
    size, tensor_size = args.get("expert_model_parallel_size", 1), parallel_sizes(args)[0]
    if args.get("expert_tensor_parallel_size") not in (None, tensor_size):
        raise UserError(
            f"{folder} splits its experts over another number of tensor ranks than its other "
            "layers. Save it in Megatron with --ckpt-format torch_dist, which we read at any size."
        )
    found: dict[str, Readable] = {}
    for part in range(size):
        names = [f"mp_rank_{rank:02}{stage}" + f"_{part:03}" * (size > 1) for stage in suffixes]
        first = part * args["num_experts"] // size
        for weights in _weights_by_stage(
            load_all([folder / n / "model_optim_rng.pt" for n in names])
        ):
            own: list[tuple[str, Readable]] = []
            for name, tensor in weights.items():
                if expert := re.fullmatch(r"(.*\.experts\.)(\d+)(\..*)", name):
                    own.append((f"{expert[1]}{first + int(expert[2])}{expert[3]}", tensor))
                elif part == 0:
                    own.append((name, tensor))
            _add_tensors(found, own)
    return found


def _weights_by_stage(stages: list[dict[str, Any]]) -> list[Named]:
    """Interleaved stages hold several chunks, which take turns. Each numbers its layers from 0."""
    chunks = [key for key in stages[0] if re.fullmatch(r"model\d*", key)]
    found: list[Named] = [{} for _ in stages]
    layers = 0
    for key in sorted(chunks, key=lambda key: (len(key), key)):
        for stage, weights in zip(stages, found, strict=True):
            before = layers
            for name, tensor in _flatten(stage[key]):
                if numbered := re.fullmatch(r"layers\.(\d+)(\..*)", name):
                    layer = before + int(numbered[1])
                    name, layers = f"layers.{layer}{numbered[2]}", max(layers, layer + 1)
                weights.setdefault(name, tensor)
    return found


@dataclass(frozen=True)
class _Chunk:
    path: Path
    extent: range  # the bytes of an embedded torch.save file
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class _ChunkedTensor:
    """One tensor of a distributed checkpoint, which may stack it by layer and by expert."""

    shape: tuple[int, ...]
    index: tuple[int, ...]  # in the stack
    chunks: list[_Chunk]  # that hold parts of it

    def read(self) -> "Tensor":
        joined, filled, depth = None, 0, len(self.index)
        for chunk in self.chunks:
            inside = tuple(at - start for at, start in zip(self.index, chunk.offsets, strict=False))
            piece = load_torch_file(chunk.path, chunk.extent).read().view(chunk.sizes)[inside]
            joined = piece.new_empty(self.shape) if joined is None else joined
            place = zip(chunk.offsets[depth:], piece.shape, strict=True)
            joined[tuple(slice(start, start + size) for start, size in place)] = piece
            filled += piece.numel()
        if joined is None or filled != math.prod(self.shape):
            raise damaged(self.chunks[0].path.with_name(".metadata"), "a tensor has holes")
        return joined


def _unstacked(name: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> dict[str, Readable]:
    pattern = re.sub(r"^layers\.(?=\D)", "layers.{}.", name)
    pattern = pattern.replace("experts.experts.", "experts.{}.")
    depth = pattern.count("{}")
    parts: dict[tuple[int, ...], list[_Chunk]] = {}
    for chunk in chunks:
        sides = zip(chunk.offsets[:depth], chunk.sizes, strict=False)
        for index in itertools.product(*(range(start, start + size) for start, size in sides)):
            parts.setdefault(index, []).append(chunk)
    return {
        pattern.format(*index): _ChunkedTensor(shape[depth:], index, own)
        for index, own in parts.items()
    }


def _read_distributed(folder: Path) -> Contents:
    if not (folder / ".metadata").is_file():
        raise UserError(f"{folder} lacks the hidden file .metadata. Copy the folder as a whole.")
    index = load_pickle(folder / ".metadata").state
    places = {}
    ends: dict[Path, int] = {}
    for key, stored in index["storage_data"].items():
        path, start = folder / Path(stored.state["relative_path"]).name, stored.state["offset"]
        extent = range(start, start + stored.state["length"])
        places[key.state["fqn"], key.state.get("offset")] = path, extent
        ends[path] = max(ends.get(path, 0), extent.stop)
    for path, end in ends.items():
        if not path.is_file():
            raise UserError(f"The checkpoint is missing the shard {path}. Copy it again.")
        if path.stat().st_size < end:
            raise damaged(path, f"its index expects {end:,} bytes")

    tensors: dict[str, Readable] = {}
    for key, entry in index["state_dict_metadata"].items():
        if entry.state is None or _NO_WEIGHT.search(key):  # Entries of plain bytes have no state.
            continue
        stated = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"]]
        chunks = [_Chunk(*places[key, at], at, sizes) for at, sizes in stated]
        tensors |= _unstacked(plain_name(key), entry.state["size"], chunks)
    common = places.get(("common_state/shard_0_1", None))
    header = load_torch_file(*common)[0] if common else load_all([folder / "common.pt"])[0]
    return Contents(header, [tensors])
