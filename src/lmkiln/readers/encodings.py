"""Tells the encoding of a stream. chardet ranks the readings; this module decides when to doubt."""

import codecs
import functools
import re
from typing import BinaryIO

# UTF-32's byte order marks come first, because one of them starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_MULTIBYTE = "gb18030", "cp950", "cp932", "cp949", "euc_jis_2004"
# These are candidates only so that their text is not taken for cp1252.
_LATIN = "cp1250", "cp1254", "cp1257", "cp1258", "iso8859-2"
_OLD_WESTERN = "mac-roman", "cp850"
_CYRILLIC = "cp1251", "koi8-r", "koi8-u", "cp866", "iso8859-5", "mac-cyrillic"
_ALPHABETS = *_CYRILLIC, "cp1253", "iso8859-7", "cp1255", "cp1256", "cp874"
_LEGACY = "cp1252", *_MULTIBYTE, *_LATIN, *_OLD_WESTERN, *_ALPHABETS
# Together these hold the characters in everyday use, about a third of what two bytes can be.
_EVERYDAY = "gb2312", "big5", "shift_jis", "cp1252", "cp1250", "cp1251", "cp1254", "cp1256"

_BLOCK, _HEAD, _SAMPLE = 2**16, 2**12, 2**14  # Bytes.
_CONTROLS = bytes([*range(7), *range(14, 26), *range(28, 32)])
_ASCII = bytes(range(128))
_ASCII_RUN = re.compile(rb"([\0-\x7f]{8})[\0-\x7f]+([\0-\x7f]{8})")
_ISO_2022 = re.compile(rb"\x1b\$(?:[@B]|(\)C))")
_ENGLISH = re.compile(r"[a-z]’(?:s|t|d|m|ll|re|ve)\b| [–—] |\d–\d|[£€]\d")
# A row each: rare signs and runs, stray capitals, signs within words, words of accents alone.
_UNLIKE_WESTERN = re.compile(
    r"""[ÿŽ¤¦¨¬¯¸ˆ˜ƒ\ufffd] | [À-ÿ]{4} | [¡-¿÷×†‡‰]{3} | (?<![\d(])(?<!\d\s)€(?!\s?\d)
    | [a-zß-öø-ÿ][À-ÖØ-ÞŠŒŸ] | [À-Þ]{2}[a-z] | Ò[A-Z]?[a-z] | [.,;!?][ÓÕ]
    | [^\W\d][¡-¬®-³µ¶¹-¿÷€‚„“”†‡‰‹›•™][^\W\d] | \b[¹³¼¾][a-z] | [a-z][£¥¿¹±„‡]
    | (?<![\w’'])(?![àáåèéêíóôöøúÀÁÅÈÉÍÓØ×÷](?!\w))[À-ÿ]+(?![\w’'])
    """,
    re.VERBOSE,
)


def likely_encodings(stream: BinaryIO) -> list[str]:
    """Names one codec if sure, several (best first) if in doubt, and none if this is not text.

    Decode strictly: the stream may be damaged, and is read only as far as the answer needs.
    """
    head = b""
    while len(head) < _HEAD and (block := stream.read(_HEAD - len(head))):
        head += block
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return [encoding]
    controls = _controls(head)
    wide = _wide_readings(head) if controls or _may_be_chinese_utf16(head) else {}
    if len(sure := [name for name, text in wide.items() if _is_ample(text)]) == 1:
        return sure
    if wide and controls:
        return [*wide, "utf-8"]
    if controls > max(1, len(head) // 50) or b"\0\0" in head:
        return []
    sample = _sample(head, stream)
    if sample.isascii() and (escape := _ISO_2022.search(sample)):
        return ["iso2022_kr" if escape[1] else "iso2022_jp", "utf-8"]
    good, bad = _count(sample, "utf-8")
    return [*wide, *(["utf-8"] if good >= 2 * bad else _legacy_encodings(sample))]


def _controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, _CONTROLS))


def _read(data: bytes, encoding: str) -> str:
    """Damage reads as U+FFFD, but for a last character that is cut."""
    return codecs.getincrementaldecoder(encoding)("replace").decode(data)


def _count(data: bytes, encoding: str) -> tuple[int, int]:
    """The number of sound characters outside ASCII, and of faults."""
    text = data.decode(encoding, "ignore")
    faults = len(data.decode(encoding, "replace")) - len(text)
    return len(text) - len(text.encode("ascii", "ignore")), faults


def _may_be_chinese_utf16(head: bytes) -> bool:
    """It can lack control bytes, but has few that read as spaces, and many outside ASCII."""
    return (
        "\ufffd" in _read(head, "utf-8")
        and head.count(b" ") < max(2, len(head) / 16)
        and len(head.translate(None, _ASCII)) >= min(len(head) - 24, len(head) / 6)
    )


