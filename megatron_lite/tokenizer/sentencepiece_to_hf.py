"""A SentencePiece model as a tokenizer.json that gives the same ids, where one can.

transformers' own conversion gives other ids for text that starts with a space.
"""

from collections import defaultdict
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing

from megatron_lite.runtime.errors import listed
from megatron_lite.tokenizer.sentencepiece_proto import SPACE, Piece, TrainerSpec

UNREACHABLE = -1e4  # a unigram score that any other way to spell the text beats


def obstacle(proto: Any) -> str | None:
    """Why every tokenizer.json would give other ids for ordinary text."""
    spec = proto.trainer_spec
    if spec.model_type not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM, TrainerSpec.CHAR):
        return "it is a word model"
    if spec.treat_whitespace_as_suffix or not proto.normalizer_spec.escape_whitespaces:
        return "it does not mark a space at the start of the next word"
    if spec.model_type == TrainerSpec.BPE and (tied := _tied_pieces(proto)):
        # SentencePiece then joins the leftmost pair, and a list of merges cannot say so.
        return f"its pieces {listed(tied, 3)} have one score, where each needs its own"
    return None


def rare_obstacle(proto: Any, processor: Any, definition: str) -> str | None:
    """Why `definition` may give other ids for some text."""
    if proto.normalizer_spec.precompiled_charsmap:
        return "it normalizes text, which the libraries do differently for combining characters"
    if _pieces_of(proto, Piece.UNUSED):
        return "it has pieces that are marked as unused"
    if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:
        is_exact = all((piece.score * 16).is_integer() for piece in proto.pieces)
        return None if is_exact else "the libraries round sums of its scores differently"
    texts = _self_overlaps(_pieces_of(proto, Piece.NORMAL))
    backend = Tokenizer.from_str(definition)
    rows = backend.encode_batch_fast(texts, add_special_tokens=False)
    for text, row in zip(texts, rows, strict=True):
        if row.ids != processor.encode(text):
            return f"no order of merges gives its ids for {text[:30]!r}"
    return None


def _tied_pieces(proto: Any) -> list[str]:
    """The most that merges lead to and that share a score. Runs of one character may."""
    normal = set(_pieces_of(proto, Piece.NORMAL))
    by_score = defaultdict(list)
    for piece in proto.pieces:
        by_score[piece.score].append(piece.piece)

    def is_merged(piece: str) -> bool:
        halves = ({piece[:cut], piece[cut:]} for cut in range(1, len(piece)))
        return piece in normal and any(pair <= normal for pair in halves)

    ties = [list(filter(is_merged, group)) for group in by_score.values() if len(group) > 1]
    mixed = [group for group in ties if len(group) > 1 and len(set("".join(group))) > 1]
    return max(mixed, key=len, default=[])


def _self_overlaps(pieces: list[str]) -> list[str]:
    """Texts with the remaining ties: a piece that repeats itself fits in several places."""
    periods = {
        piece[:period]
        for piece in pieces
        for period in range(1, len(piece) // 2 + 1)
        if piece[period:] == piece[:-period]
    }
    longest = 3 * max(map(len, pieces), default=0)
    return [f"x{(unit * longest)[:size]}x" for unit in sorted(periods) for size in range(longest)]


def convert(proto: Any, bos_id: int | None) -> str:
    spec = proto.trainer_spec
    built = Tokenizer(_unigram(proto) if spec.model_type == TrainerSpec.UNIGRAM else _bpe(proto))
    built.normalizer, built.pre_tokenizer = _preparation(proto)
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        decoding.append(decoders.Strip(" ", left=1))
    built.decoder = decoders.Sequence(decoding)
    controls = _pieces_of(proto, Piece.CONTROL) + _pieces_of(proto, Piece.UNKNOWN)
    built.add_special_tokens([AddedToken(piece, normalized=False) for piece in controls])
    if bos_id is not None:
        bos = proto.pieces[bos_id].piece
        built.post_processor = TemplateProcessing(
            single=[bos, "$A"],
            pair=[bos, "$A", f"{bos}:1", "$B:1"],
            special_tokens=[(bos, bos_id)],
        )
    return str(built.to_str())


def _pieces_of(proto: Any, kind: int) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type == kind]


def _bpe(proto: Any) -> Any:
    return models.BPE(
        {piece.piece: id_ for id_, piece in enumerate(proto.pieces)},
        _merges(proto),
        unk_token=_pieces_of(proto, Piece.UNKNOWN)[0],
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=bool(_pieces_of(proto, Piece.USER_DEFINED)),  # No merge leads to those.
    )


def _merges(proto: Any) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the best score first."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == Piece.NORMAL}
    merges = [
        (left, right)
        for piece in scores
        for cut in range(1, len(piece))
        if (right := piece[cut:]) in scores and (left := piece[:cut]) in scores
    ]
    # Among equal scores (Llama 2's runs of spaces) the leftmost pair wins, which is the pair
    # whose left side has already grown.
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
    return merges


def _unigram(proto: Any) -> Any:
    spelled = (Piece.NORMAL, Piece.USER_DEFINED)
    scored = [(p.piece, p.score if p.type in spelled else UNREACHABLE) for p in proto.pieces]
    unknown = next(id_ for id_, piece in enumerate(proto.pieces) if piece.type == Piece.UNKNOWN)
    return models.Unigram(scored, unknown, byte_fallback=proto.trainer_spec.byte_fallback)


def _preparation(proto: Any) -> tuple[Any, Any]:
    """The normalizer and the pre-tokenizer."""
    spec = proto.normalizer_spec
    normalizing: list[Any] = []
    splitting: list[Any] = []
    if spec.precompiled_charsmap:
        normalizing.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        edges = r" +\z" if spec.add_dummy_prefix else r"\A +| +\z"
        normalizing.append(normalizers.Replace(Regex(edges), ""))
        normalizing.append(normalizers.Replace(Regex(" {2,}"), " "))
    if spec.add_dummy_prefix and not spec.remove_extra_whitespaces:
        # Metaspace adds no prefix to text that starts with its mark, and SentencePiece does. So
        # spaces are marked first, and the prefix is a plain space until the next step marks it.
        normalizing.append(normalizers.Replace(" ", SPACE))
        splitting.append(pre.Metaspace(" ", prepend_scheme="first", split=False))
    prepends = spec.add_dummy_prefix and spec.remove_extra_whitespaces
    splitting.append(pre.Metaspace(SPACE, "first" if prepends else "never", split=False))
    symbols = sorted(_pieces_of(proto, Piece.USER_DEFINED), key=len, reverse=True)
    is_unigram = proto.trainer_spec.model_type == TrainerSpec.UNIGRAM
    if symbols and not is_unigram:
        escaped = ("".join(f"\\x{{{ord(letter):x}}}" for letter in symbol) for symbol in symbols)
        splitting.append(pre.Split(Regex("|".join(escaped)), "isolated"))
    has_bytes = is_unigram and proto.trainer_spec.byte_fallback
    if has_bytes and not any("<0" in piece for piece in _pieces_of(proto, Piece.NORMAL)):
        # Otherwise a typed "<0x41>" could be taken for that byte's piece.
        splitting.append(pre.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    return normalizers.Sequence(normalizing), pre.Sequence(splitting)
