"""Files of `torch.save`, read without running any code that they name and without their tensors.

`torch.load` will not do: its safe mode rejects Megatron's files, and it reads or maps all of them.
"""

import io
import pickle
import re
import struct
import sys
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from megatron_lite.formats.tensor_files.stored import ITEM_SIZES, StoredTensor, damaged
from megatron_lite.runtime.errors import UserError

STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
}
_STORAGE_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()}
_INTEGER_SIZES = {"LongStorage": 8, "IntStorage": 4, "ByteStorage": 1, "BoolStorage": 1}
_UNZIPPED_MAGIC = 0x1950A86A20F9469CFC6C

# What checkpoints are known to name beside their tensors. Each becomes an Inert class.
_EXPECTED = re.compile(
    r"""(megatron|deepspeed|transformer_engine|apex|pathlib)\..*
    | torch\.distributed\.checkpoint\.(metadata|filesystem|planner)\.\w+
    | torch\.(\w+Storage|storage\.\w+Storage|(b?float|u?int)\w*|bool|device|Tensor)
    | torch\.(serialization\._get_layout|nn\.functional\.\w+|_C\._nn\.gelu)
    | numpy\.(dtype|ndarray|_?core\.multiarray\.(_reconstruct|scalar))
    | (builtins|__builtin__)\.(set|frozenset|slice|bytes|bytearray|list|dict|int|long|float)
    | argparse\.Namespace | _codecs\.encode | _io\.BytesIO | signal\.Signals
    | collections\.defaultdict | datetime\.timedelta""",
    re.VERBOSE,
)


class Inert:
    """Stands in for a class or function that a pickle names, and only keeps what it is given."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """A subclass of dict is filled in this way."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, records: dict[str, range]) -> None:
        super().__init__(file)
        self.path = path
        self.records = records  # where each storage's bytes lie in the file
        self.dtypes: dict[str, str] = {}  # of the storages that were met

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch.Size":
                return tuple
            case "torch._utils._rebuild_tensor_v2":
                return lambda *parts: self._tensor(*parts[:4])
            case "torch._utils._rebuild_tensor_v3":  # for dtypes that have no storage class
                return lambda *parts: self._tensor((parts[6].__name__, parts[0][1]), *parts[1:4])
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor._rebuild_from_type_v2":  # a tensor that was given attributes
                return lambda rebuild, _class, parts, _attributes: rebuild(*parts)
            case full_name if _EXPECTED.fullmatch(full_name):
                return type(name, (Inert,), {})
        raise UserError(
            f"{self.path} names {module}.{name}, which has no place in a checkpoint. Nothing in "
            "the file was run. If you trust it, save it again without that object."
        )

    def persistent_load(self, saved: Any) -> tuple[str, range]:
        _, storage_class, key, *_ = saved
        self.dtypes[key] = _STORAGE_DTYPES.get(storage_class.__name__, storage_class.__name__)
        return self.dtypes[key], self.records[f"data/{key}"]

    def _tensor(self, storage: tuple[str, range], start: int, shape: Any, strides: Any) -> Any:
        dtype, record = storage
        size = ITEM_SIZES.get(dtype, 1)
        tensor = StoredTensor(
            self.path, record.start + start * size, dtype, tuple(shape), tuple(strides)
        )
        if start < 0 or tensor.offset + tensor.span * size > record.stop:
            raise ValueError("a tensor is larger than its storage")
        return tensor


@contextmanager
def _reading(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        try:
            yield file
        except UserError:
            raise
        except Exception as error:  # Broken pickles raise errors of nearly every kind.
            raise damaged(path, f"{type(error).__name__}: {error}") from None


def load_pickle(path: Path) -> Any:
    with _reading(path) as file:
        return _Unpickler(file, path, {}).load()


def load_torch_file(path: Path, extent: range | None = None) -> Any:
    """What was saved, with StoredTensor for tensors. `extent`: the bytes of an embedded file."""
    with _reading(path) as file:
        extent = extent or range(path.stat().st_size)
        window = _EmbeddedFile(file, extent)
        if window.read(1) == pickle.PROTO:
            file.seek(extent.start)
            return _load_unzipped(file, path)
        with zipfile.ZipFile(window) as archive:
            members = {info.filename.split("/", 1)[-1]: info for info in archive.infolist()}
            pickled = archive.read(members.pop("data.pkl"))
        records = {}
        for name, info in members.items():
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was compressed after it was saved")
            window.seek(info.header_offset + 26)  # the lengths of the name and the padding
            lengths = struct.unpack("<HH", window.read(4))
            start = file.tell() + sum(lengths)
            records[name] = range(start, start + info.file_size)
        return _Unpickler(io.BytesIO(pickled), path, records).load()


def _load_unzipped(file: IO[bytes], path: Path) -> Any:
    """PyTorch before 1.6: three short pickles, the content, its storages' keys, their data."""
    if _Unpickler(file, path, {}).load() != _UNZIPPED_MAGIC:
        raise ValueError("torch.save did not write it")
    for _ in range(2):
        _Unpickler(file, path, {}).load()
    start = file.tell()
    survey = _Unpickler(file, path, defaultdict(lambda: range(sys.maxsize)))
    survey.load()
    records, item_sizes = {}, ITEM_SIZES | _INTEGER_SIZES
    for key in _Unpickler(file, path, {}).load():
        size = int.from_bytes(file.read(8), "little") * item_sizes[survey.dtypes[key]]
        records[f"data/{key}"] = range(file.tell(), file.seek(size, io.SEEK_CUR))
    if file.tell() > path.stat().st_size:
        raise ValueError("it ends early")
    file.seek(start)
    return _Unpickler(file, path, records).load()


class _EmbeddedFile(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: IO[bytes], extent: range) -> None:
        self.file, self.extent = file, extent
        self.seek(0)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self.extent.start, self.file.tell(), self.extent.stop)[whence]
        return self.file.seek(max(self.extent.start, origin + offset)) - self.extent.start

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(max(0, min(len(buffer), self.extent.stop - self.file.tell())))
        buffer[: len(data)] = data
        return len(data)
