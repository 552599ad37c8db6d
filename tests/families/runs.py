"""Short runs that start from a Hugging Face folder."""

from tests import support

_UNSET = ("tokenizer_type", "vocab_size", "hidden_dropout", "attention_dropout")


def job(save, **options):
    corpus = save.parent / "corpus"
    if not corpus.with_suffix(".idx").exists():
        support.write_corpus(corpus, documents=60)
    values = dict.fromkeys(_UNSET) | {"train_iters": 2, "global_batch_size": 4, "eval_iters": 0}
    return support.job(corpus, save, {}, **values | {"split": "100,0,0"} | options)


def continued(base, save, **options):
    support.train(job(save, hf_model=base, **options))
    return save
