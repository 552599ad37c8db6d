"""DeepSpeed. Its private attributes are touched nowhere else."""

import logging

# A filter, because DeepSpeed sets its logger's level as it is imported, and logs at once.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
