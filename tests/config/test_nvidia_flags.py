"""All the flags of NVIDIA's parser, against a table of their arities, defaults and choices."""

import ast
import csv
import re
from dataclasses import dataclass

import pytest

from megatron_lite.config.megatron.flags import FLAGS
from megatron_lite.config.options import flatten, options_by_spelling
from megatron_lite.config.parsing.sources import TrainCommand
from megatron_lite.runtime.errors import UserError
from tests.config.requests import request, resolved

NVIDIA = "--megatron-flavor nvidia"
OPTIONS = options_by_spelling(TrainCommand)


@dataclass(frozen=True)
class Theirs:
    flag: str
    values: str
    default: list[str]
    choices: list[str]

    @property
    def name(self):
        return self.flag[2:].replace("-", "_")

    @property
    def kind(self):
        if self.name in OPTIONS or self.flag == "--local-rank":
            return "implemented"
        return FLAGS[self.name].kind

    def given(self, *words):
        return " ".join([self.flag, *words])

    @property
    def example(self):
        """With as many values as it takes, none of which is its default."""
        others = [choice for choice in self.choices if choice not in self.default]
        count = int(self.values) if self.values.isdecimal() else 2
        return self.given(*[others[-1] if others else "7"] * count)


@pytest.fixture
def theirs(reference_data):
    with (reference_data / "commands/nvidia-flags.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 838

    def words(text):
        return ast.literal_eval(text) if text.startswith("[") else text.split()

    return [
        Theirs(flag, row["values"], words(row["default"]), row["choices"].split())
        for row in rows
        for flag in row["flag"].split()
    ]


def test_every_flag_has_a_class_and_takes_as_many_values_as_there(theirs):
    for found in theirs:
        if ours := OPTIONS.get(found.name):
            takes = "0" if ours.kind is bool else "+*13" if ours.is_list else "1"
        elif found.kind != "implemented":
            takes = FLAGS[found.name].values.replace("?", "01")
        else:
            takes = "1"  # --local-rank, which launchers pass
        assert found.values in takes, found


def test_accepted_flags_set_nothing_and_share_one_notice(theirs):
    accepted = [found for found in theirs if found.kind == "accepted"]
    asked = request(" ".join(found.example for found in accepted))
    (notice,) = asked.notices
    assert asked.given == {} and not asked.warnings
    assert {found.flag for found in accepted} <= set(notice.split())
    assert re.search(r"--grad-reduce-in-bf16 [^(]*\(we are more exact", notice)


def test_an_accepted_flag_with_too_few_or_too_many_values_is_an_error():
    for line in ("--ckpt-format", "--ckpt-format a b", "--async-save 1", "--recompute-modules"):
        with pytest.raises(UserError, match=f"^{line}: that flag takes"):
            request(line)


def test_no_flag_is_refused_at_its_default_and_none_changes_the_run(theirs):
    plain = flatten(resolved(NVIDIA))
    at_default = [f for f in theirs if f.default or f.flag == "--rl-inference-parsers"]
    assert len(at_default) == 273
    for found in at_default:
        if found.kind == "implemented":
            config = flatten(resolved(f"{NVIDIA} {found.given(*found.default)}"))
            changed = {name for name in config if config[name] != plain[name]}
            # NVIDIA's defaults for Muon take effect with --optimizer muon.
            assert not {name for name in changed if "muon" not in name}, found
    others = (found.given(*found.default) for found in at_default if found.kind != "implemented")
    assert flatten(resolved(" ".join([NVIDIA, *others]))) == plain


def test_a_default_is_known_in_any_form_that_it_is_written_in(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "mrope_section: null\nspec: []\nqk_clip: false\nno_fp8_wgrad: false\nqk_clip_alpha: .50\n"
        "recompute_modules: [mlp, moe]\n"
    )
    line = f"--config {tmp_path}/run.yaml --glu-linear-offset 0 --qk-clip-threshold 1e2"
    assert request(f"{line} --no-rl-partial-rollouts --null-tokenizer-pad-id -1").given == {}


def test_the_other_flags_are_refused_by_name_with_a_reason(theirs):
    refused = [found for found in theirs if found.kind == "refused"]
    lines = {}
    for found in refused:
        row = FLAGS[found.name]
        harmful = tuple(choice for choice in found.choices if choice not in row.default.split())
        line = found.given(harmful[0]) if harmful else found.example
        lines[line] = f"{line} is not supported: {row.reason}."
    for first in range(0, len(lines), 10):  # A report names only so many problems.
        some = list(lines)[first : first + 10]
        with pytest.raises(UserError) as caught:
            request(" ".join(some))
        assert all(lines[line] in str(caught.value) for line in some)


# From NVIDIA's source: each of these changes the model, the data, an update or the step from which
# a job resumes.
CHANGES_THE_RESULT = """
--is-hybrid-model --softmax-type=learnable --glu-linear-offset=1 --activation-func-clamp-value=7
--qk-l2-norm --qk-clip --fp32-residual-connection --fp8-recipe=blockwise --fp8-margin=1
--moe-expert-capacity-factor=1 --moe-expert-rank-capacity-factor=1 --moe-router-force-load-balancing
--moe-dispatch-fwd-dtype=mxfp8 --moe-router-dtype=fp64 --output-logit-dtype=fp32 --freeze-all-layers
--result-rejected-tracker-filename=a --phase-transition-iterations=5 --allow-ambiguous-pad-tokens
--null-tokenizer-eod-id=0 --override-ckpt-iteration=5 --no-yarn-correction-range-round-to-int
--hybrid-layer-pattern=M*M* --enable-mhc-connections --logits-load-dir=a --perform-rl-step --sft
--te-precision-config-file=a --yaml-cfg=a --fake-process-group --tokenizer-special-tokens=a
--position-embedding-type=mrope --window-size=8,8 --rotary-scaling-factor=4 --yarn-beta-fast=16
--tokenizer-type=TikTokenizer --experimental-attention-variant=dsa --exit-signal=SIGUSR2
--use-grouped-gemm-for-dense-mlp --moe-mlp-glu-interleave-size=32
--non-persistent-ckpt-type=global --non-persistent-ckpt-type=local
"""


@pytest.mark.parametrize("line", CHANGES_THE_RESULT.split())
def test_what_changes_the_result_is_refused(line):
    with pytest.raises(UserError, match=line.partition("=")[0]):
        request(line)


YARN = "--use-rotary-position-embeddings --rope-scaling-type yarn --rope-scaling-factor 4"
ORIGINAL = "--rope-original-max-position-embeddings"


@pytest.mark.parametrize(
    ("nvidias", "ours"),
    [
        ("--window-size 7,0", "--sliding-window 8"),
        ("--window-size=(-1,0) --rope-type rope", ""),
        (
            "--window-size 7,0 --window-attn-skip-freq 2",
            "--sliding-window 8 --full-attention-layers 1 3",
        ),
        (
            "--window-size 7,0 --window-attn-skip-freq [0]+[1]*3",
            "--sliding-window 8 --full-attention-layers 0",
        ),
        ("--position-embedding-type yarn --rotary-scaling-factor 4", f"{YARN} {ORIGINAL} 4096"),
        (
            "--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-beta-fast 16 "
            "--yarn-beta-slow 2 --yarn-original-max-position-embeddings 8",
            f"{YARN} {ORIGINAL} 8 --rope-beta-fast 16 --rope-beta-slow 2",
        ),
        ("--optimizer-cpu-offload --use-precision-aware-optimizer", "--offload-optimizer"),
        ("--use-megatron-fsdp --zero-stage 2", "--zero-stage 2"),
        ("--persistent-save-interval 5", "--save-interval 5"),
        ("--load run --ckpt-step 5", "--load run --load-tag 5"),
        ("--dataloader-inter-document-masking", "--reset-attention-mask --reset-position-ids"),
        ("--disable-bias-linear --use-te-activation-func", "--disable-bias-linear --openai-gelu"),
        (
            "--no-bias-gelu-fusion --use-transformer-engine-op-fuser",
            "--no-bias-gelu-fusion --openai-gelu",
        ),
    ],
)
def test_nvidias_spellings_mean_our_options(nvidias, ours):
    assert resolved(f"{NVIDIA} {nvidias}") == resolved(f"{NVIDIA} {ours}")


def test_the_padded_vocabulary_sizes_the_embedding_and_the_plain_one_does_not():
    line = f"{NVIDIA} --tokenizer-type GPT2BPETokenizer"
    assert request(f"{line} --padded-vocab-size 512").config().model.vocab_size == 512
    assert request(f"{line} --vocab-size 512").config().model.vocab_size == 0


@pytest.mark.parametrize("saved", ["latest_checkpointed_iteration.txt", "iter_0000005"])
def test_a_pretrained_checkpoint_is_the_start_only_until_the_run_has_saved(tmp_path, saved):
    def start():
        flags = request(f"--load {tmp_path} --pretrained-checkpoint base").config().checkpoint
        return flags.load, flags.finetune

    assert start() == ("base", True)
    (tmp_path / saved).touch()
    assert start() == (str(tmp_path), False)


@pytest.mark.parametrize(
    "line", ["--rampup-batch-size 1 1 8", "--openai-gelu --disable-bias-linear"]
)
def test_a_flag_that_acts_only_here_is_warned_of(line):
    (warning,) = request(f"{NVIDIA} {line}").warnings
    assert warning.startswith(line.split()[0]) and "drop the flag" in warning
    assert not request(line).warnings and not request(f"{NVIDIA} --openai-gelu").warnings


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_notice_names_the_sizes_that_a_zero_stage_does_not_read(tmp_path, stage):
    keys = ("reduce_bucket_size", "allgather_bucket_size", "stage3_max_reuse_distance")
    sizes = ", ".join(f'"{key}": 5' for key in keys)
    (tmp_path / "ds.json").write_text(f'{{"zero_optimization": {{"stage": {stage}, {sizes}}}}}')
    flags = "--zero-reduce-bucket-size 9 --zero-allgather-bucket-size 9"
    for line in (f"--deepspeed_config {tmp_path}/ds.json", f"--zero-tuning '{{{sizes}}}'"):
        (notice,) = request(f"{line} --zero-stage {stage} {flags}").notices
        assert [key in notice for key in keys] == [False, True, stage < 3]
        assert all(word in notice for word in flags.split()[::2])
