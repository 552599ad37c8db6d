import os
import socket
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from megatron_lite.evaluation.sandbox import Sandbox, readable_paths
from megatron_lite.runtime.errors import UserError
from tests.support import ROOT


@pytest.fixture(params=[True, False], ids=["namespaces", "plain"])
def sandbox(request):
    sandbox = Sandbox(isolate=request.param)
    if request.param and not sandbox.run("").isolated:
        pytest.skip("this system allows no user namespaces")
    return sandbox


def confined(sandbox):
    sandbox = replace(sandbox, readable=readable_paths())
    if (failure := sandbox.run("").failure) and failure.startswith("not confined"):
        pytest.skip("this system has no Landlock")
    return sandbox


def test_a_program_neither_sees_home_nor_changes_any_file(sandbox, tmp_path, monkeypatch):
    home, project = tmp_path / "home", tmp_path / "project"
    for folder in (home, project):
        folder.mkdir()
        (folder / "file").write_text("mine")
    (tmp_path / "link").symlink_to(home)
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    # Only its being home hides it here, and not that it is in a temporary folder.
    monkeypatch.setattr("megatron_lite.evaluation.sandbox._PRIVATE", ())
    monkeypatch.delenv("TMPDIR", raising=False)
    attempts = [
        *("open(home + '/file')", "os.listdir(home)", "os.remove(home + '/file')"),
        *("open(project + '/../link/file')", "os.link(home + '/file', 'copy')"),
        *("open(project + '/file', 'w')", "os.truncate(project + '/file', 0)"),
        *("os.rename(project + '/file', project + '/other')", "os.mkdir(project + '/new')"),
        "subprocess.run(['rm', project + '/file'], check=True)",
        *["os.chmod(home + '/file', 0)"] * sandbox.isolate,
    ]
    source = f"""
import os, subprocess
home, project = {str(home)!r}, {str(project)!r}
assert open(project + "/file").read() == "mine"
for attempt in {attempts}:
    try:
        eval(attempt)
    except (OSError, subprocess.CalledProcessError):
        continue
    raise AssertionError(attempt)
"""
    assert confined(sandbox).run(source).failure is None
    assert [path.read_text() for path in (*home.iterdir(), *project.iterdir())] == ["mine"] * 2
    assert sandbox.run(source).failure == "AssertionError: open(home + '/file')"


def test_a_confined_program_has_python_and_a_folder_even_if_both_are_in_home(sandbox, tmp_path):
    confined(sandbox)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    (packages / "installed.py").touch()
    (packages / "psutil").symlink_to(psutil.__path__[0])
    program = """
import installed, os, sqlite3, subprocess, sys
open("own", "w").close()
subprocess.run([sys.executable, "-c", "import installed"], stdout=subprocess.DEVNULL, check=True)
os.listdir(sys.prefix)
"""
    code = f"""
from megatron_lite.evaluation.sandbox import Sandbox
print(Sandbox(isolate={sandbox.isolate}).checked().run({program!r}).failure)
"""
    own = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    said = subprocess.check_output([tmp_path / "bin/python", "-c", code], env=os.environ | own)
    assert said.decode().strip() == f"PermissionError: [Errno 13] Permission denied: '{tmp_path}'"


@pytest.mark.parametrize(
    ("source", "failure"),
    [
        ("assert 1 + 1 == 2", None),
        ("print('ünï')\nif __name__ == '__main__': raise ValueError", None),
        ("assert 1 + 1 == 3", "AssertionError"),
        ("def f(:", "SyntaxError"),
        ("x = '\0'", "null bytes"),
        ("x = '\ud800'", "UnicodeEncodeError"),
        ("input()", "EOFError"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("import os; os._exit(0)", "ended early"),
        ("""import os; print('{"failure": null}', flush=True); os._exit(0)""", "ended early"),
        ("while True: print('x' * 10000)", "printed too much"),
        ("open('big', 'wb').write(bytes(17 * 2**20))", "File too large"),
    ],
)
def test_only_a_program_that_reaches_its_end_passes(sandbox, source, failure):
    found = sandbox.run(source).failure
    assert found is None if failure is None else failure in found


def test_time_is_counted_on_the_cpu_and_then_on_the_clock(sandbox):
    brief = replace(sandbox, cpu_seconds=0.2)
    assert brief.run("while True: pass").failure == "timed out"
    assert brief.run("import time; time.sleep(0.3)").failure is None
    assert brief.run("import time; time.sleep(60)").failure == "timed out"


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the limit")
def test_memory_is_limited(sandbox):
    source = "bytes(300 * 2**20)"
    assert sandbox.run(source).failure is None
    assert replace(sandbox, memory_mb=200).run(source).failure == "MemoryError"


def test_the_whole_standard_library_works(sandbox):
    source = """
import dataclasses, hashlib, multiprocessing, os, pickle, shutil, subprocess, sys, tempfile
@dataclasses.dataclass
class Point:
    x: "int"
assert pickle.loads(pickle.dumps(Point(1))) == Point(1)
shutil.rmtree(tempfile.mkdtemp())
assert subprocess.check_output([sys.executable, "-Sc", "print(3)"]) == b"3\\n"
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]
"""
    assert sandbox.run(source).failure is None
    if sandbox.isolate:  # Only a namespace gives it a /dev/shm of its own, for semaphores.
        assert confined(sandbox).run(source).failure is None


def test_a_program_has_a_folder_of_its_own_and_none_of_our_variables(sandbox, monkeypatch):
    monkeypatch.setenv("MADE_UP_SECRET", "1")
    source = """
import os
assert "MADE_UP_SECRET" not in os.environ and os.listdir() == []
open("left", "w").close()
raise ValueError(os.getcwd())
"""
    folders = {sandbox.run(source).failure.removeprefix("ValueError: ") for _ in range(2)}
    assert len(folders) == 2
    assert all(os.path.isabs(folder) and not os.path.exists(folder) for folder in folders)


def test_there_is_no_network_where_there_are_namespaces(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        verdict = sandbox.run(f"import socket; socket.create_connection({server.getsockname()})")
    assert verdict.failure is None if not sandbox.isolate else "unreachable" in verdict.failure


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can find a process that left its group")
@pytest.mark.parametrize("ending", ["", "while True: pass"])
def test_no_process_is_left_behind(sandbox, tmp_path, ending):
    beats = tmp_path / "beats"
    source = f"""
import os, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        for _ in range(1000):
            with open({str(beats)!r}, "a") as file:
                file.write(".")
            time.sleep(0.01)
    os._exit(0)
while not os.path.exists({str(beats)!r}):
    time.sleep(0.01)
{ending}
"""
    replace(sandbox, cpu_seconds=0.3).run(source)
    seen = beats.read_text()
    time.sleep(0.2)
    assert beats.read_text() == seen


def test_a_sandbox_that_fails_everything_is_refused():
    with pytest.raises(UserError, match=r"misjudged.*--memory-mb"):
        Sandbox(memory_mb=1).checked()


def test_a_sandbox_that_passes_everything_is_refused(monkeypatch):
    passed = Sandbox(isolate=False).run("")
    monkeypatch.setattr(Sandbox, "run", lambda self, source: passed)
    with pytest.raises(UserError, match="a wrong one passed"):
        Sandbox().checked()


def test_missing_namespaces_are_announced(caplog):
    Sandbox(isolate=False).checked(allow_file_access=True)
    assert "may reach the network" in caplog.text
