"""Run generated programs apart from each other and from us. docs/evaluation.md has the limits."""

import contextlib
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

SUPERVISOR = Path(__file__).with_name("supervisor.py")
# Time is counted on the CPU, so that a busy machine changes no score. The clock only has to catch
# programs that wait.
CLOCK_FACTOR = 5
START_UP_SECONDS = 30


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

    def checked(self) -> "Sandbox":
        """The strictest sandbox that works here, shown to tell a right program from a wrong one."""
        if os.name != "posix":
            raise UserError("Running generated code needs Linux or macOS. Score the samples there.")
        for sandbox in (self, replace(self, isolate=False)):
            right = sandbox.run("import json\nassert json.loads('2') == len(bytes(2**20)) >> 19")
            if right.failure is None and sandbox.run("assert 1 + 1 == 3").failure is not None:
                if not right.isolated:
                    logger.warning(
                        "This system gives programs no namespaces of their own, so generated code "
                        "can reach the network and your other processes."
                    )
                return sandbox
        raise UserError(
            "No score could be trusted: the sandbox misjudged a known program "
            f"({right.failure or 'a wrong one passed'}). Check --timeout and --memory-mb."
        )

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
