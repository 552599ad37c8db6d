import gzip
import json
from contextlib import ExitStack

import pytest

from megatron_lite.backends.native.inference import NativeLanguageModel
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.evaluation.prompts import text_prompt
from megatron_lite.runtime.locks import held
from megatron_lite.tokenizer import ByteTokenizer, from_hf, load_tokenizer
from tests.evaluation.files import RUN_CODE, read_rows, run, scores_of, write_rows
from tests.evaluation.scripted import scripted


@pytest.fixture
def problems(tmp_path):
    rows = [{"question": "Twice " * n + "1?", "answer": f"#### {2**n}"} for n in range(4)]
    return write_rows(tmp_path / "problems.jsonl", rows)


@pytest.fixture
def words(tiny, problems):
    model = ("--model", tiny("llama")[0], "--problems", problems)
    return ("gsm8k", *model, "--num-samples", 3, "--max-new-tokens", 10)


@pytest.fixture
def use_model(monkeypatch):
    target = "megatron_lite.evaluation.solving.load_model"
    return lambda tokenizer, script: monkeypatch.setattr(
        target, lambda config: scripted(tokenizer, script)
    )


def test_a_stopped_job_resumes_to_the_same_file(words, tmp_path, monkeypatch):
    whole = scores_of(tmp_path / "whole.json", *words)
    extend, sizes = NativeLanguageModel.extend, []

    def stopped_once(self, inputs, steps, choose):
        sizes.append(len(inputs))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        extend(self, inputs, steps, choose)

    monkeypatch.setattr(NativeLanguageModel, "extend", stopped_once)
    assert run("evaluate", *words, "--batch-size", 2, "--output", tmp_path / "part.json") == 130
    samples = tmp_path / "part.samples.jsonl"
    samples.write_bytes(samples.read_bytes()[:-9])  # as a kill during the write leaves it
    assert scores_of(tmp_path / "part.json", *words, "--batch-size", 5) == whole
    assert sizes == [2, 2, 2, 5, 4]
    assert samples.read_bytes() == (tmp_path / "whole.samples.jsonl").read_bytes()
    assert len({row["completion"] for row in read_rows(samples)}) == 12


def test_more_problems_and_samples_add_to_the_saved_ones(words, tmp_path):
    scores_of(tmp_path / "whole.json", *words)
    assert scores_of(tmp_path / "a.json", *words, "--limit=2", "--num-samples=2")["samples"] == 4
    scores_of(tmp_path / "a.json", *words)
    assert scores_of(tmp_path / "a.json", *words, "--limit=1")["samples"] == 3
    assert read_rows(tmp_path / "a.samples.jsonl") == read_rows(tmp_path / "whole.samples.jsonl")


@pytest.mark.parametrize("change", ["seed", "weights", "dtype", "prompt", "version", "lock"])
def test_samples_of_two_jobs_are_never_mixed(words, tiny, problems, tmp_path, capsys, change):
    output, samples = tmp_path / "a.json", tmp_path / "a.samples.jsonl"
    scores_of(output, *words)
    saved = samples.read_bytes()
    flags = {
        "seed": ["--seed=1"],
        "weights": ["--model", tiny("gpt2")[0]],
        "dtype": ["--dtype=bf16"],
    }
    words = (*words, *flags.get(change, []))
    lock = ExitStack()
    if change == "prompt":
        problems.write_text(problems.read_text().replace("Twice", "Double"))
    elif change == "version":
        (tmp_path / "a.settings.json").write_text('{"version": 2, "task": 0, "weights": 0}')
    elif change == "lock":
        lock.enter_context(held(tmp_path / ".a.samples.jsonl.lock", "this test"))
    assert run("evaluate", *words, "--output", output) == 2
    message = {"version": "newer", "lock": "Another job"}.get(change, change)
    assert message in capsys.readouterr().err.split("error:")[-1]
    assert samples.read_bytes() == saved
    lock.close()
    assert scores_of(output, *words, "--overwrite")["samples"] == 12


@pytest.mark.parametrize(
    "name", ["a.json", "a.samples.jsonl", "a.settings.json", "a.verdicts.jsonl"]
)
def test_a_file_that_no_evaluation_wrote_is_never_replaced(problems, tmp_path, capsys, name):
    text = '{"task_id": 0, "completion": "1", "version": 1}\n'
    (tmp_path / name).write_text(text)
    words = ("gsm8k", "--model=unopened", "--problems", problems, "--overwrite")
    assert run("evaluate", *words, "--output", tmp_path / "a.json") == 2
    assert f"{name} already exists and is not an evaluation's" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == text


def test_only_the_same_evaluation_replaces_scores_unasked(tiny, problems, tmp_path, capsys):
    words = ("perplexity", "--data", problems, "--json-keys=question", "--model")
    output = tmp_path / "a.json"
    first = scores_of(output, *words, tiny("llama")[0])
    assert scores_of(output, *words, tiny("llama")[0]) == first
    assert run("evaluate", *words, tiny("gpt2")[0], "--output", output) == 2
    assert "--overwrite" in capsys.readouterr().err and json.loads(output.read_text()) == first
    assert scores_of(output, *words, tiny("gpt2")[0], "--overwrite") != first
    assert run("evaluate", *words, "unopened", "--output", output / "b.json") == 2
    assert "Cannot write --output" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--limit=2"], ["--overwrite", "--seed=1"]])
