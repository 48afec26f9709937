import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import lmkiln
from lmkiln.asm.diff.bodies import Body
from lmkiln.asm.diff.pairing import Pairing
from lmkiln.asm.diff.similarity import Similarity
from lmkiln.asm.formats import parser
from lmkiln.asm.function import Function

SHARED = "-O1", "-shared", "-fPIC", "-fvisibility=hidden"
TINY = "long tiny(long a) { return a + 7; }\n"


@pytest.fixture(scope="module")
def functions(c_source):
    """The declarations, and then a line for each function."""
    return c_source("f", 30).splitlines(keepends=True)


@pytest.fixture(scope="module")
def patch(gcc, functions, c_source, tmp_path_factory):
    """f3 and tiny change, f7 goes, g0 comes, and f20 moves to the front."""
    folder = tmp_path_factory.mktemp("patch")
    head, *old = functions
    new = [*old]
    new[3] = new[3].replace("return a + b", "return a + b * 3")
    new[7] = ""
    new.insert(0, new.pop(20))
    new += c_source("g", 1, seed=5).splitlines(keepends=True)[1:]
    sources = {"old": [head, *old, TINY], "new": [head, *new[:-1], TINY.replace("7", "8"), new[-1]]}
    for name, lines in sources.items():
        binary = gcc(folder / name, {"a.c": "".join(lines)}, *SHARED, "-nostartfiles")
        subprocess.run(["strip", binary, "-o", folder / f"{name}-stripped"], check=True)
    return folder


def names_in(binary):
    return {x["address"]: x["name"] for x in lmkiln.extract(binary, min_instructions=1)}


def by_true_names(changes, old, new):
    """(status, old name, new name), by the symbols of the unstripped binaries."""
    olds, news = names_in(old), names_in(new)
    return {
        (
            x["status"],
            x["old"] and olds[x["old"]["address"]],
            x["new"] and news[x["new"]["address"]],
        )
        for x in changes
    }


@pytest.mark.parametrize("old", ["old", "old-stripped"])
@pytest.mark.parametrize("new", ["new", "new-stripped"])
def test_a_patch_is_found_with_symbols_or_without(patch, old, new):
    found = by_true_names(lmkiln.diff(patch / old, patch / new), patch / "old", patch / "new")
    assert found == {
        ("changed", "f3", "f3"),
        ("changed", "tiny", "tiny"),
        ("removed", "f7", None),
        ("added", None, "g0"),
        *(("unchanged", f"f{n}", f"f{n}") for n in range(30) if n not in (3, 7)),
    }


EDITS = {  # Each function, with what a patch puts in place of @ before and after.
    "constant": ("return a * @ + 1;", "70001", "70003"),
    "string": ('return puts("@") + 1;', "denied", "a longer text"),
    "condition": ("if (a @ total) puts(text); return 0;", "<", "<="),
    "field": ("return ((char *)a)[@] + 2;", "1", "2"),
    "real": ("return a * @;", "0.123", "0.124"),
    "callee": ("return @(a) + 3;", "first", "second"),
    "imported": ("return @(text) + 4;", "puts", "atoi"),
    "pointer": ("return (long)@ + a;", "first", "second"),
    "variable": ("return @ ^ a;", "total", "other"),
}
SHARED_CODE = """
int puts(const char *), atoi(const char *);
long total, other; char text[9];
__attribute__((noinline)) long first(long a) { return (total += a) + other * 5; }
__attribute__((noinline)) long second(long a) { return other * a - total * 9; }
long keeps(long a) { puts("kept"); return first(a) * 1.75 + second(total++) + other + text[a]; }
long caller(long a) { return constant(a) + string(a) + keeps(a); }
long picks(long a) {
    switch (a) { case 0: puts("zero"); case 1: total++; case 2: return keeps(a);
    case 3: other--; case 4: puts(text); case 5: return first(a); } return 0;
}
int main() { return 0; }
"""


