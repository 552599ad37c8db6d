import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side and their models are tiny: more threads would only fight each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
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
def reference_data():
    """The folder of real tokenizers, corpora and Megatron files that docs/testing.md lists."""
    folder = os.environ.get("MEGATRON_LITE_TEST_DATA")
    if not folder:
        pytest.skip("set MEGATRON_LITE_TEST_DATA to the folder of reference data")
    return Path(folder).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("needs an accelerator")


def pytest_make_parametrize_id(val, argname):
    """Parallel workers must agree on the names of tests, and gzip's bytes hold the time."""
    return argname if isinstance(val, bytes) else None
