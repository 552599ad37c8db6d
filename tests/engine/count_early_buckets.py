"""tests/run_jobs.py, which also prints how many buckets left before each backward pass ended."""

import runpy

from megatron_lite.engine.gradient_sums import GradientSums

finish = GradientSums._finish


def counting_finish(self, **options):
    print(f"early buckets: {len(self._sent)} of {len(self._buckets)}", flush=True)
    finish(self, **options)


GradientSums._finish = counting_finish
runpy.run_module("tests.run_jobs", run_name="__main__")
