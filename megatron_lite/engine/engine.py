"""One training step and one evaluation pass, with the same result under every layout."""

import gc
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.engine.build import start_zero
from megatron_lite.engine.device import seed_dropout
from megatron_lite.engine.forward_backward import ForwardBackward
from megatron_lite.engine.layer_stats import LayerStats
from megatron_lite.engine.muon import ShardedMatrices
from megatron_lite.engine.pipeline import PipelineForwardBackward
from megatron_lite.engine.shards import Shards
from megatron_lite.engine.state import TrainingState
from megatron_lite.model.blocks.multi_token import shifted
from megatron_lite.model.micro_batch import MicroBatch, micro_batch, padded
from megatron_lite.model.objective import NEXT_TOKEN, LossTerm, Output
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.optim.muon import Muon
from megatron_lite.optim.sophia import Sophia
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import RunFailure
from megatron_lite.runtime.seeds import derive_seed
from megatron_lite.runtime.tracer import PerformanceTracer


@dataclass(frozen=True)
class StepResult:
    loss: float  # of the next token: the mean over all counted tokens of the global batch
    grad_norm: float  # before clipping; infinite if any gradient was not finite
    applied: bool
    other_terms: dict[str, float] = field(default_factory=dict)  # of the loss, before their weights
    expert_loads: dict[int, list[int]] = field(default_factory=dict)  # by layer: each one's tokens
    by_corpus: dict[str, tuple[float, int]] = field(default_factory=dict)  # summed loss, and tokens
    layer_stats: dict[str, dict[str, float]] = field(default_factory=dict)  # see LayerStats


