"""The launcher behind launch_local.sh: start_ranks.py COUNT COMMAND...

torchrun would listen on every interface, and kill ranks that take over 30 seconds to save. Here the
ranks meet on loopback. SIGTERM, SIGHUP and SIGUSR1 ask them to save and stop; SIGUSR2 kills them.
"""

import os
import signal
import socket
import subprocess
import sys
import time

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 5  # after a rank has failed, for the others to report why


def start(count: int, command: list[str]) -> list[subprocess.Popen[bytes]]:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    shared = dict(os.environ, MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    shared.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    return [
        subprocess.Popen(command, env=dict(shared, RANK=str(rank), LOCAL_RANK=str(rank)))
        for rank in range(count)
    ]


def supervise(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Wait for all ranks, and give the exit status of the first that fails."""

    def send(number: int) -> None:
        for rank in ranks:
            rank.send_signal(number)

    signal.signal(signal.SIGUSR2, lambda *_: send(signal.SIGKILL))
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: send(signal.SIGUSR1))

    failure, deadline = 0, float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        if not failure and (failure := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + GRACE_SECONDS
            if failure < 0:  # A killed rank, as for lack of memory, says nothing itself.
                name = signal.Signals(-failure).name
                print(f"Rank {statuses.index(failure)} was ended by {name}.", file=sys.stderr)
        if None not in statuses:
            return 128 - failure if failure < 0 else failure
        if time.monotonic() > deadline:
            send(signal.SIGKILL)
        time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(supervise(start(int(sys.argv[1]), sys.argv[2:])))
