"""A run's task scores against those that lm-eval gives its export, with its own task configs."""

import math
from pathlib import Path

import pytest

from megatron_lite.config.sections.tokenizer import TokenizerConfig
from tests.evaluation.files import scores_of, write_rows
from tests.evaluation.published import hugging_face_rows, write_originals
from tests.support import job, series, train
from tests.tokenizer.samples import PARAGRAPHS, our_model, write_gpt2_files, write_jsonl

LENGTH = 112  # About half of the MMLU questions are longer.


def lm_eval_results(export, files, cache):
    from lm_eval import evaluator, tasks
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks._yaml_loader import load_yaml

    opened = {}
    for name, file in files.items():
        folder = "mmlu/default" if name.startswith("mmlu") else name.partition("_")[0]
        config = load_yaml(Path(tasks.__file__).parent / folder / f"{name}.yaml")
        splits = dict.fromkeys(["train", "validation", "test", "dev"], str(file))
        config |= {"dataset_path": "json", "dataset_name": None, "num_fewshot": 0}
        config["dataset_kwargs"] = {"data_files": splits, "cache_dir": str(cache)}
        opened[name] = ConfigurableTask(config=config)
    model = HFLM(str(export), device="cpu", dtype="float32", batch_size=16)
    assert model.max_length == LENGTH
    return evaluator.evaluate(model, opened, bootstrap_iters=0, log_samples=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SentencePiece", "byte-level BPE"])
def test_a_run_and_evaluate_agree_with_lm_eval(kind, tmp_path):
    pytest.importorskip("lm_eval")
    if kind == "SentencePiece":  # It adds BOS.
        (tmp_path / "tokenizer.model").write_bytes(our_model())
        tokenizer = TokenizerConfig("Llama2Tokenizer", str(tmp_path / "tokenizer.model"))
    else:
        tokenizer = write_gpt2_files(tmp_path)
    names = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")
    rows, run, export = hugging_face_rows(50), tmp_path / "run", tmp_path / "run" / "hf"
    files = {name: write_rows(tmp_path / f"{name}.jsonl", each) for name, each in rows.items()}
    write_jsonl(tmp_path / "text.jsonl", PARAGRAPHS)
    flags = {name: getattr(tokenizer, name) for name in names} | {
        "train_data": tmp_path / "text.jsonl",
        "data_cache_path": tmp_path / "cache",
        "vocab_size": None,
        "seq_length": LENGTH,
        "init_method_std": 0.2,
        "train_iters": 3,
        "eval_tasks": list(files.values()),
        "export_hf": True,
    }
    train(job(None, run, **flags))
    originals = write_originals(tmp_path, rows)
    words = ["multiple-choice", "--model", export, "--problems", *originals]
    stored = scores_of(tmp_path / "scores.json", *words)
    assert 0 < stored["by_source"][str(originals[-1])]["truncated"] < 50

    theirs = lm_eval_results(export, files, tmp_path / "datasets")
    for name, of_export in zip(files, stored["tasks"].values(), strict=True):
        result, bits, size = theirs["results"][name], 0.0, 0
        for sample in theirs["samples"][name]:
            query, choice = sample["arguments"][gold := int(sample["target"])]
            bits -= sample["filtered_resps"][gold][0] / math.log(2)
            size += len((query + choice).encode()) - len(query.rstrip().encode())
        for ours in (series(run, "tasks")[-1][name], of_export):
            assert ours["accuracy"] == pytest.approx(result["acc,none"])
            normalized = result.get("acc_norm,none", result["acc,none"])  # MMLU's are letters.
            assert ours["accuracy_norm"] == pytest.approx(normalized)
            assert ours["gold_bits_per_byte"] == pytest.approx(bits / size, rel=1e-6)