@pytest.mark.parametrize(
    "command_line",
    [
        "gcc -O0",
        "gcc -O2",
        "gcc -O2 -no-pie -fno-pie",
        "gcc -O2 -fPIC -shared",
        "gcc -O2 -c",
        "aarch64-linux-gnu-gcc -O2 -fno-section-anchors",
    ],
)
def test_the_least_edit_is_a_change_and_a_move_is_none(program, tmp_path, command_line):
    compiler, *flags = command_line.split()
    for version, name in enumerate(["old", "new"]):
        before = 'char filler[5000] = {1}; long added() { return puts("moves all"); }\n' * version
        declared, _, defined = SHARED_CODE.partition("long keeps")
        edited = "".join(
            f"__attribute__((noinline)) long {function}(long a) "
            f"{{ {body.replace('@', values[version])} }}\n"
            for function, (body, *values) in EDITS.items()
        )
        source = f"int puts();\n{before}{declared}{edited}long keeps{defined}"
        arguments = [program(compiler), "-w", *flags, "-xc", "-", "-o", tmp_path / name]
        subprocess.run(arguments, input=source, text=True, check=True)
    found = {x["new"]["name"]: x["status"] for x in lmkiln.diff(tmp_path / "old", tmp_path / "new")}
    changes = {name: status for name, status in found.items() if status != "unchanged"}
    assert changes == dict.fromkeys(EDITS, "changed") | {"added": "added"}


