"""Text and small tokenizers that need no download."""

import functools
import io
import json
import random
from pydoc_data.topics import topics

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.tokenizer import load_tokenizer
from megatron_lite.tokenizer.line_sample import sample_lines
from megatron_lite.tokenizer.sentencepiece_training import train

PROSE = "\n\n".join(topics.values())[:80_000]
PARAGRAPHS = [paragraph for paragraph in PROSE.split("\n\n") if paragraph.strip()]
CONTROLS = ["<s>", "</s>", "<unk>", "<|endoftext|>"]
ATOMS = [" ", " ", "  ", " " * 17, "\n", "\t", "\r\n", ".", "...", "==", "the", "The", "'s", "'LL"]
ATOMS += ["1", "234", "\u00e9", "e\u0301", "\u65e5\u672c", "\U0001f642", "<0x41>", "\0", "\x04"]
ATOMS += ["\xa0", "\u200b", "\ufffd", "\ufb01", "\x85", "\u2028", "\u3000"]


def odd_texts(count=300, more=()):
    chance = random.Random(0)
    atoms = [*ATOMS, *more]
    return ["".join(chance.choices(atoms, k=chance.randint(1, 12))) for _ in range(count)]


@functools.cache
def our_model(model_type="bpe"):
    return train(sample_lines([PROSE], 10**6, 0), 600, model_type, 1)


def foreign_model(texts=(PROSE,), **settings):
    """With SentencePiece's defaults, which normalize text."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_writer=model,
        **{"vocab_size": 400, "model_type": "bpe", "minloglevel": 2, "num_threads": 1} | settings,
    )
    return model.getvalue()


def extended(model, other, scores=lambda number: 0):
    """With the other's pieces appended, as people extend a model for a new language."""
    proto = ModelProto.FromString(model)
    known = {piece.piece for piece in proto.pieces}
    for number, piece in enumerate(ModelProto.FromString(other).pieces):
        if piece.piece not in known:
            proto.pieces.add(piece=piece.piece, score=scores(number))
    return proto.SerializeToString()


def load_model(folder, model, kind="Llama2Tokenizer", **flags):
    path = folder / "source.model"
    path.write_bytes(model)
    return load_tokenizer(TokenizerConfig(kind, str(path), **flags))


def write_gpt2_files(folder, all_bytes=True):
    import tokenizers

    level = tokenizers.pre_tokenizers.ByteLevel
    built = tokenizers.Tokenizer(tokenizers.models.BPE())
    built.pre_tokenizer = level(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500,
        initial_alphabet=level.alphabet() if all_bytes else [],
        special_tokens=["<|endoftext|>"],
        show_progress=False,
    )
    built.train_from_iterator(PARAGRAPHS, trainer)
    vocab, merges = built.model.save(str(folder))
    return TokenizerConfig("GPT2BPETokenizer", vocab_file=vocab, merge_file=merges)


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
