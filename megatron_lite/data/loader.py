"""Reading batches ahead of the training loop."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from megatron_lite.data.batch import Batch, SampleStream

_BATCHES_AHEAD = 2


@contextmanager
def prefetch(stream: SampleStream, ranges: Iterable[range]) -> Iterator[Iterator[Batch]]:
    """The batch of each range, read by a thread. An error is raised at the batch that has it."""

    def batches() -> Iterator[Batch]:
        waiting: deque[Future[Batch]] = deque()
        for samples in ranges:
            waiting.append(thread.submit(stream.batch, samples))
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch")
    try:
        yield batches()
    finally:
        thread.shutdown(cancel_futures=True)
