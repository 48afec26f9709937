"""Small datasets that a model can learn something from, for checks that may fetch nothing."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

_PARTS = (
    ["The potter", "Her apprentice", "A merchant", "The glazier", "An old collector"],
    ["fires", "glazes", "sells", "mends", "drops", "admires"],
    ["a blue bowl", "the tall jar", "two cups", "every tile", "a cracked plate"],
    ["at dawn.", "in the yard.", "with care.", "before the fair."],
)
_OPERATIONS = "mov", "add", "sub", "xor", "and", "or", "cmp", "test", "imul"
_REGISTERS = "rax", "rbx", "rcx", "rdx", "rsi", "rdi"


def sentence(draw: random.Random) -> str:
    return " ".join(map(draw.choice, _PARTS))


def documents(path: Path, count: int) -> Path:
    draw = random.Random(0)
    texts = (" ".join(sentence(draw) for _ in range(40)) for _ in range(count))
    return _written(path, ({"text": text} for text in texts))


def pairs(path: Path, count: int, prefers: bool = False) -> Path:
    """The reply repeats the prompt. With `prefers`, it is chosen over its words in reverse."""
    draw = random.Random(1)
    records = []
    for _ in range(count):
        text = " ".join(sentence(draw) for _ in range(draw.randint(1, 3)))
        replies = {"chosen": text, "rejected": " ".join(reversed(text.split()))}
        records.append({"prompt": text, **(replies if prefers else {"completion": text})})
    return _written(path, records)


def labelled(path: Path, count: int) -> Path:
    """The label tells whether a sentence's words are in reverse."""
    draw = random.Random(2)
    rows = ((sentence(draw).split(), draw.choice([1, -1])) for _ in range(count))
    return _written(path, [{"text": " ".join(x[::way]), "label": way} for x, way in rows])


def events(path: Path, users: int) -> Path:
    """Each item is followed by the next."""
    draw = random.Random(3)
    starts = [draw.randrange(40) for _ in range(users)]
    histories = [range(start, start + draw.randint(3, 20)) for start in starts]
    records = (
        {"user": str(user), "item": str(item % 40), "time": str(item)}
        for user, items in enumerate(histories)
        for item in items
    )
    return _written(path, records)


def builds(folder: Path, count: int) -> list[Path]:
    """Two folders of UniASM's listings. A function's two forms differ in a few instructions."""
    draw = random.Random(2)

    def instruction() -> str:
        return f"{draw.choice(_OPERATIONS)} {draw.choice(_REGISTERS)}, {draw.choice(_REGISTERS)}"

    folders = [folder / "O0", folder / "O2"]
    for number in range(count):
        body = [instruction() for _ in range(draw.randint(12, 40))]
        for build in folders:
            lines = [instruction() if draw.random() < 0.2 else line for line in body]
            build.mkdir(parents=True, exist_ok=True)
            head = f".name f{number}", f".offset {4096 + 256 * number:x}", ".file program"
            (build / f"f{number}.txt").write_text("\n".join([*head, *lines]) + "\n")
    return folders


def _written(path: Path, records: Iterable[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path
