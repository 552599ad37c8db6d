"""What `inspect` says of a checkpoint: ours, Megatron's or Hugging Face's."""

import math

from megatron_lite.cli.inspect_data import Report, for_terminal, format_fields
from megatron_lite.config.options import flatten
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.resume import read_state
from megatron_lite.data.history import Outcome
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.run_facts import averaged_shares, stages_of
from megatron_lite.formats.hf.source import HfSource
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder_spec import count_parameters
from megatron_lite.runtime.errors import UserError, counted
from megatron_lite.runtime.table import format_table
from megatron_lite.tokenizer import Tokenizer


def describe_model(location: str, tokenizer: Tokenizer | None, *, verify: bool) -> Report:
    source = open_source(location, tokenizer=tokenizer)
    report: Report = {"path": source.description}
    if isinstance(source, Checkpoint):
        held, keys = source.manifest.shapes, source.optimizer and source.optimizer.tensor_keys
        # A buffer is the one kind of tensor that has no optimizer state.
        shapes = [held[name] for name in held if keys and keys.get(name)] or [*held.values()]
        report |= {"format": "megatron_lite", "parameters": sum(map(math.prod, shapes))}
        report["bytes"] = sum(file["bytes"] for file in source.manifest.files.values())
        if verify:
            source.verify()
            report["checksums"] = "verified"
    elif verify:
        raise UserError(f"--verify needs a megatron_lite checkpoint: {location} has no checksums.")
    else:
        report["format"] = "huggingface" if isinstance(source, HfSource) else "megatron"
        report["parameters"] = count_parameters(source.model_config)

    if progress := source.progress:
        names = ("iteration", "consumed_samples", "consumed_tokens")
        report |= {name: getattr(progress, name) for name in names}
        report["skipped_steps"] = progress.history.count(Outcome.SKIPPED)
        report["cancelled_steps"] = progress.skipped_steps
        report |= {"averaged": progress.averaged} if progress.averaged else {}
        for outcome in (Outcome.SKIPPED, Outcome.CANCELLED, Outcome.UNRECORDED):
            if found := [at.steps for at in progress.history.stretches if at.outcome is outcome]:
                report[f"{outcome.name.lower()}_ranges"] = [[at[0], at[-1]] for at in found]
    report["optimizer"] = source.optimizer.name if source.optimizer else None
    stored = source.tokenizer()
    report["tokenizer"] = stored and {
        "name": stored.name,
        "vocab_size": stored.vocab_size,
        "fingerprint": stored.fingerprint,
    }
    if progress and progress.data and progress.data.get("kind") == "blend":
        phases = read_state(progress.data).phases
        report["mixes"] = [{"first_sample": at.start, "shares": at.shares} for at in phases]
        if excluded := Exclusions.from_state(progress.data).by_first_sample:
            report["excluded"] = [
                {
                    "first_step": progress.history.step_of(first)[0],
                    "documents": sum(map(len, files.values())),
                }
                for first, files in excluded.items()
            ]
    config = source.config if isinstance(source, Checkpoint) else flatten(source.model_config)
    if progress and progress.stage:
        report["stages"] = stages_of(progress, config)
    return report | {"config": config}


def format_model(report: Report) -> str:
    apart = ("stages", "averaged", "mixes", "excluded", "config")
    blocks = [format_fields({k: v for k, v in report.items() if k not in apart})]
    if averaged := report.get("averaged"):
        blocks.append(f"Averaged from:\n{format_fields(averaged_shares(averaged))}")
    if stages := report.get("stages"):
        keys = ("name", "steps", "tokens", "seq_length")
        rows = [tuple(stage[key] or 0 for key in keys) for stage in stages]
        blocks.append(format_table(("stage", *keys[1:]), rows))
    for entry in report.get("excluded", ()):
        documents = counted(entry["documents"], "document")
        blocks.append(f"Excluded from step {entry['first_step']:,} on: {documents}.")
    for mix in report.get("mixes", ()):
        shares = {corpus: f"{share:.2%}" for corpus, share in mix["shares"].items()}
        blocks.append(f"The mix from sample {mix['first_sample']:,}:\n{format_fields(shares)}")
    defaults = flatten(TrainConfig())
    chosen = {
        name: value for name, value in report["config"].items() if value != defaults.get(name)
    }
    if chosen.get("merge_lora") is False:  # A run stores that where it was not asked to merge.
        del chosen["merge_lora"]
    blocks.append(f"Options that differ from the defaults:\n{format_fields(chosen)}")
    return for_terminal("\n\n".join(blocks))
