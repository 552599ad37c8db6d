import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side and their models are tiny: more threads would only fight each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Child processes import this checkout from any folder.
ROOT = str(Path(__file__).resolve().parents[1])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))
for name in ("WB_PROJECT", "WANDB_PROJECT"):  # Either would send every test's run to W&B.
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data(request):
    """The folder of real tokenizers, corpora and Megatron files that docs/testing.md lists."""
    folder = os.environ.get("MEGATRON_LITE_TEST_DATA")
    if not folder:
        pytest.skip("set MEGATRON_LITE_TEST_DATA to the folder of reference data")
    return Path(request.config.invocation_params.dir, folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def empty_working_folder(tmp_path_factory):
    """In the checkout, a user's folder named `gpt2` or `run` would change what a name means."""
    with contextlib.chdir(tmp_path_factory.mktemp("cwd")):
        yield


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="run tests/gpu on the GPU")


def pytest_configure(config):
    if not config.getoption("--on-gpu"):  # Tests start more ranks than a host has GPUs.
        os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")


def pytest_collection_modifyitems(items):
    """The longest files go first, or one worker would run them alone at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_gpu_check.py", "test_combinations.py"))


def pytest_make_parametrize_id(val, argname):
    """Parallel workers must agree on the names of tests, and gzip's bytes hold the time."""
    return argname if isinstance(val, bytes) else None
