"""Which samples a validation scores, and what that costs."""

import logging

import pytest

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.plan import validation as validation_plan
from tests.data.numbered import open_flags, scored_places, write_numbered


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abcd"):
        write_numbered(name, number, [40] * 12 * (number + 1))


def opened(mix, **flags):
    return open_flags(data_path=mix, **{"split": "2,1,1", "eval_iters": 3} | flags)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_a_corpus_has_the_same_samples_in_any_mix(split):
    def web(mix, name="web", **flags):
        return scored_places(getattr(opened(mix, **flags), split))[name]

    alone = web("1 a web 1 b web")
    assert len(set(alone)) == 12 and [file for file, _ in alone].count(1) == 8  # b is twice a.
    assert web("1 c code 9 b web 1000 d math 0.001 a web", seed=7) == alone
    assert web("5 a renamed 1 b renamed 1 c code", "renamed") == alone
    assert web("1 a web 1 b web", eval_iters=1) == alone[:4]


def test_each_limit_acts_on_each_corpus():
    def counts(**flags):
        return [each.samples for each in opened("1 a 99 d", **flags).valid]

    assert counts() == [12, 12]
    assert counts(eval_global_batch_size=5) == [15, 15]
    assert counts(eval_tokens_per_corpus=21) == [6, 6]
    assert counts(eval_iters=20) == [29, 80]  # a holds no more.


def test_a_file_with_nothing_held_out_leaves_its_weight_to_its_corpus():
    write_numbered("tiny", 5, [1])
    valid = opened("1 a web 2 tiny web 1 b code").valid
    assert {each.name: each.weight for each in valid} == {"web": 0.75, "code": 0.25}


def test_the_cost_is_stated_and_bounded(caplog, monkeypatch):
    sizes = {"seq_length": 4, "global_batch_size": 4, "eval_iters": 3}
    valid = opened("1 a 1 b 1 c 1 d").valid
    with caplog.at_level(logging.INFO, "megatron_lite"):
        validation_plan.check_cost(BatchConfig(**sizes, eval_interval=40), valid, None)
    assert "192 tokens of 4 corpora, which adds about 10.0%" in caplog.text
    monkeypatch.setattr(validation_plan, "ALWAYS_ALLOWED_TOKENS", 100)
    validation_plan.check_cost(BatchConfig(**sizes, eval_interval=4), valid, None)
    with pytest.raises(UserError, match=r"192 tokens of 4 corpora.*--eval-tokens-per-corpus 3 "):
        validation_plan.check_cost(BatchConfig(**sizes, eval_interval=3), valid, None)
