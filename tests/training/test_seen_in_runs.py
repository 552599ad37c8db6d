"""`seen`, `inspect --step` and the model card against what the engine was really given."""

import json
from collections import defaultdict
from pathlib import Path

from megatron_lite import main
from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.hf.model_card import model_card
from tests.support import LLAMA, job, train

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "400"]
SPIKE = 3


def write_corpus(name, first):
    """Each document repeats a token of its own, which is also its id."""
    rows = [{"id": n, "text": f"{n} " * (1 + n * 7 % 23)} for n in range(first, first + 20)]
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--input", f"{name}.jsonl", "--output-prefix", name, "--id-key", "id", *NULL]
    assert main(["preprocess", *words, "--workers", "1"]) == 0
    return f"{name}_text_document"


def test_a_run_with_a_skip_a_spike_a_rollback_and_a_new_mix(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    a, b, c = (write_corpus(name, 100 * place) for place, name in enumerate("abc", start=1))
    trained, original = {}, Engine.train_step

    def recording(engine, batch, samples, step, lr, limit, *rest):
        result = original(engine, batch, samples, step, lr, 1e-9 if step == SPIKE else limit, *rest)
        if result.applied:
            rows = zip(batch.tokens.tolist(), batch.labels.tolist(), strict=True)
            trained[step] = [[tokens[0], *labels] for tokens, labels in rows]
        return result

    def output(*words):
        capsys.readouterr()
        assert main([*words, "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    def launch(mix, **flags):
        common = {"load": "run", "vocab_size": 400, "no_compile": True, "save_interval": 2}
        common |= {"global_batch_size": 4, "eval_iters": 0, "lr_decay_style": "constant"}
        train(job(mix, "run", LLAMA | {"num_layers": 1}, **common | flags))

    monkeypatch.setattr(Engine, "train_step", recording)
    launch([1, a, "web", 1, b, "code"], train_iters=6, train_range_to_skip=[2, 2, 6, 6])
    assert main(["rollback", "run", "--to", "4"]) == 0
    del trained[5]
    Path("texts.txt").write_text("105\n")
    [unwanted] = output("seen", "run", "--text", "texts.txt")
    Path("out.jsonl").write_text(json.dumps(unwanted))
    launch(
        [3, a, "web", 1, c, "maths"],
        train_iters=10,
        global_batch_size=6,
        train_range_to_skip=[1, 1, 5, 5],  # Step 1 is long past, and step 2 is not named again.
        exclude_documents="out.jsonl",
        lr=1e-3,
        override_opt_param_scheduler=True,
        cooldown_iters=2,
    )
    assert sorted(trained) == [1, 4, 6, 7, 8, 9, 10]

    expected = defaultdict(set)
    for step, rows in trained.items():
        for token in {token for row in rows for token in row if 100 <= token < 400}:
            expected[token].add(step)
    ids = [first + number for first in (100, 200, 300) for number in range(20)]
    Path("texts.txt").write_text("\n".join(map(str, ids)))
    records = output("seen", "run", "--text", "texts.txt")
    assert {r["id"]: r["steps"] for r in records} == {id_: sorted(expected[id_]) for id_ in ids}
    assert {step for r in records for step in r["skipped_steps"]} == {2, SPIKE, 5}
    assert [r["id"] for r in records if "excluded_steps" in r] == [105]
    listed = output("seen", "run", "--steps", "1", "10")
    assert {r["id"]: r["steps"] for r in listed if r["steps"]} == {
        r["id"]: r["steps"] for r in records if r["steps"]
    }
    outcomes = {
        n: output("inspect", "run", "--step", str(n))[0].get("outcome") for n in range(1, 7)
    }
    assert outcomes == {1: None, 2: "skipped", 3: "cancelled", 4: None, 5: "skipped", 6: None}

    [report] = output("inspect", "run")
    assert (report["skipped_ranges"], report["cancelled_ranges"]) == ([[2, 2], [5, 5]], [[3, 3]])
    assert report["excluded"] == [{"first_step": 5, "documents": 1}]
    [report] = output("inspect", a, "--first-document", "5", "--documents", "1")
    assert (report["excerpts"][0]["row"], report["excerpts"][0]["id"]) == (6, 105)

    card = model_card(find_checkpoint(Path("run")), None)
    for row in (
        f"Tokens | {16 * sum(map(len, trained.values()))}",
        "Steps without an update | 3",
        "global-batch-size | 4 to 6",
        "lr | 0.001",
        "cooldown | minus_sqrt to 0 from step 9, over 12 samples",
        "earlier schedule, up to step 4 | lr 0.003, lr-decay-style constant",
        "Steps 5 to 10 | web 75.00%, maths 25.00%",
        f"All trained tokens | web {26.5 / 38:.2%}, maths {7.5 / 38:.2%}, code {4 / 38:.2%}",
    ):
        assert f"| {row} |" in card
