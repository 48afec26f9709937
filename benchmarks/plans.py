"""What `lmkiln plan` foretells, beside what `lmkiln train` then takes. DATA holds the corpora."""

import argparse
import sys
import tempfile
from pathlib import Path

import harness
from word_lists import data_flags

CASES = {
    "Default decoder": "{data}/english/gutenberg_chapters.jsonl --tokens 1500000",
    "Decoder, 8×512": "{data}/english/gutenberg_chapters.jsonl --steps 5 --batch-size 8 "
    "--context 512 --set model.layers=8 --set model.width=512",
    "Chinese, 24×512": "{data}/chinese/hongloumeng.txt --steps 60 --context 512 --batch-size 24",
    "GPT-2, 110M": "{data}/gpt2_chinese/news.txt --recipe gpt2-chinese --steps 25 "
    "--vocab {data}/gpt2_chinese/ch.model",
    "T5, Multi30k": "{data}/seq2seq/multi30k/train.jsonl --recipe seq2seq --epochs 1",
    "T5, spans": "{data}/chinese --recipe span --tokens 800000",
    "UniASM": "{data}/uniasm/train-86.tfrec --val {data}/uniasm/validate-10.tfrec --recipe uniasm "
    "--vocab {data}/uniasm/vocab.txt --epochs 6",
    "Similarity": "{data}/uniasm/out-elfedit-gcc-o0 {data}/uniasm/out-elfedit-gcc-o1 "
    "--recipe similarity --tokens 2000000",
    "T5, 30M words": "--steps 60 --set data.held_out=0.01",
}


def compare(name: str, data: Path, folder: Path) -> list[str]:
    flags: list[object] = [word.format(data=data) for word in CASES[name].split()]
    if "30M" in name:
        flags = data_flags(folder, 30_000_000) + flags
    plan = harness.run_python("-m", "lmkiln", "plan", *flags, "--out", folder / "run", "--json")
    run = harness.run_lmkiln(*flags, out=str(folder / "run"))
    pairs = [
        (plan["peak_memory_bytes"] / 2**20, run["peak_memory_bytes"] / 2**20),
        (plan["seconds"], run["process_seconds"]),
    ]
    return [name, *(x for a, b in pairs for x in (f"{a:,.0f}", f"{b:,.0f}", f"{a / b - 1:+.0%}"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    arguments, rows = parser.parse_args(), []
    for name in (name for name in CASES if any(part in name for part in arguments.only)):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(compare(name, arguments.data, Path(folder)))
        print(*rows[-1], file=sys.stderr)
    print(harness.machine(), end="\n\n")
    harness.print_table(["", "Planned MiB", "Peak", "Error", "Planned s", "Taken", "Error"], rows)


if __name__ == "__main__":
    main()
