"""Have a model attempt a benchmark's problems."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from megatron_lite.backends.language_model import LanguageModel
from megatron_lite.evaluation import gsm8k, humaneval
from megatron_lite.evaluation.config import EvaluateConfig, PromptingConfig
from megatron_lite.evaluation.generation import Generator
from megatron_lite.evaluation.loading import load_model
from megatron_lite.evaluation.output_files import output_files
from megatron_lite.evaluation.prompts import ChatPrompts, Prompt, has_chat_template, text_prompt
from megatron_lite.evaluation.reasoning import OPENING
from megatron_lite.evaluation.samples import START_AFRESH, open_saved_samples, sample_name
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import digest

logger = logging.getLogger(__name__)


def solve(
    config: EvaluateConfig, problems: Mapping[str, Any]
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Each task's completions, and what the scores should say of how they were made."""
    examples = _solved_examples(config.prompting, problems)
    model = load_model(config.load)
    chat = _wants_chat(config, model)
    prompts = _prompts(problems, examples, model, config.prompting, chat)
    settings = _settings(config, model, chat)
    sampling = config.sampling
    wanted = {
        sample_name(task_id, number): (task_id, number)
        for task_id in problems
        for number in range(sampling.num_samples)
    }
    digests = {task_id: digest(prompt.tokens) for task_id, prompt in prompts.items()}

    with open_saved_samples(output_files(config), settings, overwrite=config.overwrite) as saved:
        missing = {}
        for name, (task_id, _) in wanted.items():
            if name not in saved.rows:
                missing[name] = prompts[task_id]
            elif saved.rows[name].get("prompt_digest") != digests[task_id]:
                raise UserError(
                    f"The samples beside {config.output} are of another prompt for task {task_id}: "
                    f"the problems, the examples or the template changed. {START_AFRESH}"
                )
        done = len(wanted) - len(missing)
        how = "through the chat template" if chat else "as plain text"
        logger.info("Asking %s. Samples saved already: %d of %d.", how, done, len(wanted))
        for batch in Generator(model, sampling, config.temperature).batches(missing):
            rows = {}
            for sample in batch:
                task_id, number = wanted[sample.name]
                text = _opened_reasoning(sample.prompt) + sample.text
                row = {"task_id": task_id, "sample": number, "completion": text}
                if config.task == "gsm8k":
                    row["task_id"] = int(task_id)
                elif chat:
                    row["completion"] = problems[task_id].completion_of(text)
                    row["reply"] = text
                rows[sample.name] = row | {
                    "ended_by": sample.ended_by,
                    "outgrew_context": sample.forgotten > 0,
                    "prompt_digest": digests[task_id],
                }
            saved.add(rows)
            done += len(rows)
            logger.info("Samples generated: %d of %d.", done, len(wanted))
        for name, (task_id, _) in wanted.items():
            if "reply" in (row := saved.rows[name]):  # An earlier release may have read it.
                row["completion"] = problems[task_id].completion_of(row["reply"])
        saved.put_in_order(wanted)

    completions: dict[str, list[str]] = {task_id: [] for task_id in problems}
    for name, (task_id, _) in wanted.items():
        completions[task_id].append(saved.rows[name]["completion"])
    shortfalls = _count_shortfalls([saved.rows[name] for name in wanted], model)
    return completions, shortfalls | {"model": model.name, "settings": settings}


def _opened_reasoning(prompt: Prompt) -> str:
    """Where the template opens the reasoning, only this tag tells a cut draft from an answer."""
    ending = prompt.decode_reply(prompt.tokens[-16:]) if prompt.decode_reply else ""
    return OPENING if ending.rstrip().endswith(OPENING) else ""


def _solved_examples(
    config: PromptingConfig, problems: Mapping[str, Any]
) -> list[gsm8k.MathProblem]:
    if not config.shots_from:
        return []
    examples = list(gsm8k.read_problems(config.shots_from, "train").values())[: config.shots]
    if len(examples) < config.shots:
        raise UserError(f"--shots is {config.shots}, but {config.shots_from} has {len(examples)}.")
    if {one.question for one in examples} & {one.question for one in problems.values()}:
        raise UserError("--shots-from gives away a problem's answer. Use the training split.")
    return examples


def _wants_chat(config: EvaluateConfig, model: LanguageModel) -> bool:
    asked = config.prompting
    if asked.chat is not None:
        return asked.chat
    if asked.chat_template or asked.system:
        return True
    # An encoder-decoder is fine-tuned on the bare question, which is what its "chat" renders.
    return config.task == "gsm8k" and (model.encoder_decoder or has_chat_template(model.tokenizer))


def _prompts(
    problems: Mapping[str, Any],
    examples: list[gsm8k.MathProblem],
    model: LanguageModel,
    config: PromptingConfig,
    chat: bool,
) -> dict[str, Prompt]:
    encoder_decoder = model.encoder_decoder
    plain = partial(text_prompt, model.tokenizer, encoder_decoder=encoder_decoder)
    if chat:
        chats = ChatPrompts(model.tokenizer, config.chat_template, encoder_decoder=encoder_decoder)
    opening = [{"role": "system", "content": config.system}] if config.system else []
    for example in examples:
        opening += [*example.messages(), {"role": "assistant", "content": example.solution}]

    def prompt(problem: gsm8k.MathProblem | humaneval.CodeProblem) -> Prompt:
        if chat:
            return chats.prompt({"messages": opening + problem.messages()})
        if isinstance(problem, gsm8k.MathProblem):
            return plain(problem.plain_prompt(examples), stop_texts=gsm8k.STOP_TEXTS)
        return plain(
            problem.prompt,
            stop_texts=humaneval.STOP_TEXTS,
            likely_continuation=humaneval.LIKELY_CONTINUATION,
        )

    return {task_id: prompt(problem) for task_id, problem in problems.items()}


def _settings(config: EvaluateConfig, model: LanguageModel, chat: bool) -> dict[str, Any]:
    sampling = config.sampling
    return {
        "task": config.task,
        "weights": model.fingerprint(),
        "dtype": config.load.dtype,
        "device": model.device.type,
        "chat": chat,
        "shots": config.prompting.shots,
        "max_new_tokens": sampling.max_new_tokens,
        "temperature": config.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "stop": list(sampling.stop),
        "seed": sampling.seed,
    }


def _count_shortfalls(rows: list[dict[str, Any]], model: LanguageModel) -> dict[str, Any]:
    cut = sum(row["ended_by"] == "length" for row in rows)
    outgrew = sum(row["outgrew_context"] for row in rows)
    if cut:
        logger.warning("Samples cut off by --max-new-tokens: %d of %d.", cut, len(rows))
    if outgrew:
        logger.warning(
            "Samples that outgrew the model's context of %d tokens and lost their start: %d of %d.",
            *(model.context, outgrew, len(rows)),
        )
    return {"cut_off": cut, "outgrew_context": outgrew}