def test_the_command_prints_the_changes_and_needs_no_torch(patch, command):
    rows = command("asm", "diff", patch / "old", patch / "new").stdout.splitlines()
    assert [tuple(row.split("\t")[::3]) for row in rows] == [
        ("changed", "f3", "f3"),
        ("changed", "tiny", "tiny"),
        ("added", "", "g0"),
        ("removed", "f7", ""),
    ]
    printed = command("asm", "diff", patch / "old", patch / "new", "--json").stdout
    assert list(map(json.loads, printed.splitlines())) == lmkiln.diff(patch / "old", patch / "new")
    assert "[MODEL] OLD NEW" in command("asm", "diff", patch / "old", status=2).stderr
    code = (
        "import lmkiln, sys; lmkiln.diff('old', 'new-stripped'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=patch, check=True, capture_output=True)


def test_each_binary_is_parsed_once(patch, monkeypatch):
    asked, ask = [], parser._PARSER.ask
    monkeypatch.setattr(parser._PARSER, "ask", lambda content: asked.append(1) or ask(content))
    lmkiln.diff(patch / "old", patch / "new")
    assert len(asked) == 2


def test_a_call_of_another_member_of_an_archive_is_compared_by_name(gcc, tmp_path):
    gcc(tmp_path / "b.o", {"b.c": "int one() { return 1; } int two() { return 2; }"}, "-c")
    for callee in ("one", "two"):
        gcc(tmp_path / "a.o", {"a.c": f"int calls() {{ return {callee}(); }}"}, "-c")
        subprocess.run(["ar", "rc", f"{callee}.a", "a.o", "b.o"], cwd=tmp_path, check=True)
    changes = lmkiln.diff(tmp_path / "one.a", tmp_path / "two.a")
    changed = [x["new"] for x in changes if x["status"] != "unchanged"]
    assert changed == [{"file": f"{tmp_path}/two.a(a.o)", "name": "calls", "address": 0}]


def test_a_renamed_function_is_paired_and_a_replaced_one_is_not(gcc, functions, tmp_path):
    text = "".join(functions[:4]) + TINY
    edited = text.replace("f1(", "renamed(").replace("tiny", "other")
    edited = edited.replace("f2(long *p, long a, int b) {", "next(long *p, long a, int b) { a++;")
    old, new = (gcc(tmp_path / f"{n}.o", {"a.c": x}, "-c") for n, x in enumerate([text, edited]))
    assert by_true_names(lmkiln.diff(old, new, min_instructions=9), old, new) == {
        ("unchanged", "f0", "f0"),
        ("unchanged", "f1", "renamed"),
        *(("removed", name, None) for name in ("f2", "tiny")),
        *(("added", None, name) for name in ("next", "other")),
    }


def test_thousands_of_changed_functions_take_no_matrix_of_all_pairs():
    count, random = 6000, np.random.default_rng(0)
    vectors = random.standard_normal((count, 32), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    order = random.permutation(count).tolist()
    old, new = (
        [Body(Function("", f"fcn.{n}", n, ""), f"{version} {n}", (), 20) for n in numbers]
        for version, numbers in enumerate([range(count), order])
    )
    similarity = Similarity(lambda functions: vectors[[x.address for x in functions]], [0.9], ())
    tracemalloc.start()
    pairs = Pairing(old, new, 10).pairs(similarity)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * count**2
    assert {pair.new: pair.old for pair in pairs} == dict(enumerate(order))


@pytest.mark.parametrize(("flags", "base"), [(["-pie"], 0x100000), (["-no-pie"], 0)])
def test_names_are_written_at_each_programs_own_addresses(gcc, functions, tmp_path, flags, base):
    sources = {"a.c": "".join(functions[:4]) + "int main() { return 0; }"}
    named = gcc(tmp_path / "named", sources, *flags)
    stripped = gcc(tmp_path / "stripped", sources, "-s", *flags)
    address = {name: address for address, name in names_in(named).items()}["f2"]
    for old, new in [(named, stripped), (stripped, named)]:
        lmkiln.diff(old, new, ghidra=tmp_path / "names.txt", radare2=tmp_path / "names.r2")
        assert f"f2 {hex(base + address)} f" in (tmp_path / "names.txt").read_text().splitlines()
        script = (tmp_path / "names.r2").read_text()
        assert f"af @ {hex(address)}\nafn sym.f2 {hex(address)}\n" in script


def test_a_name_stays_one_word_and_never_becomes_a_command(patch, tmp_path):
    hostile = {"f1": "a;!touch x", "f2": "a`!touch x", "f4": "9\n!$(x)|y>z@w~#'\"é"}
    renames = (f"--redefine-sym={old}={new}" for old, new in hostile.items())
    subprocess.run(["objcopy", *renames, patch / "old", tmp_path / "old"], check=True)
    ghidra, radare2 = tmp_path / "names.txt", tmp_path / "names.r2"
    lmkiln.diff(tmp_path / "old", patch / "old-stripped", ghidra=ghidra, radare2=radare2)
    rows = [line.split() for line in ghidra.read_text("ascii").splitlines()]
    assert [len(row) for row in rows] == [3] * 31
    commands = [line.split(" ") for line in radare2.read_text("ascii").splitlines()]
    shapes = [(words[0], len(words)) for words in commands]
    assert shapes == [("f", 4)] * 31 + [("af", 3), ("afn", 3)] * 31
    names = {words[1] for words in commands if words[0] != "af"}
    assert len(names) == 31
    assert all(re.fullmatch(r"sym\.\w+", name) for name in names)


def test_a_name_is_no_longer_than_ghidra_takes_and_takes_no_exports_place(gcc, tmp_path):
    long = "x" * 2000
    names = f"{long}a", f"{long}b", "both"
    sources = {
        "a.c": "".join(
            f"__attribute__((used)) static int {name}(int a) {{ return a + {n}; }}"
            for n, name in enumerate(names, start=1)
        ),
        "b.c": "int both(int a) { return a * a; }",
    }
    named = gcc(tmp_path / "named", sources, "-shared", "-nostartfiles")
    stripped = gcc(tmp_path / "stripped", sources, "-shared", "-nostartfiles", "-s")
    lmkiln.diff(named, stripped, ghidra=tmp_path / "names.txt")
    written = (tmp_path / "names.txt").read_text().split()[::3]
    assert len(set(written)) == 3
    assert max(map(len, written)) <= 2000
    assert "both" not in written


def test_names_overwrite_nothing(patch, tmp_path):
    old, new, notes = patch / "old", patch / "new-stripped", tmp_path / "notes.txt"
    notes.write_text("mine 0x101000 f\n")
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    before = [path.read_bytes() for path in (old, new, notes)]
    for target in (old, new, notes, tmp_path, tmp_path / "link"):
        with pytest.raises(lmkiln.UserError, match="already exists"):
            lmkiln.diff(old, new, ghidra=tmp_path / "fresh", radare2=target)
    with pytest.raises(lmkiln.UserError, match="one file"):
        lmkiln.diff(old, new, ghidra=tmp_path / "fresh", radare2=tmp_path / "fresh")
    with pytest.raises(lmkiln.UserError, match="one executable or shared library"):
        lmkiln.diff([old, patch / "new"], [patch / "old-stripped", new], ghidra=tmp_path / "fresh")
    assert [path.read_bytes() for path in (old, new, notes)] == before
    assert not (tmp_path / "fresh").exists()
