"""Where a run starts from, where it is saved, and when it leaves early."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints."""

    save: str | None = option(None, "The run's folder. A checkpoint of this run in it is resumed.")
    save_interval: int | None = option(None, "Steps between saves, besides the last.", minimum=1)
    rolling_save_minutes: float = option(
        30.0,
        "Also save when this long has passed without a save; the next checkpoint replaces that "
        "one. 0 turns it off.",
        minimum=0,
    )
    keep_last: int | None = option(None, "Keep only this many newest checkpoints.", minimum=1)
    keep_every: int | None = option(
        None, "With --keep-last, also keep steps that are multiples of this.", minimum=1
    )
    save_retain_interval: int | None = option(
        None, "Keep multiples of this step; the next checkpoint replaces any other.", minimum=1
    )
    load: str | None = option(None, "Run folder or checkpoint to start from: ours or Megatron's.")
    load_tag: str | None = option(None, "The folder inside --load to take, in place of the newest.")
    hf_model: str | None = option(None, "Start from this Hugging Face id or folder.")
    hf_config: str | None = option(
        None, "Take only this Hugging Face model's architecture and tokenizer; draw new weights."
    )
    finetune: bool = option(False, "Take only the weights from --load, and count from step 0.")
    no_load_optim: bool = option(False, "Start the optimizer and the schedule afresh.")
    no_save_optim: bool = option(False, "Leave optimizer state out of checkpoints.")
    exit_on_missing_checkpoint: bool = option(False, "Refuse to start if --load holds nothing.")


@dataclass(frozen=True)
class ExitConfig:
    """Saving and leaving early (Ctrl-C, SIGHUP, SIGTERM and SIGUSR1 always do)."""

    exit_interval: int | None = option(None, "At multiples of this step.", minimum=1)
    exit_duration_in_mins: float | None = option(None, "This long after the start.", minimum=0)
    kill_switch_file: str | None = option(None, "When this file exists.")
