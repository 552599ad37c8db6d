"""`megatron-lite evaluate`: perplexity, multiple choice, HumanEval or GSM8K."""

import logging
from collections.abc import Sequence
from typing import Any

from megatron_lite.config.options import build, flag, options_of
from megatron_lite.config.parsing.flags import parse_flags
from megatron_lite.evaluation import config as sections
from megatron_lite.evaluation.config import EvaluateConfig
from megatron_lite.evaluation.output_files import check_output_files, output_files
from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import Problems, counted

logger = logging.getLogger(__name__)

SCORES_VERSION = 1


def run(argv: Sequence[str]) -> None:
    given = parse_flags(EvaluateConfig, argv, "evaluate")
    config = build(EvaluateConfig, given)
    _check(config)
    if idle := [flag(name) for name in given if name in _idle_options(config)]:
        logger.warning("This evaluation makes no use of %s.", ", ".join(idle))
    files = output_files(config)
    if not files and config.scores_samples and not config.samples:
        logger.info("Without --output, the samples are not saved and cannot be resumed.")

    scores: dict[str, Any] | None
    if config.task == "perplexity":
        from megatron_lite.evaluation.perplexity import measure_perplexity

        scores = measure_perplexity(config)
    elif config.task == "multiple-choice":
        from megatron_lite.evaluation.stored_choices import measure_choices

        scores = measure_choices(config)
    else:
        from megatron_lite.evaluation.benchmark import run_benchmark

        scores = run_benchmark(config)
    if scores is not None:
        print(_summary(scores))
        if files:
            header = {"version": SCORES_VERSION, "task": config.task}
            write_json(files.scores, header | scores)


def _check(config: EvaluateConfig) -> None:
    problems = Problems()
    if bool(config.load.model) == bool(config.samples):
        problems.add("Pass either --model, or --samples with a file of a model's answers.")
    with problems.collect():
        if files := output_files(config):
            check_output_files(files, config)
    if config.scores_samples:
        _check_benchmark(config, problems)
    elif config.samples:
        problems.add(f"{config.task.capitalize()} is measured on a --model, and not on --samples.")
    problems.raise_if_any()


def _check_benchmark(config: EvaluateConfig, problems: Problems) -> None:
    asked = config.prompting
    if len(config.problems) > 1:
        problems.add(f"--problems takes one file for {config.task}.")
    if config.generate_only and (config.samples or not config.output):
        problems.add("--generate-only needs --model, and an --output to save the samples beside.")
    runs_code = config.task == "humaneval" and not config.generate_only
    if runs_code and not config.execution.allow_code_execution:
        problems.add(
            "HumanEval runs generated code, in a sandbox that docs/evaluation.md describes. Pass "
            "--allow-code-execution, or save the samples with --generate-only and score them "
            "elsewhere."
        )
    if config.samples:
        return
    with problems.collect():
        config.sampling.check()
    if (k := max(config.k, default=1)) > config.sampling.num_samples:
        problems.add(
            f"pass@{k} needs at least {k} samples of every problem, and --num-samples is "
            f"{config.sampling.num_samples}. Raise that, or lower --k."
        )
    if (asked.shots or asked.shots_from) and config.task != "gsm8k":
        problems.add("--shots and --shots-from are for gsm8k.")
    elif bool(asked.shots) != bool(asked.shots_from):
        problems.add("--shots and --shots-from go together: how many examples, and from where.")
    if asked.chat is False and (asked.system or asked.chat_template):
        problems.add("--system and --chat-template are for chats. Leave --no-chat out.")


def _idle_options(config: EvaluateConfig) -> set[str]:
    generating = {*options_of(sections.SamplingConfig), *options_of(sections.PromptingConfig)}
    idle: set[str] = set()
    if config.task != "humaneval" or config.generate_only:
        idle.update(options_of(sections.ExecutionConfig))
    if config.task == "perplexity":
        return idle | generating | {"k", "limit", "generate_only"}
    idle.update(options_of(sections.PerplexityConfig))
    if config.task == "multiple-choice":
        return (idle - {"seq_length"}) | generating | {"k", "generate_only"}
    if config.samples:
        idle.update(generating, options_of(sections.LoadConfig))
    elif config.temperature == 0:
        idle.update(["top_k", "top_p", "seed"])
    return idle


def _summary(scores: dict[str, Any]) -> str:
    if "tasks" in scores:
        return "\n".join(
            "  ".join([f"{task}:", *(f"{metric} {value:.4f}" for metric, value in each.items())])
            for task, each in scores["tasks"].items()
        )
    if "perplexity" in scores:
        form = "perplexity {perplexity:.4f}  loss {loss:.6f}  tokens {tokens:,}"
        parts = scores["by_source"] if len(scores["by_source"]) > 1 else {}
        lines = [f"  {source}: {form.format(**part)}" for source, part in parts.items()]
        return "\n".join([form.format(**scores), *lines])
    names = [name for name in scores if name == "accuracy" or name.startswith("pass@")]
    lines = [f"{name} {scores[name]:.4f}" for name in names]
    lines.append(
        f"{scores['passed']:,} of {counted(scores['samples'], 'sample')} passed, on "
        f"{scores['problems']:,} of {counted(scores['problems_in_file'], 'problem')}"
    )
    # What lowers the score through no fault of the model belongs beside it.
    if cut := scores.get("cut_off"):
        lines.append(f"{counted(cut, 'sample')} cut off by --max-new-tokens")
    if outgrew := scores.get("outgrew_context"):
        lines.append(f"{counted(outgrew, 'sample')} longer than the model's context")
    if unsolvable := scores.get("unsolvable"):
        lines.append(f"{counted(len(unsolvable), 'problem')} whose canonical solution fails")
    return "\n".join(lines)
