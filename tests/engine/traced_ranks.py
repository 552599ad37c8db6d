"""As run_jobs.py, but --compile only traces the layers. Generating their code takes minutes."""

from megatron_lite.training import models
from tests.run_jobs import run_jobs

if __name__ == "__main__":
    models.COMPILE_BACKEND = "aot_eager"
    run_jobs()
