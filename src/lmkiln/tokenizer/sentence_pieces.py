"""SentencePiece (Kudo and Richardson, 2018): converts its models, and trains unigram ones."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any
from unicodedata import normalize

from sentencepiece import SentencePieceNormalizer, SentencePieceProcessor, SentencePieceTrainer
from sentencepiece import sentencepiece_model_pb2 as schema
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as HfTokenizer
from tokenizers.normalizers import Normalizer, Replace

_Model: Any = schema.ModelProto  # type: ignore[attr-defined]
_Piece, _Trainer = _Model.SentencePiece, _Model().trainer_spec
_BREAK = "\U000e0000"  # Unassigned, as are those from U+E0200. It ends a grapheme and blocks NFC.
_SCALE = 2**24  # Whole scores are read back from JSON exactly, so that ties stay ties.


def convert(model: bytes) -> tuple[HfTokenizer, dict[str, str]]:
    """The tokenizer, and its special pieces under the names that `transformers` gives them."""
    try:
        original = SentencePieceProcessor()
        original.LoadFromSerializedProto(model)
        proto = _Model.FromString(model)
    except Exception as error:  # The type depends on where parsing stops.
        raise ValueError("not a SentencePiece model") from error
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    for reason, found in {
        "word models": trainer.model_type == _Trainer.WORD,
        "unused pieces": any(piece.type == _Piece.UNUSED for piece in proto.pieces),
        "dummy suffixes": trainer.treat_whitespace_as_suffix and spec.add_dummy_prefix,
        "denormalisation rules": proto.denormalizer_spec.precompiled_charsmap,
    }.items():
        if found:
            raise ValueError(f"{reason} are not supported")
    symbols = _pieces(proto, _Piece.USER_DEFINED)
    special = _pieces(proto, _Piece.CONTROL, _Piece.UNKNOWN)
    unknown = proto.pieces[original.unk_id()].piece
    unigram = trainer.model_type == _Trainer.UNIGRAM
    hf_tokenizer = HfTokenizer(
        _unigram(proto, original.unk_id()) if unigram else _bpe(proto, unknown)
    )
    rewrites, splits = _guards(proto)
    if rewrites := _rules(proto) + _spaces(spec) + rewrites:
        hf_tokenizer.normalizer = normalizers.Sequence(rewrites)
    if splits:
        hf_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    hf_tokenizer.decoder = _decoder(proto, unknown)
    hf_tokenizer.add_special_tokens(special)
    hf_tokenizer.encode_special_tokens = True
    for text in special + symbols:
        if hf_tokenizer.encode(text).ids != original.encode(text):
            raise ValueError(f"the text {text!r} would get other ids")
    ids = {f"{n}_token": getattr(original, f"{n}_id")() for n in ("bos", "eos", "pad", "unk")}
    return hf_tokenizer, {name: proto.pieces[n].piece for name, n in ids.items() if n >= 0}


def train_unigram(texts: Iterable[str], size: int, special: Sequence[str]) -> HfTokenizer:
    """Gives back any text exactly. `special` is (EOS, padding, unknown): ids 0, 1 and 2."""
    # The trainer skips a sentence that holds U+2585, and strips a newline that no tab follows.
    texts = [text for whole in texts for text in re.split("[\0▁▅]", whole)]
    counts = Counter("".join(texts))
    ranked = sorted(counts.keys() - {"\n"}, key=lambda char: (-counts[char], char))
    kept = (size - len(special) - 256) * 3 // 4  # The rest is for longer pieces.
    rare = dict.fromkeys(map(ord, ranked[kept:]), "\t")  # No piece spans a tab.
    written = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(text.translate(rare) + "\t" for text in ["\n", *texts]),
        model_writer=written,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        max_sentence_length=1 << 20,  # Bytes.
        seed_sentencepiece_size=8 * size,  # The default of a million is slow.
        shrinking_factor=0.5,
        num_threads=4,  # The order of sums depends on it.
        minloglevel=2,
        bos_id=-1,
        eos_id=0,
        pad_id=1,
        unk_id=2,
        eos_piece=special[0],
        pad_piece=special[1],
        unk_piece=special[2],
        unk_surface=special[2],
    )
    proto = _Model.FromString(written.getvalue())
    proto.normalizer_spec.escape_whitespaces = False  # So that U+2581 is not read as a space.
    for piece in proto.pieces[len(special) :]:
        piece.piece = piece.piece.replace("▁", " ")
    return convert(proto.SerializeToString())[0]


def _pieces(proto: Any, *types: int) -> list[str]:
    """The longest first."""
    return sorted((p.piece for p in proto.pieces if p.type in types), key=len, reverse=True)


def _unigram(proto: Any, unk_id: int) -> models.Model:
    def score(piece: Any) -> float:
        if piece.type == _Piece.USER_DEFINED:
            return 0.1 * (len(piece.piece.encode()) - 1)
        # Text must not match the other kinds, so they cost more than their characters.
        return float(piece.score) if piece.type == _Piece.NORMAL else -10_000

    scores = [(piece.piece, float(round(score(piece) * _SCALE))) for piece in proto.pieces]
    return models.Unigram(scores, unk_id, proto.trainer_spec.byte_fallback)


def _bpe(proto: Any, unknown: str) -> models.Model:
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return models.BPE(
        {piece.piece: number for number, piece in enumerate(proto.pieces)},
        merges,
        unk_token=unknown,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=bool(_pieces(proto, _Piece.USER_DEFINED)),  # No merge leads to those.
    )


def _guards(proto: Any) -> tuple[list[Normalizer], list[Any]]:
    """Keeps text such as "</s>" from the id of that piece, and user-defined symbols whole."""
    symbols = _pieces(proto, _Piece.USER_DEFINED)
    known = {*_pieces(proto, _Piece.NORMAL), *symbols}
    unigram = proto.trainer_spec.model_type == _Trainer.UNIGRAM
    unknown, alone = [], []
    for piece in _pieces(proto, _Piece.CONTROL, _Piece.UNKNOWN, _Piece.BYTE):
        at = next((n for n, char in enumerate(piece) if char not in known), None)
        if at is not None:  # No piece spans an unknown character, so a cut there changes nothing.
            before, char, after = map(re.escape, (piece[:at], piece[at], piece[at + 1 :]))
            unknown.append(f"{before}\\K{char}(?={after})")
        else:
            alone.append(rf"\A{re.escape(piece[0])}(?={re.escape(piece[1:])}\z)")
    if not unigram and not symbols:
        return [], []
    fallback = proto.trainer_spec.byte_fallback
    cuts = [] if unigram else [list(map(re.escape, symbols)), alone]
    cuts.append(unknown if fallback else [])
    splits = [pre_tokenizers.Split(Regex("|".join(cut)), "isolated") for cut in cuts if cut]
    # Without bytes, a run of unknowns is one token. A cut would make two, so swap the character.
    return [Replace(Regex("|".join(unknown)), _BREAK)] if unknown and not fallback else [], splits


def _rules(proto: Any) -> list[Normalizer]:
    """Precompiled would map a whole grapheme by its start, so it gets single characters."""
    spec = proto.normalizer_spec
    steps: list[Normalizer] = [normalizers.Prepend(" ")] if spec.add_dummy_prefix else []
    if not spec.precompiled_charsmap:
        return steps
    mapping = normalizers.Precompiled(spec.precompiled_charsmap)
    steps += [Replace(Regex(r"(?m)(?<=.)\Y"), _BREAK), mapping]
    if "nfkc" in spec.name or spec.name.startswith("nfc"):  # Their longer rules all compose.
        steps += [Replace(_joins(), ""), normalizers.NFC()]
    else:
        rules = SentencePieceNormalizer(model_proto=proto.SerializeToString()).decompile()
        if any(len(source) > 1 for source, _ in rules):
            raise ValueError("custom rules for several characters at once are not supported")
    steps.append(Replace(_BREAK, ""))
    # The rules do not apply to user-defined symbols.
    exempt = [s for s in _pieces(proto, _Piece.USER_DEFINED) if mapping.normalize_str(s) != s]
    hidden = [(symbol, chr(0xE0200 + n)) for n, symbol in enumerate(exempt)]
    return [Replace(*pair) for pair in hidden] + steps + [Replace(b, a) for a, b in hidden]


def _joins() -> Regex:
    """The breaks inside a decomposed letter. The rules leave other marks alone; NFC does not."""
    chars = map(chr, chain(range(0xAC00), range(0x10000, 0x11A00)))  # Hangul is added as ranges.
    letters = "".join(c for c in chars if normalize("NFD", c) != c == normalize("NFC", c))
    marks = "".join(sorted({mark for c in letters for mark in normalize("NFD", c)[1:]}))
    return Regex(f"{_BREAK}(?=[{marks}\u1161-\u1175\u11a8-\u11c2])(?<![{letters}가-힣].)")


def _spaces(spec: Any) -> list[Normalizer]:
    space = "▁" if spec.escape_whitespaces else " "
    steps: list[Normalizer] = [Replace(" ", space)] if spec.escape_whitespaces else []
    if not spec.remove_extra_whitespaces:
        return steps
    extra = r"(?<= ) +" if spec.add_dummy_prefix else r"(?<![^ ]) +"
    return [Replace(Regex(extra), ""), *steps, Replace(Regex(rf"(?<!{space}){space}+\z"), "")]


def _decoder(proto: Any, unknown: str) -> decoders.Decoder:
    spec, surface = proto.normalizer_spec, proto.trainer_spec.unk_surface
    steps: list[decoders.Decoder] = [decoders.Replace("▁", " ")]
    steps.append(decoders.Replace(Regex(rf"\A{re.escape(unknown)}\z"), surface))
    if proto.trainer_spec.byte_fallback:
        steps.append(decoders.ByteFallback())
    steps.append(decoders.Fuse())
    if spec.add_dummy_prefix or spec.remove_extra_whitespaces:
        repeat = "+" if spec.remove_extra_whitespaces else ""
        steps.append(decoders.Replace(Regex(rf"\A(?:(?!{re.escape(surface)}) ){repeat}"), ""))
    return decoders.Sequence(steps)
