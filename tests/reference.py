"""Training in plain one-process PyTorch: no DeepSpeed, no chunks, no micro-batches."""

import numpy as np
import torch
import torch.nn.functional as F

from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.initial_weights import initial_weight
from megatron_lite.training.plan.prepare import prepare_run

NEWTON_SCHULZ = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": list(
        zip(
            (4.0848, 3.9505, 3.7418, 2.8769, 2.8366),
            (-6.8946, -6.3029, -5.5913, -3.1427, -3.0525),
            (2.9270, 2.6377, 2.3037, 1.2046, 1.2012),
            strict=True,
        )
    ),
}


def random_decoder(config, seed=0, scale=1.0):
    model = Decoder(config)
    return model.load(lambda name: initial_weight(model.specs[name], seed, name) * scale).train()


def tensors_of(model, tensors=None):
    """Views of the weights by checkpoint name, or those made earlier, with their gradients now."""
    pieces = model.pieces()
    tensors = tensors or {name: p.of(p.parameter.detach()) for name, p in pieces.items()}
    for name, piece in pieces.items():
        gradient = piece.parameter.grad
        tensors[name].grad = None if gradient is None else piece.of(gradient)
    return tensors


class Sophia:
    """Algorithm 3 of the paper, with the denominator of its authors' code."""

    def __init__(self, tensors, config):
        self.tensors, self.config = tensors, config
        self.m = {name: torch.zeros_like(p) for name, p in tensors.items()}
        self.h = {name: torch.zeros_like(p) for name, p in tensors.items()}

    def estimate(self, tokens):
        beta = self.config.sophiag_beta2
        for name, p in self.tensors.items():
            self.h[name] = beta * self.h[name] + (1 - beta) * tokens * p.grad**2

    def step(self, lr):
        config, clipped = self.config, []
        for name, p in self.tensors.items():
            self.m[name] = config.sophiag_beta1 * self.m[name] + (1 - config.sophiag_beta1) * p.grad
            ratio = self.m[name].abs() / (config.sophiag_rho * self.h[name] + config.sophiag_eps)
            p -= lr * config.weight_decay * (p.ndim > 1) * p
            p -= lr * self.m[name].sign() * ratio.clamp(max=1)
            clipped.append((ratio >= 1).flatten())
        return torch.cat(clipped).float().mean().item()


class FromTorch:
    def __init__(self, tensors, config):
        def group(keep, decay):
            return {"params": [p for p in tensors.values() if keep(p)], "weight_decay": decay}

        groups = [group(lambda p: p.ndim > 1, config.weight_decay), group(lambda p: p.ndim < 2, 0)]
        adam = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_eps}
        if config.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(groups, momentum=config.sgd_momentum)
        else:
            kind = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
            self.optimizer = kind(groups, **adam)

    def step(self, lr):
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()


class Lion:
    """Algorithm 2 of arXiv:2302.06675."""

    def __init__(self, tensors, config):
        self.tensors, self.config = tensors, config
        self.m = {name: torch.zeros_like(p) for name, p in tensors.items()}

    def step(self, lr):
        first, second = self.config.lion_beta1, self.config.lion_beta2
        for name, p in self.tensors.items():
            decay = self.config.weight_decay * (p.ndim > 1)
            p -= lr * ((first * self.m[name] + (1 - first) * p.grad).sign() + decay * p)
            self.m[name] = second * self.m[name] + (1 - second) * p.grad


