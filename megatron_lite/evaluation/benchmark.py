"""HumanEval and GSM8K from end to end: problems, samples, verdicts, scores."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.evaluation import gsm8k, humaneval
from megatron_lite.evaluation.config import EvaluateConfig, ExecutionConfig
from megatron_lite.evaluation.samples import beside, json_lines, read_samples
from megatron_lite.evaluation.sandbox import Sandbox
from megatron_lite.evaluation.scores import check_enough_samples, mean_pass_at_k
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

READERS: dict[str, Any] = {"gsm8k": gsm8k.read_problems, "humaneval": humaneval.read_problems}


def run_benchmark(config: EvaluateConfig) -> dict[str, Any] | None:
    """The scores, or None with --generate-only."""
    all_problems = READERS[config.task](config.problems[0])
    problems = dict(list(all_problems.items())[: config.limit])
    sandbox = None
    if config.task == "humaneval" and not config.generate_only:
        # Now, and not after hours of generation.
        sandbox = Sandbox(config.execution.timeout, config.execution.memory_mb).checked()

    details: dict[str, Any]
    if config.samples:
        completions = _given_samples(config.samples, all_problems, problems)
        counts = {task_id: len(texts) for task_id, texts in completions.items()}
        check_enough_samples(counts, max(config.k, default=1))
        details = {"samples_file": config.samples}
    else:
        from megatron_lite.evaluation.solving import solve  # Scoring a file needs no torch.

        completions, details = solve(config, problems)
        if config.generate_only:
            return None

    attempts = [
        (task_id, number, text)
        for task_id, texts in completions.items()
        for number, text in enumerate(texts)
    ]
    if sandbox:
        logger.info("Running %d programs.", len(attempts))
        programs = [problems[task_id].program(text) for task_id, _, text in attempts]
        failures = [run.failure for run in sandbox.run_all(programs, _workers(config.execution))]
        details["timed_out"] = failures.count("timed out")
    else:
        failures = [problems[task_id].failure(text) for task_id, _, text in attempts]

    passed: dict[str, list[bool]] = {task_id: [] for task_id in completions}
    verdicts = []
    for (task_id, number, _), failure in zip(attempts, failures, strict=True):
        passed[task_id].append(failure is None)
        name = task_id if sandbox else int(task_id)
        verdicts.append(
            {"task_id": name, "sample": number, "passed": failure is None, "failure": failure}
        )
    if config.output:
        write_text(beside(Path(config.output), "verdicts.jsonl"), json_lines(verdicts))

    first = {"pass@1": 1} if sandbox else {"accuracy": 1}
    ks = {f"pass@{k}": k for k in sorted(config.k)}
    names = ks if sandbox and ks else first | ks
    scores = {name: mean_pass_at_k(passed.values(), k) for name, k in names.items()}
    counted = {
        "problems": len(completions),
        "problems_in_file": len(all_problems),
        "samples": len(attempts),
        "passed": failures.count(None),
    }
    return scores | counted | details


def _given_samples(
    source: str, all_problems: Mapping[str, Any], problems: Mapping[str, Any]
) -> dict[str, list[str]]:
    found = read_samples(source, all_problems)
    completions = {task_id: found[task_id] for task_id in problems if task_id in found}
    if not completions:
        raise UserError(f"{source} has no sample of the first {len(problems)}. Raise --limit.")
    if len(completions) < len(problems):
        logger.warning(
            "%s has samples of only %d of the %d problems. The scores are of those alone.",
            *(source, len(completions), len(problems)),
        )
    return completions


def _workers(config: ExecutionConfig) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return config.workers or cores or 1
