"""A rank like tests/run_jobs.py, in which the faults named in $FAULTS happen at chosen steps."""

import dataclasses
import json
import os
import signal

import torch
from deepspeed.accelerator import get_accelerator

from megatron_lite.engine.engine import Engine
from megatron_lite.model.decoder import Decoder
from megatron_lite.training.steps.saving import Saver
from tests.run_jobs import run_jobs


def inject(setattr, faults, rank=0):
    """`faults` maps a step to (rank, fault).

    A fault is a factor on that rank's loss, "raise", a signal's name, or "overdue": by that rank's
    clock alone, a rolling checkpoint is due.
    """
    train_step, forward, is_overdue = Engine.train_step, Decoder.forward, Saver.is_overdue
    factor, overdue = [1.0], [False]

    def faulty_step(engine, batch, samples, iteration, *rest):
        where, fault = faults.get(iteration, (None, None))
        if where == rank and fault == "raise":
            raise ZeroDivisionError("a fault on one rank")
        if where == rank and str(fault).startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
        overdue[0] = (where, fault) == (rank, "overdue")
        factor[0] = fault if where == rank and isinstance(fault, float) else 1.0
        return train_step(engine, batch, samples, iteration, *rest)

    def faulty_forward(model, batch, *rest, **options):
        if factor[0] != 1:  # The output layer must not apply the loss's factor ahead of time.
            batch = dataclasses.replace(batch, factors={})
        output = forward(model, batch, *rest, **options)
        return output._replace(
            sums={name: total * factor[0] for name, total in output.sums.items()}
        )

    setattr(Engine, "train_step", faulty_step)
    setattr(Decoder, "forward", faulty_forward)
    setattr(Saver, "is_overdue", lambda saver: overdue[0] or is_overdue(saver))


def allow_fp16(setattr):
    """Any CPU can compute in fp16 slowly, though DeepSpeed refuses most."""
    setattr(type(get_accelerator()), "is_fp16_supported", lambda _: True)


def keep_final_parameters(folder, rank):
    """Write each job's parameters, as this rank's forward pass sees them, to <run>-<rank>.pt."""
    models, create, close = {}, Engine.__init__, Engine.close

    def remembering(engine, model, *rest):
        models[engine] = model
        create(engine, model, *rest)

    def writing(engine):
        close(engine)  # which waits for the last weights
        tensors = {
            name: piece.parameter.detach().clone()
            for name, piece in models.pop(engine).pieces().items()
        }
        torch.save(tensors, f"{folder}/{os.path.basename(engine.config.checkpoint.save)}-{rank}.pt")

    Engine.__init__, Engine.close = remembering, writing


if __name__ == "__main__":
    own_rank = int(os.environ["RANK"])
    faults = json.loads(os.environ.get("FAULTS", "{}"))
    inject(setattr, {int(step): fault for step, fault in faults.items()}, own_rank)
    allow_fp16(setattr)
    if "PARAMETERS_TO" in os.environ:
        keep_final_parameters(os.environ["PARAMETERS_TO"], own_rank)
    run_jobs()
