"""A rank that is killed as soon as a file matches the glob in KILL_AT."""

import glob
import os
import signal
import threading
import time

from tests.run_jobs import run_jobs


def watch():
    while not glob.glob(os.environ["KILL_AT"]):
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=watch, daemon=True).start()
    run_jobs()
