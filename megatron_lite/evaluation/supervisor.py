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
import struct
import sys
import time
import types
from typing import Any, NoReturn

NEW_USER, NEW_PID, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000  # unshare(2)
NEW_MOUNTS = 0x20000
SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVILEGES = 36, 38  # prctl(2)
MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, MOUNT_READ_ONLY = 442, -100, 0x8000, 1  # mount_setattr(2)
CAPABILITY_VERSION = 0x20080522  # capset(2)
# landlock(7). Each version of its interface can deny more, and we deny all that we know of.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
FILE_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
EXECUTE, WRITE_FILE, READ_FILE, READ_FOLDER = 1, 2, 4, 8
TRUNCATION_VERSION, TCP_VERSION, SIGNALS_VERSION = 3, 4, 6
DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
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


def call(function: str, *arguments: int | bytes | None) -> int:
    """A function of the C library, with its failure as an exception."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount_read_only(own_folders: list[str], megabytes: int) -> None:
    """Landlock does not guard permissions and times of files. This does, in a user namespace."""
    call("unshare", NEW_MOUNTS)
    attributes = struct.pack("4Q", MOUNT_READ_ONLY, 0, 0, 0)
    call("syscall", MOUNT_SETATTR, AT_FDCWD, b"/", AT_RECURSIVE, attributes, len(attributes))
    for folder in own_folders:
        os.makedirs(folder, exist_ok=True)
        call("mount", b"tmpfs", os.fsencode(folder), b"tmpfs", 0, b"size=%dm" % megabytes)
    call("capset", struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24))  # So it cannot be undone.


def confine_files(request: dict[str, Any], isolated: bool) -> None:
    """From here on this process reads only request["readable"], and writes only in its folder."""
    version = call("syscall", CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    if version < (1 if isolated else TRUNCATION_VERSION):
        raise OSError("Landlock is missing or too old")
    own_folders = [os.getcwd()]
    if isolated:
        own_folders.insert(0, "/dev/shm")  # for multiprocessing's semaphores
        mount_read_only(own_folders, request["memory_mb"])
        os.chdir(own_folders[-1])

    everything = 2 ** max(n for since, n in FILE_RIGHTS_BY_VERSION.items() if since <= version) - 1
    # Namespaces already take these away: TCP, and signals and abstract sockets to other processes.
    others = [3 * (version >= since and not isolated) for since in (TCP_VERSION, SIGNALS_VERSION)]
    denied = struct.pack("3Q", everything, *others)
    ruleset = call("syscall", CREATE_RULESET, denied, len(denied), 0)
    granted = {
        path: EXECUTE | READ_FILE | READ_FOLDER * os.path.isdir(path)
        for path in request["readable"]
    }
    granted |= dict.fromkeys(DEVICES, READ_FILE | WRITE_FILE)
    for path, rights in (granted | dict.fromkeys(own_folders, everything)).items():
        with contextlib.suppress(OSError):  # What cannot be granted stays denied.
            descriptor = os.open(path, os.O_PATH)
            call("syscall", ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    call("prctl", SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def set_limit(kind: int, value: int) -> None:
    inherited = resource.getrlimit(kind)[1]
    if inherited != resource.RLIM_INFINITY:
        value = min(value, inherited)
    resource.setrlimit(kind, (value, value))


def become_program(request: dict[str, Any], isolated: bool, output: int, report: int) -> NoReturn:
    try:
        if request["readable"] is not None:
            confine_files(request, isolated)
    except OSError as error:
        os.write(report, f"not confined: {error}".encode())
        os._exit(0)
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


def watch(request: dict[str, Any], isolated: bool) -> str | None:
    """Run the program in a child. Returns why it failed, or None if it ran to its end."""
    output, output_end = os.pipe()
    report, report_end = os.pipe()
    program = os.fork()
    if program == 0:
        become_program(request, isolated, output_end, report_end)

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
    failure = watch(request, isolated)
    if not isolated:
        kill_descendants()
    print(json.dumps({"failure": failure, "isolated": isolated}), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # Shutting the interpreter down would take as long as most programs.