class Engine:
    def __init__(
        self,
        model: TrainableModel,
        config: TrainConfig,
        dtype: torch.dtype,
        mesh: Mesh,
        tracer: PerformanceTracer,
    ) -> None:
        self.config, self.dtype, self.mesh = config, dtype, mesh
        gc.freeze()  # A full collection stalls a rank, and DeepSpeed starts with a dozen.
        self._zero = zero = start_zero(model, config, dtype, mesh)
        self._model, self.optimizer, self._loss_terms = model, zero.optimizer, model.loss_terms
        self._tracer, self._has_checked_optimizer = tracer, False
        self._forward_backward = (
            ForwardBackward(zero, tracer)
            if mesh.pipeline.size == 1
            else PipelineForwardBackward(zero, tracer, mesh, config, dtype)
        )
        shards = Shards(zero, mesh)
        self.state = TrainingState(model, shards, self.optimizer, config.optimizer.optimizer)
        if isinstance(self.optimizer, Muon):
            matrices = ShardedMatrices(shards.by_name, model.specs, mesh, config.optimizer)
            self.optimizer.map_matrices = matrices.map
            self.optimizer.tf32 = mesh.device.type != "cpu" and dtype != torch.float32

        # A factory may have given a group a rate of its own; the schedule keeps the ratio.
        self._lr_ratios = []
        for group in self.optimizer.param_groups:
            schedule = config.schedule
            peak = schedule.decoupled_lr if group.get("is_decoupled_lr") else schedule.lr
            self._lr_ratios.append(group["lr"] / peak if peak else 1.0)

    def train_step(
        self,
        batch: Batch,
        samples: range,
        iteration: int,
        lr: float,
        norm_limit: float,
        decoupled_lr: float,
        corpora: Sequence[str],
    ) -> StepResult | None:
        """`batch` is this rank's `samples`. A gradient norm above the limit cancels the update.

        None if no rank has a token to train on. The corpora's figures join the step's two sums.
        """
        mesh, layout = self.mesh, self.config.parallel
        batch = padded(batch, layout.sequence_parts)
        # Ranks that have the same tokens share a seed, which keeps what they replicate identical.
        owner = mesh.stage.rank if layout.sequence_parallel else mesh.gradients.rank
        seed = derive_seed(self.config.batch.seed, iteration, owner, mesh.pipeline.rank)
        seed_dropout(seed, mesh.device)
        own_counts = [term.count(batch) for term in self._loss_terms]
        own_tokens = np.bincount(batch.corpora, (batch.labels != IGNORED).sum(axis=1), len(corpora))
        totals = map(int, mesh.total([*own_counts, *own_tokens.tolist()], mesh.batch))
        counts = {term: max(1, next(totals)) for term in self._loss_terms}
        tokens = list(totals)
        if not any(tokens):
            return None
        if isinstance(self.optimizer, Sophia) and self.optimizer.wants_hessian_before(iteration):
            self._estimate_hessian(self.optimizer, batch, samples, counts[NEXT_TOKEN])

        for group, ratio in zip(self.optimizer.param_groups, self._lr_ratios, strict=True):
            group["lr"] = (decoupled_lr if group.get("is_decoupled_lr") else lr) * ratio
        clip = self.config.optimizer.clip_grad
        is_measured = self.config.logging.wants_layer_stats(iteration)
        stats = LayerStats(self._zero, self.state.shards) if is_measured else None
        outputs, norm = self._train(self._micro_batches(batch), counts, clip, norm_limit, stats)
        applied = math.isfinite(norm) and norm <= norm_limit
        if applied and not self._has_checked_optimizer:
            self.state.describe_optimizer()  # Refuse a user's optimizer now, not at the first save.
            self._has_checked_optimizer = True
        by_row = self._row_losses(outputs, batch)
        own = [
            float(by_row.sum()) if t is NEXT_TOKEN else self._sum_here(outputs, t) for t in counts
        ]
        own += np.bincount(batch.corpora, by_row, len(corpora)).tolist()
        sums = iter(mesh.total(own, mesh.world))
        means = {term.name: next(sums) / count for term, count in counts.items()}
        by_corpus = {
            name: (loss, n) for name, loss, n in zip(corpora, sums, tokens, strict=True) if n
        }
        loads = self._model.finish_step() if applied else {}
        loss, by_layer = means.pop(NEXT_TOKEN.name), stats.after_update() if stats else {}
        return StepResult(loss, norm, applied, means, loads, by_corpus, by_layer)

    def evaluate(self, batch: Batch, micro_batch_size: int | None = None) -> NDArray[np.float64]:
        """This rank's share of each row's summed loss. The shares of all ranks add up to it.

        Micro-batches of a given size run eagerly, or their shapes would make training's dynamic.
        """
        batch = padded(batch, self.config.parallel.sequence_parts)
        self._model.eval()
        batches = self._micro_batches(batch, training=False, size=micro_batch_size)
        with torch.compiler.set_stance("force_eager") if micro_batch_size else nullcontext():
            outputs = self._forward_backward.evaluate(batches)
        return self._row_losses(outputs, batch)

    @property
    def loss_scale(self) -> float | None:
        return self._zero.scaler.scale if self.dtype == torch.float16 else None

    def loss_scaler_state(self) -> dict[str, Any] | None:
        return self._zero.scaler.state()

    def restore_loss_scaler(self, state: dict[str, Any] | None) -> None:
        self._zero.scaler.restore(state)

    def finish_gathering(self) -> None:
        self._zero.finish_gathering()

    def close(self) -> None:
        self._zero.close()
        gc.unfreeze()

    def _train(
        self,
        batches: list[MicroBatch],
        counts: dict[LossTerm, int],
        clip: float,
        norm_limit: float,
        stats: LayerStats | None = None,
    ) -> tuple[list[Output], float]:
        """One step of the optimizer on these terms, each divided by its count, and its norm."""
        if not self._model.training:
            self._model.train()
        factors = {term.name: term.weight / count for term, count in counts.items()}
        outputs = self._forward_backward.train(batches, factors)
        with self._tracer.span("backward"):
            self._zero.finish_backward()
        if unknown := outputs[0].sums.keys() - {term.name for term in self._loss_terms}:
            raise RunFailure(
                f"The model gives a sum for {min(unknown)}, which its loss_terms lack."
            )
        if stats is not None:
            stats.before_update()
        with self._tracer.span("optimizer"):
            norm = self._zero.step(clip, norm_limit)
        self._zero.scaler.after_step(overflowed=not math.isfinite(norm))
        return outputs, norm

    def _row_losses(self, outputs: list[Output], batch: Batch) -> NDArray[np.float64]:
        """In fp64, so that the micro-batch size does not round them."""
        losses = self._on_host([output.token_losses for output in outputs])
        by_row = np.zeros(len(batch.labels))
        if len(losses):
            counted = (batch.labels[:, self._scored(batch)] != IGNORED).sum(axis=1)
            starts = counted.cumsum() - counted
            by_row[counted > 0] = np.add.reduceat(losses, starts[counted > 0])
        return by_row

    def _sum_here(self, outputs: list[Output], term: LossTerm) -> float:
        return float(self._on_host([output.sums.get(term.name) for output in outputs]).sum())

    def _on_host(self, values: Sequence[torch.Tensor | None]) -> NDArray[np.float64]:
        """Tensor ranks all have these values, so only the first keeps them."""
        found = [value.reshape(-1) for value in values if value is not None]
        if not found or self.mesh.tensor.rank > 0:
            return np.zeros(0)
        return torch.cat(found).cpu().double().numpy()

    def _micro_batches(
        self,
        batch: Batch,
        draws: NDArray[np.float32] | None = None,
        *,
        training: bool = True,
        size: int | None = None,
    ) -> list[MicroBatch]:
        size = size or self.config.batch.micro_batch_size
        depths = self.config.model.mtp_num_layers if training else 0
        ahead = [shifted(batch, depth + 1) for depth in range(depths)]

        def cut(rows: slice) -> MicroBatch:
            device, scored = self.mesh.device, self._scored(batch)
            further = tuple(micro_batch(seen, rows, device, None, scored) for seen in ahead)
            return replace(micro_batch(batch, rows, device, draws, scored), ahead=further)

        return [cut(slice(start, start + size)) for start in range(0, len(batch.tokens), size)]

    def _scored(self, batch: Batch) -> slice:
        """This context rank's run of each row."""
        rank, length = self.mesh.context.rank, batch.labels.shape[1] // self.mesh.context.size
        return slice(rank * length, (rank + 1) * length)

    def _estimate_hessian(self, sophia: Sophia, batch: Batch, samples: range, tokens: int) -> None:
        """The next-token term alone, on labels drawn from the model, by sample and not by rank."""
        seed, length = self.config.batch.seed, batch.labels.shape[1]
        draws = [np.random.default_rng([seed, n]).random(length, np.float32) for n in samples]
        sophia.hessian_tokens = tokens
        self._train(self._micro_batches(batch, np.stack(draws)), {NEXT_TOKEN: tokens}, 0, math.inf)
        sophia.hessian_tokens = None
