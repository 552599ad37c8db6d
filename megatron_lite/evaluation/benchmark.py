"""HumanEval and GSM8K from end to end: problems, samples, verdicts, scores."""

import logging
import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron_lite.evaluation import gsm8k, humaneval
from megatron_lite.evaluation.config import EvaluateConfig, ExecutionConfig
from megatron_lite.evaluation.output_files import output_files
from megatron_lite.evaluation.samples import json_lines, read_samples
from megatron_lite.evaluation.sandbox import Sandbox
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import UserError, counted, listed

logger = logging.getLogger(__name__)

Failures = dict[str, list[str | None]]  # for each task, why each sample failed; None if it passed
READERS: dict[str, Any] = {"gsm8k": gsm8k.read_problems, "humaneval": humaneval.read_problems}


def run_benchmark(config: EvaluateConfig) -> dict[str, Any] | None:
    """The scores, or None with --generate-only."""
    all_problems = READERS[config.task](config.problems[0])
    problems = dict(list(all_problems.items())[: config.limit])
    sandbox = None
    if config.task == "humaneval" and not config.generate_only:
        # Now, and not after hours of generation.
        asked = config.execution
        sandbox = Sandbox(asked.timeout, asked.memory_mb)
        sandbox = sandbox.checked(allow_file_access=asked.allow_file_access)

    details: dict[str, Any]
    if config.samples:
        completions = _given_samples(
            config.samples, all_problems, problems, max(config.k, default=1)
        )
        details = {"samples_file": config.samples}
    else:
        from megatron_lite.evaluation.solving import solve  # Scoring a file needs no torch.

        completions, details = solve(config, problems)
        if config.generate_only:
            return None

    if sandbox:
        failures, troubles = _run_programs(problems, completions, sandbox, config.execution)
        details |= troubles
    else:
        failures = {
            task_id: [problems[task_id].failure(text) for text in texts]
            for task_id, texts in completions.items()
        }
    if files := output_files(config):
        files.discard_scores()  # So that a kill cannot leave them beside the new verdicts.
        _write_verdicts(files.verdicts, failures, config.task)

    passed = [[failure is None for failure in of_task] for of_task in failures.values()]
    ks = {"accuracy": 1} if config.task == "gsm8k" else {}
    ks |= {f"pass@{k}": k for k in sorted(config.k)}
    scores = {  # Each problem counts once, however many samples it has.
        name: fmean(pass_at_k(len(of_task), sum(of_task), k) for of_task in passed)
        for name, k in (ks or {"pass@1": 1}).items()
    }
    counted = {
        "problems": len(passed),
        "problems_in_file": len(all_problems),
        "samples": sum(map(len, passed)),
        "passed": sum(map(sum, passed)),
    }
    return scores | counted | details


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - right, k)) / draws


def _run_programs(
    problems: Mapping[str, humaneval.CodeProblem],
    completions: dict[str, list[str]],
    sandbox: Sandbox,
    config: ExecutionConfig,
) -> tuple[Failures, dict[str, Any]]:
    """Also gives the signs that a low score is not the model's fault."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

    def run(bodies: dict[str, list[str]]) -> Failures:
        programs = [problems[task].program(text) for task in bodies for text in bodies[task]]
        verdicts = iter(sandbox.run_all(programs, config.workers or cores or 1))
        return {task: [next(verdicts).failure for _ in bodies[task]] for task in bodies}

    logger.info("Running %s.", counted(sum(map(len, completions.values())), "program"))
    failures = run(completions)
    kinds = Counter(str(failure).split(":")[0] for found in failures.values() for failure in found)
    if invalid := kinds["SyntaxError"] + kinds["IndentationError"] + kinds["TabError"]:
        logger.warning(
            "Not valid Python after the prompt: %s. Were they cut off, or did they lose their "
            "indentation?",
            counted(invalid, "sample"),
        )
    solutions = {
        task: [solution]
        for task, found in failures.items()
        if None not in found and (solution := problems[task].solution)
    }
    unsolvable = {task: failure for task, [failure] in run(solutions).items() if failure}
    if unsolvable:
        logger.warning(
            "The canonical solution fails for %s. Check --problems, --timeout and --memory-mb.",
            listed(f"{task} ({failure})" for task, failure in unsolvable.items()),
        )
    counts = {"timed_out": kinds["timed out"], "invalid_python": invalid}
    return failures, counts | {"unsolvable": list(unsolvable)}


def _write_verdicts(path: Path, failures: Failures, task: str) -> None:
    rows = (
        {"task_id": int(task_id) if task == "gsm8k" else task_id, "sample": number}
        | {"passed": failure is None, "failure": failure}
        for task_id, found in failures.items()
        for number, failure in enumerate(found)
    )
    write_text(path, json_lines(rows))


def _given_samples(
    source: str, all_problems: Mapping[str, Any], problems: Mapping[str, Any], k: int
) -> dict[str, list[str]]:
    found = read_samples(source, all_problems)
    if missing := [task_id for task_id in problems if task_id not in found]:
        covered = list(problems).index(missing[0])
        limit = f"--limit {covered}" if covered else "--limit N"
        raise UserError(
            f"{source} has no sample of {len(missing):,} of the {counted(len(problems), 'problem')}"
            f": {listed(missing)}. Add them (an empty completion counts as wrong), or score only "
            f"the first problems with {limit}."
        )
    fewest = min(problems, key=lambda task_id: len(found[task_id]))
    if len(found[fewest]) < k:
        raise UserError(
            f"pass@{k} needs at least {k} samples of every problem, and task {fewest} has "
            f"{len(found[fewest])}. Lower --k, or generate more samples."
        )
    return {task_id: found[task_id] for task_id in problems}