def test_scores_never_lie_beside_other_samples(words, problems, tmp_path, capsys, flags):
    output = tmp_path / "out/a.json"
    scores_of(output, *words, "--limit=1")
    assert run("evaluate", *words, *flags, "--generate-only", "--output", output) == 0
    assert sorted(p.name for p in output.parent.iterdir()) == ["a.samples.jsonl", "a.settings.json"]
    scoring = ("gsm8k", "--problems", problems, "--limit=1", "--samples")
    other = write_rows(tmp_path / "other.jsonl", [{"task_id": 0, "completion": "1"}])
    assert run("evaluate", *scoring, other, "--output", output) == 2
    assert "belongs to the samples" in capsys.readouterr().err
    assert scores_of(output, *scoring, tmp_path / "out/a.samples.jsonl")["samples"] == 3


@pytest.mark.parametrize(("reply", "right"), [("2? No.</think>1", 1), ("It may be 1", 0)])
def test_reasoning_that_the_template_opens_is_no_answer(
    use_model, problems, tmp_path, reply, right
):
    hf = ByteTokenizer().to_hf()
    hf.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: <think>\n{% endif %}"
    )
    use_model(from_hf(hf), lambda ids: hf.encode(reply))
    words = ("gsm8k", "--model=m", "--problems", problems, "--limit=1")
    assert scores_of(tmp_path / "a.json", *words)["passed"] == right


def test_shortfalls_are_counted(words, tmp_path, caplog, capsys):
    scores = scores_of(
        tmp_path / "a.json", *words, "--max-new-tokens=100", "--top-k=1", "--limit=1"
    )
    assert scores["cut_off"] == scores["outgrew_context"] == 3
    assert "outgrew the model's context of 96" in caplog.text
    assert "3 samples cut off" in capsys.readouterr().out


def test_a_base_model_gets_examples_and_stops_at_the_next_question(use_model, problems, tmp_path):
    seen = []
    use_model(ByteTokenizer(), lambda ids: seen.append(bytes(ids)) or b" It is 1.\nQuestion: 5?")
    rows = [{"question": f"Q{n}", "answer": f"#### {n}"} for n in range(2)]
    shots = ("--shots", 1, "--shots-from", write_rows(tmp_path / "solved.jsonl", rows))
    scores = scores_of(tmp_path / "a.json", "gsm8k", "--model=m", "--problems", problems, *shots)
    assert scores["accuracy"] == 1 / 4
    assert seen[-1] == b"Question: Q0\nAnswer: #### 0\n\nQuestion: 1?\nAnswer:"


def test_a_chat_model_is_asked_through_its_template(use_model, problems, tmp_path):
    hf = ByteTokenizer().to_hf()
    hf.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    seen = []
    use_model(from_hf(hf), lambda ids: seen.append(hf.decode(ids)) or hf.encode("1"))
    words = ("gsm8k", "--model=m", "--problems", problems, "--limit=1", "--overwrite")
    for flags in ([], ["--system=Count."], ["--no-chat"]):
        assert scores_of(tmp_path / "a.json", *words, *flags)["accuracy"] == 1
    user = "user: 1?<|endoftext|>"
    assert seen == [user, f"system: Count.<|endoftext|>{user}", "Question: 1?\nAnswer:"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--k", 4], "pass@4 needs at least 4 samples"),
        (["--temperature", 0], "would be the same"),
        (["--shots", 1], "go together"),
        (["--shots", 1, "--shots-from", "problems.jsonl"], "gives away"),
        (["--shots", 9, "--shots-from", "problems.jsonl"], "has 4"),
        (["--generate-only"], "needs --model, and an --output"),
        (["--no-chat", "--system", "Count."], "are for chats"),
    ],
)
def test_bad_flags_are_named(words, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert run("evaluate", *words, *flags) == 2
    assert message in capsys.readouterr().err


def test_a_newline_that_would_join_the_indentation_is_left_to_the_model():
    hf = ByteTokenizer().to_hf()
    hf.add_tokens(["\n   "])
    joining = from_hf(hf)
    flags = {"encoder_decoder": False, "likely_continuation": "    pass"}
    prompt = text_prompt(joining, "def f():\n", **flags)
    assert (joining.decode(prompt.tokens), prompt.held_back) == ("def f():", "\n")
    assert text_prompt(ByteTokenizer(), "def f():\n", **flags).tokens == list(b"def f():\n")


def test_canonical_solutions_survive_the_llama_2_tokenizer(reference_data, use_model, tmp_path):
    path = reference_data / "HumanEval.jsonl.gz"
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    model_file = str(reference_data / "llama2-tokenizer.model")
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=model_file))
    files = [row["prompt"] + row["canonical_solution"] + "\nprint(1 / 0)" for row in rows]
    known = [[tokenizer.bos_id, *tokenizer.encode(text)] for text in files]
    use_model(tokenizer, lambda ids: next(k[len(ids) :] for k in known if k[: len(ids)] == ids))

    words = ("humaneval", "--problems", path)
    output = tmp_path / "out.json"
    assert run("evaluate", *words, "--model=m", "--generate-only", "--output", output) == 0
    samples = tmp_path / "out.samples.jsonl"
    assert [r["completion"] for r in read_rows(samples)] == [r["canonical_solution"] for r in rows]
    assert not output.exists()
    assert scores_of(output, *words, "--samples", samples, *RUN_CODE)["passed"] == 164
