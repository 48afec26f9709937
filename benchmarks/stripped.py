"""How many of a program's functions are found once it is stripped, by format and architecture.

    python benchmarks/stripped.py CORPUS [--programs lua ...] [--targets "ELF x86, gcc" ...]

CORPUS is the folder of binary_corpus.py, whose sources this builds into CORPUS/stripped. It needs
clang, lld, llvm, and gcc for i686-linux-gnu, aarch64-linux-gnu, arm-linux-gnueabihf and MinGW-w64.

Recall is the fraction of the unstripped file's functions that the stripped one has at the same
address, with the same tokens. Precision is the fraction of the stripped file's functions that begin
where one of the unstripped file does. Both count functions of 10 instructions or more.
"""

import argparse
import subprocess
from collections import Counter
from pathlib import Path

import binary_corpus
import harness
import lief

import lmkiln

YAML_VERSION = "-DYAML_VERSION_STRING=0 " + " ".join(
    f"-DYAML_VERSION_{part}=0" for part in ("MAJOR", "MINOR", "PATCH")
)
# The package, and the compiler's arguments.
PROGRAMS = {
    "lua": ("lua5.4", "$(ls src/*.c | grep -v luac)"),
    "bzip2": ("bzip2", "blocksort.c huffman.c crctable.c randtable.c *compress.c bzlib.c bzip2.c"),
    "yaml": (
        "libyaml",
        f"-Iinclude -DYAML_DECLARE_STATIC {YAML_VERSION} src/*.c tests/run-dumper.c",
    ),
}
# Without Apple's or Microsoft's SDK, these take the headers that are here and link no library.
MAC = (
    "clang --target={0}-apple-macos11 -fuse-ld=lld -nostdlib -Wl,-undefined,dynamic_lookup "
    "-U__nonnull -D__linux__ -isystem /usr/include/{0}-linux-gnu "
    "-isystem /usr/{0}-linux-gnu/include -idirafter /usr/include"
)
WINDOWS = (
    "clang --target=aarch64-w64-mingw32 -fuse-ld=lld -nostdlib "
    "-isystem /usr/share/mingw-w64/include -Wl,--entry=main,--Xlink=-force:unresolved"
)
TARGETS = {
    "ELF x86-64, gcc": "gcc -lm",
    "ELF x86-64, clang": "clang -lm",
    "ELF x86, gcc": "i686-linux-gnu-gcc -lm",
    "ELF AArch64, gcc": "aarch64-linux-gnu-gcc -lm",
    "ELF AArch64, clang": "clang --target=aarch64-linux-gnu -lm",
    "ELF ARM, gcc": "arm-linux-gnueabihf-gcc -marm -lm",
    "ELF Thumb, gcc": "arm-linux-gnueabihf-gcc -mthumb -lm",
    "ELF Thumb, clang": "clang --target=arm-linux-gnueabihf -march=armv7-a -mthumb -lm",
    "PE x86-64, gcc": "x86_64-w64-mingw32-gcc",
    "PE x86, gcc": "i686-w64-mingw32-gcc",
    "PE AArch64, clang": WINDOWS,
    "Mach-O x86-64, clang": MAC.format("x86_64"),
    "Mach-O AArch64, clang": MAC.format("aarch64"),
}
TABLES = ".eh_frame", ".eh_fram", ".pdata", ".ARM.exidx"


def build(program: str, target: str, level: str, corpus: Path) -> Path:
    """Beside it lie a stripped copy, and one that has no table of its functions either."""
    path = corpus / "stripped" / f"{program} {target} {level}" / "program.exe"
    if not path.with_name("bare").exists():
        package, arguments = PROGRAMS[program]
        project = next(x for x in binary_corpus.PROJECTS if x.package == package)
        binary_corpus.fetch([package], corpus / "sources")
        tree = binary_corpus.unpack(project, corpus / "sources")
        path.parent.mkdir(parents=True, exist_ok=True)
        compiler, _, flags = TARGETS[target].partition(" ")
        binary_corpus.run(f"{compiler} {arguments} {flags} -w -{level} -o '{path}'", tree)
        subprocess.run(["llvm-strip", path, "-o", path.with_name("stripped")], check=True)
        path.with_name("bare").write_bytes(without_tables(path.with_name("stripped")))
    return path


def without_tables(path: Path) -> bytes:
    content, binary = bytearray(path.read_bytes()), lief.parse(path)
    spans = [(x.offset, x.size) for x in binary.sections if x.name in TABLES]
    if starts := getattr(binary, "function_starts", None):
        spans.append((starts.data_offset, starts.data_size))
    for offset, size in spans:
        content[offset : offset + size] = bytes(size)
    return bytes(content)


def count(path: Path) -> Counter[str]:
    every = {x["address"] for x in lmkiln.extract(path, min_instructions=1)}
    named = {x["address"]: x["tokens"] for x in lmkiln.extract(path)}
    counts = Counter(functions=len(named))
    for kind in ("stripped", "bare"):
        found = {x["address"]: x["tokens"] for x in lmkiln.extract(path.with_name(kind))}
        counts[f"{kind} same"] = sum(found.get(at) == tokens for at, tokens in named.items())
        counts[f"{kind} true"] = len(found.keys() & every)
        counts[f"{kind} found"] = len(found)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--levels", nargs="+", default=["O0", "O2"])
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    rows = []
    for target in arguments.targets:
        counts = Counter[str]()
        for program in arguments.programs:
            for level in arguments.levels:
                counts += count(build(program, target, level, corpus))
        rows.append([target, f"{counts['functions']:,}"])
        for kind in ("stripped", "bare"):
            rows[-1].append(f"{counts[f'{kind} same'] / counts['functions']:.3f}")
            rows[-1].append(f"{counts[f'{kind} true'] / counts[f'{kind} found']:.3f}")
    columns = ["Recall", "Precision", "Recall, no tables", "Precision, no tables"]
    harness.print_table(["Target", "Functions", *columns], rows)


if __name__ == "__main__":
    main()
