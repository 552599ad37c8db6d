"""DeepSpeed. Its private attributes are touched nowhere else."""

import logging
import os
import sys

if sys.platform == "darwin":  # Apple's GPU has no float64, in which ranks sum their counts.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")

# A filter, because DeepSpeed sets its logger's level as it is imported, and logs at once.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
