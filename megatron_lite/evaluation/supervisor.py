"""Run one untrusted program under limits: a request on stdin, a verdict on stdout, both JSON.

`sandbox` starts this file as a script, once for each program, so it imports nothing of ours.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import sys
import time
import types
from typing import Any, NoReturn

NEW_USER, NEW_PID, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000  # unshare(2)
SET_CHILD_SUBREAPER = 36  # prctl(2)
MEGABYTE = 2**20
REASON_LENGTH = 300


def enter_namespaces() -> bool:
    """Leave the network, and have the next child start a process table of its own."""
    if sys.platform != "linux":
        return False
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(NEW_USER | NEW_PID | NEW_NETWORK) != 0:
        return False
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return True


def set_limit(kind: int, value: int) -> None:
    inherited = resource.getrlimit(kind)[1]
    if inherited != resource.RLIM_INFINITY:
        value = min(value, inherited)
    resource.setrlimit(kind, (value, value))


def become_program(request: dict[str, Any], output: int, report: int) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if sys.platform != "darwin":  # macOS refuses this limit.
        set_limit(resource.RLIMIT_AS, request["memory_mb"] * MEGABYTE)
    set_limit(resource.RLIMIT_FSIZE, request["output_mb"] * MEGABYTE)
    set_limit(resource.RLIMIT_CORE, 0)
    signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])

    # A real module, which dataclasses and pickle look up; not __main__, so demo blocks stay idle.
    module = sys.modules["program"] = types.ModuleType("program")
    write, leave = os.write, os._exit  # The program may replace these.
    try:
        exec(compile(request["source"], "<program>", "exec"), module.__dict__)
        # An exit status proves nothing, since a program can choose it. Only this line passes one.
        write(report, request["proof"].encode())
    except BaseException as error:  # SystemExit too: the tests did not run to their end.
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")[:REASON_LENGTH]
        write(report, reason.encode(errors="replace"))
    finally:
        leave(0)


def watch(request: dict[str, Any]) -> str | None:
    """Run the program in a child. Returns why it failed, or None if it ran to its end."""
    output, output_end = os.pipe()
    report, report_end = os.pipe()
    program = os.fork()
    if program == 0:
        become_program(request, output_end, report_end)

    deadline = time.monotonic() + request["clock_seconds"]
    printed = 0
    while time.monotonic() < deadline:
        ended, status = os.waitpid(program, os.WNOHANG)
        ready = select.select([output, report], [], [], 0 if ended else 0.02)[0]
        if report in ready:
            text = os.read(report, 4 * REASON_LENGTH).decode(errors="replace")
            return None if text == request["proof"] else text
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return "timed out" if code == -signal.SIGPROF else f"ended early with status {code}"
        if output in ready:
            printed += len(os.read(output, MEGABYTE))
            if printed > request["output_mb"] * MEGABYTE:
                return "printed too much"
    return "timed out"


def kill_descendants() -> None:
    import psutil

    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()


def main() -> None:
    request = json.load(sys.stdin)
    isolated = request["isolate"] and enter_namespaces()
    if isolated:
        # The child is the namespace's first process: when it ends, the kernel ends all the others.
        if first := os.fork():
            os.waitpid(first, 0)
            return
    elif sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children.
    failure = watch(request)
    if not isolated:
        kill_descendants()
    print(json.dumps({"failure": failure, "isolated": isolated}), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # Shutting the interpreter down would take as long as most programs.