class Muon:
    """Equations 1, 2 and 4 of arXiv:2502.16982, with Newton-Schulz done on the singular values."""

    def __init__(self, tensors, config):
        self.config = config
        self.matrices = {n: p for n, p in tensors.items() if p.ndim == 2 and "layers." in n}
        self.m = {name: torch.zeros_like(p) for name, p in self.matrices.items()}
        kind = Lion if config.muon_scalar_optimizer == "lion" else FromTorch
        self.rest = kind({n: p for n, p in tensors.items() if n not in self.matrices}, config)
        self.stacks = {}  # the names in each matrix that is orthogonalized
        for name in self.matrices:
            first = name if config.muon_split_gate_up else name.replace(".up.", ".gate.")
            if not config.muon_split_qkv:
                first = first.replace(".key.", ".query.").replace(".value.", ".query.")
            self.stacks.setdefault(first, []).append(name)

    def step(self, lr):
        self.rest.step(lr)
        mu = self.config.muon_momentum
        for names in self.stacks.values():
            parts = [self.matrices[name] for name in names]
            for name, p in zip(names, parts, strict=True):
                self.m[name] = mu * self.m[name] + p.grad
            direction = torch.cat([self.m[name] for name in names])
            if self.config.muon_nesterov:
                direction = mu * direction + torch.cat([p.grad for p in parts])
            u, s, v = torch.linalg.svd(direction.double(), full_matrices=False)
            s = s / (s.norm() + 1e-7)
            table = NEWTON_SCHULZ[self.config.muon_coefficient_type]
            for step in range(self.config.muon_ns_steps):
                a, b, c = table[step % len(table)]
                s = a * s + b * s**3 + c * s**5
            ratio = len(direction) / direction.shape[1]
            modes = {"unit_rms_norm": ratio, "shape_scaling": max(ratio, 1)}
            scale = modes.get(self.config.muon_scale_mode, max(direction.shape)) ** 0.5
            update = self.config.muon_extra_scale_factor * scale * ((u * s) @ v).float()
            for p, own in zip(parts, update.split([len(p) for p in parts]), strict=True):
                p -= lr * (own + self.config.weight_decay * p)


def train_plainly(arguments):
    """The losses, gradient norms and final weights that these arguments of `train` should give."""
    plan = prepare_run(read_requests(arguments)[0], 1)
    config = plan.config
    model = random_decoder(config.model, config.batch.seed)
    tensors = tensors_of(model)
    kind = {"sophiag": Sophia, "muon": Muon, "lion": Lion}.get(
        config.optimizer.optimizer, FromTorch
    )
    optimizer = kind(tensors, config.optimizer)
    result = {"loss": [], "grad_norm": [], "clipped": [], "weights": tensors}

    def logits_of(batch):
        model.zero_grad()
        if batch.documents is None:
            return model.head.logits(model.transform(torch.tensor(batch.tokens)))
        alone = [  # Each document runs by itself, so no mask is involved.
            model.transform(torch.tensor(tokens[None, documents == number]))
            for tokens, documents in zip(batch.tokens, batch.documents, strict=True)
            for number in np.unique(documents)
        ]
        return model.head.logits(torch.cat(alone, dim=1).view(*batch.tokens.shape, -1))

    consumed = 0
    for step in range(plan.batches.total_iterations):
        samples = range(consumed, consumed + plan.batches.size_at(consumed))
        batch = plan.datasets.train.batch(samples)
        labels, interval = torch.tensor(batch.labels), config.optimizer.sophiag_hessian_interval
        lr, consumed = plan.schedule.lr(consumed), samples.stop
        if plan.batches.is_skipped(step + 1):
            continue
        if kind is Sophia and interval and step % interval == 0:
            logits = logits_of(batch)
            streams = [np.random.default_rng([config.batch.seed, n]) for n in samples]
            draws = torch.tensor(np.stack([s.random(labels.shape[1], np.float32) for s in streams]))
            drawn = (logits.softmax(-1).cumsum(-1) <= draws[..., None]).sum(-1)
            F.cross_entropy(logits[labels >= 0], drawn[labels >= 0]).backward()
            tensors_of(model, tensors)
            optimizer.estimate((labels >= 0).sum())
        loss = F.cross_entropy(logits_of(batch).flatten(0, 1), labels.flatten())
        loss.backward()
        tensors_of(model, tensors)
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), config.optimizer.clip_grad or 1e30)
        with torch.no_grad():
            result["clipped"].append(optimizer.step(lr))
        result["loss"].append(loss.item())
        result["grad_norm"].append(norm.item())
    return result
