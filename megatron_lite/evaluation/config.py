"""The flags that `generate` and `evaluate` share, and those of each."""

from dataclasses import dataclass, field
from typing import Literal

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.runtime.errors import UserError

USUAL_TEMPERATURE = 0.8


@dataclass(frozen=True)
class LoadConfig:
    """Model."""

    model: str | None = option(
        None,
        "A run or checkpoint (ours or Megatron's), a Hugging Face id or folder, or a peft adapter.",
        aliases=("load",),
    )
    load_tag: str | None = option(None, "The checkpoint in a run folder. Default: the newest.")
    dtype: Literal["fp32", "bf16", "fp16"] = option("fp32", "Precision to compute in.")
    device: str | None = option(None, "Such as cpu. Default: the accelerator, if there is one.")
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)


@dataclass(frozen=True)
class SamplingConfig:
    """Sampling."""

    num_samples: int = option(1, "Samples of each prompt.", minimum=1)
    max_new_tokens: int = option(512, "Longest sample, in tokens.", minimum=1)
    temperature: float | None = option(
        None,
        "0 takes the likeliest token. Default: 0.8, but 0 to evaluate one sample of each problem.",
        minimum=0,
    )
    top_k: int = option(0, "Draw from this many likeliest tokens; 0 is all.", minimum=0)
    top_p: float = option(
        1.0, "Draw from the fewest tokens that hold this probability.", minimum=0, maximum=1
    )
    stop: tuple[str, ...] = option((), "End a sample before any of these texts.", repeatable=True)
    seed: int = option(1234, "The same seed gives the same samples.", minimum=0)
    batch_size: int = option(16, "Samples generated at once.", minimum=1)

    def temperature_or(self, default: float = USUAL_TEMPERATURE) -> float:
        return default if self.temperature is None else self.temperature

    def check(self) -> None:
        if "" in self.stop:
            raise UserError("--stop was given an empty text, which would end every sample at once.")
        if self.temperature == 0 and self.num_samples > 1:
            raise UserError(
                f"At --temperature 0 all {self.num_samples} samples of a prompt would be the same. "
                "Raise it, or take --num-samples 1."
            )


@dataclass(frozen=True)
class PromptingConfig:
    """Prompts."""

    chat: bool | None = option(
        None,
        "Ask through the chat template (--no-chat: do not). Default: for gsm8k, if there is one.",
    )
    chat_template: str | None = option(None, "builtin, none or a Jinja file. Default: the model's.")
    system: str | None = option(None, "The system message of a chat.")
    shots: int = option(0, "gsm8k: solved examples before each question.", minimum=0)
    shots_from: str | None = option(None, "gsm8k: the file whose first rows are those examples.")


@dataclass(frozen=True)
class ExecutionConfig:
    """Running generated code (humaneval)."""

    allow_code_execution: bool = option(False, "Run it. Read docs/evaluation.md first.")
    allow_file_access: bool = option(
        False, "Run it even on a system that cannot keep it from reading and changing your files."
    )
    timeout: float = option(3.0, "Seconds of CPU time for each program.", minimum=0.01)
    memory_mb: int = option(4096, "Memory for each program.", minimum=1)
    workers: int | None = option(None, "Programs at once. Default: one a core.", minimum=1)


@dataclass(frozen=True)
class PerplexityConfig:
    """Perplexity (and --seq-length for multiple-choice)."""

    seq_length: int | None = option(
        None,
        "Tokens that the model reads at once. Default: its context, for perplexity up to 2048.",
        minimum=1,
    )
    stride: int | None = option(
        None, "Tokens between the starts of windows. Default: --seq-length.", minimum=1
    )
    reading: ReadingConfig = field(default_factory=ReadingConfig)
    max_tokens: int | None = option(None, "Score only this many of each source.", minimum=1)


@dataclass(frozen=True)
class EvaluateConfig:
    """Score a model, or a file of its samples."""

    task: Literal["perplexity", "multiple-choice", "humaneval", "gsm8k"] = option(
        REQUIRED, "Choose perplexity, multiple-choice, humaneval or gsm8k.", positional=True
    )
    problems: tuple[str, ...] = option(
        REQUIRED,
        "The benchmark's file. Several for multiple-choice, or for perplexity (text or prefixes).",
        aliases=("data", "eval_tasks"),
    )
    samples: str | None = option(None, "Score this file of task_id and completion, not a model.")
    k: tuple[int, ...] = option((), "Report pass@K for each. Default for humaneval: 1.", minimum=1)
    limit: int | None = option(None, "Take only this many first problems.", minimum=1)
    output: str | None = option(
        None, "FILE.json for the scores. Samples are saved beside it, and resumed from there."
    )
    overwrite: bool = option(False, "Replace the scores and samples of another evaluation.")
    generate_only: bool = option(False, "Save the samples, to score them elsewhere.")
    load: LoadConfig = LoadConfig()
    sampling: SamplingConfig = SamplingConfig()
    prompting: PromptingConfig = PromptingConfig()
    execution: ExecutionConfig = ExecutionConfig()
    perplexity: PerplexityConfig = PerplexityConfig()

    @property
    def scores_samples(self) -> bool:
        """As opposed to the likelihood of given text."""
        return self.task in ("humaneval", "gsm8k")

    @property
    def temperature(self) -> float:
        return self.sampling.temperature_or(
            0.0 if self.sampling.num_samples == 1 else USUAL_TEMPERATURE
        )


@dataclass(frozen=True)
class GenerateConfig:
    """Continue a text, or answer a chat."""

    prompt: tuple[str, ...] = option(
        (), "One or several texts. Default: start a document.", repeatable=True
    )
    prompt_file: str | None = option(None, "A file whose text is the prompt; - reads stdin.")
    chat: bool = option(False, "Send each prompt as a user's message, through the chat template.")
    system: str | None = option(None, "The system message of a chat.")
    tools: str | None = option(None, "A JSON file that lists the tools of a chat.")
    messages: str | None = option(
        None, "A file of chats to answer, as for fine-tuning. A final answer is written anew."
    )
    chat_template: str | None = option(None, "builtin, none or a Jinja file. Default: the model's.")
    json: bool = option(False, "Print one JSON object for each sample.")
    load: LoadConfig = LoadConfig()
    sampling: SamplingConfig = SamplingConfig()
