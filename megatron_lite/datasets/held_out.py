"""The samples that a validation or a test scores: the same ones of a corpus, whatever the mix."""

from collections.abc import Iterable
from dataclasses import dataclass

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.data.batch import SampleStream
from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.parts import BlendSource, FilePart
from megatron_lite.data.blend.reader import SampleReader
from megatron_lite.data.blend.stream import Blend


@dataclass(frozen=True)
class ScoredCorpus:
    stream: SampleStream  # of this corpus alone
    samples: int  # how many of its first samples are scored
    weight: float  # in the mean over the corpora

    @property
    def name(self) -> str:
        return self.stream.corpora[0]


HeldOut = tuple[ScoredCorpus, ...]  # empty if nothing is scored


def scored(streams: Iterable[tuple[SampleStream, float]], batch: BatchConfig) -> HeldOut:
    """Of each corpus's stream and weight. No corpus's count depends on another, or on a weight."""
    corpora = []
    for stream, weight in streams if batch.eval_iters else ():
        count = min(batch.eval_iters * batch.eval_batch_size, stream.samples_per_epoch)
        tokens = stream.token_count(range(count))
        count = min(count, -(-count * batch.eval_tokens_per_corpus // tokens))
        corpora.append(ScoredCorpus(stream, count, weight))
    return tuple(corpora)


def held_out_text(
    sources: list[BlendSource], unscored: frozenset[str], reader: SampleReader, batch: BatchConfig
) -> HeldOut:
    """A file that gives no samples, such as one in `unscored`, leaves its weight to its corpus."""
    parts: dict[str, list[FilePart]] = {item.corpus: [] for item in sources}
    weights = dict.fromkeys(parts, 0.0)
    for item in sources:
        weights[item.corpus] += float(item.share)
        if item.part.content not in unscored and item.part.sample_count(batch.seq_length):
            parts[item.corpus].append(item.part)

    def stream(corpus: str) -> Blend:
        order = SampleOrder.for_evaluation(corpus, parts[corpus], batch.seq_length)
        return Blend(order, reader, sum(order.phases[0].mix[corpus].values()))

    return scored(((stream(corpus), weights[corpus]) for corpus in parts if parts[corpus]), batch)