def _wide_readings(head: bytes) -> dict[str, str]:
    """chardet finds UTF-16 by its zero bytes, which Chinese can lack."""
    if len(head) % 2 and len(head) < 64:  # A longer one may have been cut.
        return {}
    if len(re.findall(rb"[A-Za-z ]", head)) >= 0.75 * len(head):  # Their pairs read as Chinese.
        return {}
    readings = {name: _read(head, name) for name in ("utf-16-le", "utf-16-be")}
    return {
        name: text
        for name, text in readings.items()
        if text and sum(map(_is_everyday, text)) >= 0.85 * len(text)
        if _controls(text.encode()) <= len(text) / 50
    }


@functools.cache
def _is_everyday(character: str) -> bool:
    hangul = len(character.encode("euc_kr", "ignore")) == 2
    return hangul or character > "\uffff" or any(character.encode(e, "ignore") for e in _EVERYDAY)


def _is_ample(text: str) -> bool:
    """Other bytes do not pass for this much UTF-16 by chance."""
    return len(set(text)) >= 16 or len(text.encode("latin-1", "ignore")) > max(1, len(text) // 2)


def _sample(block: bytes, stream: BinaryIO) -> bytes:
    """The first bytes outside ASCII, with their neighbours."""
    sample = b""
    while block:
        if block.isascii():
            if b"\x1b" in block and sample.isascii() and (escape := _ISO_2022.search(block)):
                return escape[0]
            block = block[:8] + block[8:][-8:]
        sample = _ASCII_RUN.sub(rb"\1 \2", sample + block)
        good, bad = _count(sample, "utf-8")
        if len(sample) >= _SAMPLE or good >= 32 * max(1, bad):
            break
        block = stream.read(_BLOCK)
    return sample[:_SAMPLE]


def _scores(sample: bytes) -> dict[str, float]:
    import chardet  # A tenth of a second, which UTF-8 need not pay.

    def rank(data: bytes) -> dict[str, float]:
        found = chardet.detect_all(
            b" " + data,  # Or a first word could be taken for a file format's mark.
            ignore_threshold=True,
            compat_names=False,
            include_encodings=_LEGACY,
        )
        return {(r["encoding"] or "").replace("big5hkscs", "cp950"): r["confidence"] for r in found}

    scores = rank(sample)
    for name in _MULTIBYTE:  # chardet rules a codec out for a single fault.
        good, bad = _count(sample, name)
        if 0 < bad <= good / 20:
            scores[name] = rank(sample.decode(name, "ignore").encode(name)).get(name, 0)
    return scores


def _rivals(sample: bytes) -> dict[str, float]:
    """The score of each distinct reading, best first."""
    scores = _scores(sample)
    # Other alphabets fill whole words, and chardet takes a lone "è" for the Russian "и".
    whole_words = re.search(rb"[\x80-\xff]{3}", sample)
    readings: dict[str, list[str]] = {}  # Codecs that give the same text do not compete.
    for name in _LEGACY:
        if name in scores and (whole_words or name not in _ALPHABETS):
            text = sample.decode(name, "replace")
            if name in _MULTIBYTE or not re.search("[\x80-\x9f]", text):
                readings.setdefault(text, []).append(name)
    best = {names[0]: max(scores[name] for name in names) for names in readings.values()}
    return dict(sorted(best.items(), key=lambda item: -item[1]))


def _legacy_encodings(sample: bytes) -> list[str]:
    western = re.sub(r"\\[nrt]", " ", sample.decode("cp1252", "replace"))  # JSON's line ends.
    if _ENGLISH.sub("", western).isascii():
        return ["cp1252"]
    scores, high = _rivals(sample), len(sample.translate(None, _ASCII))
    odd = len(_UNLIKE_WESTERN.findall(western))
    odd += len(re.findall("[ðþý]", western)) if high < 20 else 0  # As likely Turkish as Icelandic.
    odd += high if re.search("Ã[¡-¿]|â€", western) else 0  # Some of it is UTF-8.
    if "cp1252" in scores and odd <= high / 25:
        # Single-byte codecs share their score for the ASCII, so a small lead means much.
        leads = {"cp1252": 0} | dict.fromkeys(_OLD_WESTERN, 0.99) | dict.fromkeys(_MULTIBYTE, 2)
        lead = 1.1 if high < 20 else 1.01
        if all(scores["cp1252"] >= leads.get(name, lead) * scores[name] for name in scores):
            return ["cp1252"]
    top = next(iter(scores), "")
    first, second, *_ = *scores.values(), 0, 0
    if top != "cp1252" and high >= 12 and first >= max(0.04, second * (2.5 if high >= 40 else 5)):
        return [top]
    if odd and high <= 8 and not (top in _MULTIBYTE and first >= 0.02):
        return ["utf-8"]  # Stray bytes, whose line the caller will name.
    if high >= 200 and first < 0.02:
        return []
    return [top, "utf-8"] if len(scores) == 1 else list(scores)[:3]
