"""Megatron's flags for the stages of a pipeline give Megatron's stages, or say what would work."""

import shlex

import pytest

from megatron_lite.config.checks import resolve
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.model.stages import stage_layers
from megatron_lite.runtime.errors import UserError

CHUNKS = "--num-virtual-stages-per-pipeline-rank"
PER_STAGE = "--num-layers-per-virtual-pipeline-stage"
GROUP = "--microbatch-group-size-per-virtual-pipeline-stage"
LAYOUT = "--pipeline-model-parallel-layout"
FIRST, LAST = (f"--decoder-{end}-pipeline-num-layers" for end in ("first", "last"))
EMBEDDING, LOSS = (f"--account-for-{end}-in-pipeline-split" for end in ("embedding", "loss"))


def stages(layers, ranks, flags, world_size=None):
    line = f"--preset llama-1b --num-layers {layers} --pipeline-model-parallel-size {ranks} {flags}"
    config = resolve(read_requests(shlex.split(line))[0].config(), world_size or ranks)
    return [len(stage) for stage in stage_layers(config)]


@pytest.mark.parametrize(
    ("layers", "ranks", "flags", "expected"),
    [
        (12, 2, f"{PER_STAGE} 2", [2] * 6),
        (126, 8, f"{PER_STAGE} 2 {EMBEDDING} {LOSS}", [1, *[2] * 62, 1]),
        (7, 2, f"{CHUNKS} 4 {EMBEDDING}", [0, *[1] * 7]),
        (7, 2, LOSS, [4, 3]),
        (14, 4, f"{FIRST} 2 {LAST} 4", [2, 4, 4, 4]),
        (14, 4, f"{LAST} 2 {CHUNKS} 2", [2, 2, 2, 1] * 2),
        (5, 2, f"{FIRST} 1", [1, 4]),
        (61, 16, f"{LAYOUT} 'Et*3|(tt|)*29,m|L' --mtp-num-layers 1", [3, *[2] * 29, 0, 0]),
        (4, 2, f"{LAYOUT} 'E(t*2|)*2, |L'", [2, 2, 0, 0]),
    ],
)
def test_the_stages_are_megatrons(layers, ranks, flags, expected):
    assert stages(layers, ranks, flags) == expected


@pytest.mark.parametrize(
    ("ranks", "flags", "cause"),
    [
        (2, f"{PER_STAGE} 3", "must divide --num-layers 8"),
        (2, LOSS, f"8 + 1 for {LOSS}"),
        (1, f"{CHUNKS} 2", "is no pipeline"),
        (4, f"{CHUNKS} 3", "more stages than"),
        (2, f"{CHUNKS} 2 {PER_STAGE} 2", "exclude each other"),
        (2, f"{FIRST} 3 {LOSS}", "exclude each other"),
        (2, f"{FIRST} 3 {LAST} 3", "would leave 2"),
        (2, f"{FIRST} 9", "would leave -1"),
        (2, f"{GROUP} 4", "does nothing"),
        (4, f"{CHUNKS} 2 {GROUP} 2", "must be at least"),
        (2, f"{LAYOUT} 'Et*4|t*3L'", "t 7 times"),
        (2, f"{LAYOUT} 'Et*4|t*4mL'", "m 1 times"),
        (2, f"{LAYOUT} 'Et*4|t*4|L'", "the 3 stages"),
        (2, f"{LAYOUT} 't*4E|t*4L'", "E first"),
        (2, f"{LAYOUT} ''", "E first"),
        (2, f"{LAYOUT} 'E(t*4|x'", "stray '('"),
        (2, f"{LAYOUT} 'Et*99999999999999|L'", "repeats to more"),
        (2, f"{LAYOUT} 'Et*8|m||L' --mtp-num-layers 1", "among the last 2"),
    ],
)
def test_a_refusal_names_the_cause_and_flags_that_work(ranks, flags, cause):
    with pytest.raises(UserError) as refusal:
        stages(8, ranks, flags, world_size=4)
    found, _, nearest = str(refusal.value).partition("The nearest layout that works has ")
    assert cause in found
    assert sum(stages(8, ranks, f"{flags} {nearest.rstrip('.')}", world_size=4)) == 8
