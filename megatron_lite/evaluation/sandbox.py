"""Run generated programs apart from each other and from us. docs/evaluation.md has the limits."""

import contextlib
import json
import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

SUPERVISOR = Path(__file__).with_name("supervisor.py")
# Time is counted on the CPU, so that a busy machine changes no score. The clock only has to catch
# programs that wait.
CLOCK_FACTOR = 5
START_UP_SECONDS = 30
# Its imports need shared libraries, which may lie in a folder that the sandbox hides.
_RIGHT_PROGRAM = "import _hashlib, json, zlib\nassert json.loads('2') == len(bytes(2**20)) >> 19"
# A program may read the system and Python, and nothing in these or in a home folder.
_PRIVATE = ("/home", "/root", "/run", "/tmp", "/var/tmp", "/dev")
_PYTHON_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")


@dataclass(frozen=True)
class Verdict:
    failure: str | None  # None: the program ran to its last line
    isolated: bool  # whether it had network and process namespaces of its own


@dataclass(frozen=True)
class Sandbox:
    cpu_seconds: float = 3.0
    memory_mb: int = 4096
    output_mb: int = 16  # what it prints, and each file that it writes
    isolate: bool = True
    readable: list[str] | None = None  # None: the program can read and change all your files

    def checked(self, *, allow_file_access: bool = False) -> "Sandbox":
        """The strictest sandbox that works here, shown to tell a right program from a wrong one."""
        if os.name != "posix":
            raise UserError("Running generated code needs Linux or macOS. Score the samples there.")
        sandbox, verdict = replace(self, readable=readable_paths())._working()
        obstacle = verdict.failure
        if obstacle is not None:
            sandbox, verdict = replace(self, readable=None)._working()
        if verdict.failure is not None:
            raise UserError(
                "No score could be trusted: the sandbox misjudged a known program "
                f"({verdict.failure}). Check --timeout and --memory-mb."
            )
        if obstacle is not None:
            if not allow_file_access:
                raise UserError(
                    f"This system cannot keep generated code from your files ({obstacle}): that "
                    "needs Linux with Landlock. Score the samples on such a system, or pass "
                    "--allow-file-access, best in a container that holds nothing of value."
                )
            logger.warning("Generated code can read and change your files (%s).", obstacle)
        if not verdict.isolated:
            logger.warning(
                "This system gives programs no namespaces of their own, so generated code may "
                "reach the network and your other processes."
            )
        return sandbox

    def _working(self) -> tuple["Sandbox", Verdict]:
        """With namespaces if they work, and the verdict on the known programs."""
        for sandbox in (self, replace(self, isolate=False)):
            verdict = sandbox.run(_RIGHT_PROGRAM)
            if verdict.failure is None:
                if sandbox.run("assert 1 + 1 == 3").failure is None:
                    verdict = replace(verdict, failure="a wrong one passed")
                break
        return sandbox, verdict

    def run_all(self, sources: Iterable[str], workers: int) -> list[Verdict]:
        pool = ThreadPoolExecutor(workers)
        try:
            return list(pool.map(self.run, sources))
        finally:
            pool.shutdown(cancel_futures=True)

    def run(self, source: str) -> Verdict:
        clock_seconds = self.cpu_seconds * CLOCK_FACTOR
        request = vars(self) | {
            "source": source,
            "proof": secrets.token_hex(16),
            "clock_seconds": clock_seconds,
        }
        with (
            tempfile.TemporaryDirectory(prefix="program-", ignore_cleanup_errors=True) as folder,
            subprocess.Popen(
                [sys.executable, "-B", "-s", "-P", str(SUPERVISOR)],
                cwd=folder,
                env=_environment(folder),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ) as process,
        ):
            try:
                answer, errors = process.communicate(
                    json.dumps(request).encode(), clock_seconds + START_UP_SECONDS
                )
            except subprocess.TimeoutExpired:
                return Verdict("timed out", isolated=False)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not answer:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            return Verdict(f"its supervisor ended: {last_line or 'killed'}", isolated=False)
        return Verdict(**json.loads(answer))


def _environment(folder: str) -> dict[str, str]:
    # Some clusters' Pythons find their own shared libraries only through this variable.
    libraries = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    return libraries | {
        "HOME": folder,
        "TMPDIR": folder,
        "PATH": os.defpath,
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # A program that depends on a set's order gets one verdict.
        "OMP_NUM_THREADS": "1",
    }


def readable_paths() -> list[str]:
    """Landlock can only grant, so this lists everything that lies beside a private folder."""
    import pwd

    homes = [os.environ.get(name) for name in ("HOME", "HF_HOME", "TMPDIR")]
    with suppress(KeyError):  # A container can run as a user without a name.
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    private = {Path(name).resolve() for name in filter(None, (*_PRIVATE, *homes))} - {Path("/")}
    # Python itself is often installed in a home folder.
    prefixes = {sys.prefix, sys.base_prefix}
    needed = [
        *(Path(prefix, part) for prefix in prefixes for part in _PYTHON_PARTS),
        *map(Path, site.getsitepackages()),
        *map(Path, filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))),
    ]
    python = [
        path for path in needed if not any(each.is_relative_to(path.resolve()) for each in private)
    ]
    return [str(path) for path in (*_beside(Path("/"), private), *python)]


def _beside(folder: Path, private: set[Path]) -> Iterator[Path]:
    for path in folder.iterdir() if os.access(folder, os.R_OK) else ():
        if path in private or os.path.islink(path):  # A link's target is judged where it lies.
            continue
        if any(each.is_relative_to(path) for each in private):
            yield from _beside(path, private)
        else:
            yield path
