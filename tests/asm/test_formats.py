"""One freestanding program, which clang and lld build for every format and architecture."""

import functools
import json
import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

import lmkiln
from lmkiln.asm.formats import parser

PROGRAM = """
#define APART __attribute__((noinline))
#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif
#define MIX(k) for (int i = 0; i < n; i++) if (p[i] > k) p[i + 1] ^= p[i] + n
int puts(const char *);
__attribute__((noreturn)) void abort(void);
struct record { int first[9], count; };

static APART int called(volatile int *p, int n) { MIX(11); return puts("a kiln") + 0x12345678; }
static APART int only_jumped_to(volatile int *p, int n) { MIX(12); return p[n] * p[3]; }
static APART int in_a_table(volatile int *p, int n) { MIX(13); return p[1] - p[n]; }
static APART int passed_on(volatile int *p, int n) { MIX(14); return p[2] | p[n]; }
static APART int gives_up(volatile int *p, int n) { MIX(15); puts("glaze"); abort(); }
static __attribute__((used)) int never_used(volatile int *p, int n) { MIX(16); return p[n] + p[5]; }
static APART int chooses(volatile int *p, int n) {
    switch (n) {
        case 0: return p[1] + 3;
        case 1: return p[2] * p[7];
        case 2: return p[3] - p[8];
        case 3: p[4] = 9; return 1;
        case 4: return p[5] ^ p[9];
        case 5: return p[6] << 3;
        case 6: return p[7] | p[1];
        case 7: p[2] = p[3]; return 4;
    }
    return 0;
}
int (*volatile table[])(volatile int *, int) = {in_a_table, 0};
EXPORTED int counts(volatile struct record *r, int n) {
    volatile int *p = r->first;
    MIX(17);
    return r->count == 77 ? n : r->count + 5;
}
EXPORTED int jumps(volatile int *p, int n) { MIX(18); return only_jumped_to(p + 1, n); }
EXPORTED int start(volatile int *p, int n) {
    table[1] = passed_on;
    if (p[0] == 99) gives_up(p, n);
    return called(p, n) + chooses(p, n) + table[n](p, n) + counts((void *)p, n);
}
"""
EXPORTS = {"counts", "jumps", "start"}
LOCALS = {
    "called",
    "only_jumped_to",
    "in_a_table",
    "passed_on",
    "gives_up",
    "never_used",
    "chooses",
}
TARGETS = [
    *(f"{x}-linux-gnu" for x in ("x86_64", "i686", "aarch64")),
    *(f"{x}-linux-gnueabihf" for x in ("armv7", "thumbv7")),
    *(f"{x}-w64-mingw32" for x in ("x86_64", "i686", "aarch64", "thumbv7")),
    *(f"{x}-apple-macos11" for x in ("x86_64", "arm64")),
]
LIBRARY = "__declspec(dllexport) int puts(const char *s) { return 0; }\n"
LIBRARY += "__declspec(dllexport) void abort(void) {}"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Gives an object, a library, or a stripped library without any table of its functions."""
    if not (shutil.which("clang") and shutil.which("ld.lld")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no clang with lld.")

    @functools.cache
    def make(target, kind, source=PROGRAM, level="-O2", language="c"):
        folder = tmp_path_factory.mktemp(target)

        def clang(*flags, text=""):
            command = ["clang", "-w", f"--target={target}", *map(str, flags)]
            subprocess.run(command, input=text.encode(), cwd=folder, check=True)

        if kind == "object":
            flags = "-fPIC", "-fno-asynchronous-unwind-tables", "-fno-stack-protector"
            flags += ("-mthumb",) * target.startswith("thumb")
            clang("-c", level, *flags, "-x", language, "-", "-o", "out.bin", text=source)
            return folder / "out.bin"
        flags = ["-shared", "-nostdlib", "-fuse-ld=lld"]
        strip = ["-s"]
        if "mingw" in target:
            outputs = "-o", "c.dll", "-Wl,--out-implib,c.lib,--entry=abort"
            clang(*flags, *outputs, "-xc", "-", text=LIBRARY)
            flags += ["c.lib", "-Wl,--entry=start"]
        elif "apple" in target:
            flags += ["-Wl,-undefined,dynamic_lookup"]
            strip = []
        clang(
            make(target, "object", source, level, language),
            *flags,
            "-o",
            "out.bin",
            *strip * (kind == "stripped"),
        )
        if "apple" in target and kind == "stripped":
            strip_macho(folder / "out.bin")
        return folder / "out.bin"

    return make


def strip_macho(path):
    """Of its local symbols and its list of function starts. Not every lld has -x."""
    content = bytearray(path.read_bytes())
    table = content.index(struct.pack("<II", 2, 24))
    (count,) = struct.unpack_from("<I", content, content.index(struct.pack("<II", 11, 80)) + 12)
    (start,) = struct.unpack_from("<I", content, table + 8)
    for entry in range(start, start + 16 * count, 16):
        content[entry + 4] = 0x3C  # A debugger's entry, which names nothing.
    struct.pack_into("<I", content, content.index(struct.pack("<II", 0x26, 16)) + 12, 0)
    path.write_bytes(content)


def by_name(path, **options):
    return {x["name"]: x for x in lmkiln.extract(path, **options)}


def bucket(kind, text, count):
    return f"{kind}:{xxhash.xxh3_64_intdigest(text.encode()) % count}"


@pytest.mark.parametrize("target", TARGETS)
def test_a_stripped_library_has_the_same_functions_and_no_others(build, target):
    named = by_name(build(target, "library"))
    assert named.keys() == EXPORTS | LOCALS
    stripped = by_name(build(target, "stripped"))
    assert {name for name in stripped if not name.startswith("fcn.")} == EXPORTS

    def contents(functions):
        return {x["address"]: (x["tokens"], x["features"]) for x in functions.values()}

    assert contents(stripped) == contents(named)


@pytest.mark.parametrize("kind", ["object", "library"])
@pytest.mark.parametrize("target", TARGETS)
def test_every_architecture_gives_the_features_that_the_source_has(build, target, kind):
    """A change to how these are spelt or hashed needs a new features.MARK."""
    found = {name: set(x["features"]) for name, x in by_name(build(target, kind)).items()}
    assert found.keys() == EXPORTS | LOCALS
    puts, kiln = bucket("import", "puts", 1024), bucket("string", "a kiln", 2048)
    number = bucket("number", f"#{0x12345678}", 1024)
    assert {puts, number} <= found["called"]
    assert kiln in found["called"]
    assert kiln in found["start"]  # Which another compiler might inline it into.
    assert bucket("import", "abort", 1024) in found["gives_up"]
    assert {"load.4.arg0", "@36", "#77", bucket("fact", "compare arg0@36 #77", 4096)} <= found[
        "counts"
    ]
    assert "switch" in found["chooses"]
    assert not any(x.startswith(("import", "string")) for x in found["jumps"] | found["counts"])


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "aarch64-linux-gnu", "arm64-apple-macos11"])
def test_the_names_of_a_binarys_own_functions_are_no_evidence(build, target):
    """In ELF, a library calls its own exports through the stubs that serve its imports."""
    renamed = PROGRAM.replace("counts", "others").replace("called", "second")
    first, second = (
        [(x["tokens"], x["features"]) for x in lmkiln.extract(build(target, "library", source))]
        for source in (PROGRAM, renamed)
    )
    assert first == second


@pytest.mark.parametrize("target", ["i686-linux-gnu", "x86_64-w64-mingw32", "arm64-apple-macos11"])
def test_what_another_member_of_an_archive_defines_is_not_an_import(build, target, tmp_path):
    shutil.copy(build(target, "object"), tmp_path / "program.o")
    shutil.copy(build(target, "object", "int puts(const char *s) { return 1; }"), tmp_path / "c.o")
    subprocess.run(["ar", "rcS", "lib.a", "program.o", "c.o"], cwd=tmp_path, check=True)
    found = by_name(tmp_path / "lib.a")["gives_up"]
    assert found["file"] == f"{tmp_path}/lib.a(program.o)"
    imports = {x for x in found["features"] if x.startswith("import")}
    assert imports == {bucket("import", "abort", 1024)}


SHORT = (
    PROGRAM.partition("struct record")[0]
    + """
static APART int masks(int n) { return n ^ 0x1234; }
static APART int says(int n) { return puts("a kiln") + n; }
static APART int pc(volatile int *p, int n) { MIX(11); return p[n]; }
static APART int falls(volatile int *p, int n) { return pc(p + 1, n * 3); }
EXPORTED int start(volatile int *p, int n) { return puts("glaze") + masks(n) * says(n) + p[0]; }
EXPORTED int other(volatile int *p, int n) { return falls(p, n) + 1; }
"""
)


@pytest.mark.parametrize("kind", ["object", "stripped"])
@pytest.mark.parametrize("target", TARGETS)
def test_an_edit_of_a_short_function_changes_it_and_not_its_caller(build, target, kind):
    edited = SHORT.replace("0x1234", "0x1236").replace("a kiln", "a fire")
    changes = lmkiln.diff(build(target, kind, SHORT), build(target, kind, edited))
    found = [(x["status"], x["new"]) for x in changes if x["status"] != "unchanged"]
    named = by_name(build(target, kind.replace("stripped", "library"), edited), min_instructions=1)
    assert {(status, new and new["address"]) for status, new in found} == {
        ("changed", named[name]["address"]) for name in ("masks", "says")
    }


def test_a_call_into_data_is_compared(build):
    source = ".type f, %function; f: bl 1f; ret; .size f, 8; 1: .inst 0xffffffff"
    path = build("aarch64-linux-gnu", "object", source, language="assembler")
    assert [x["status"] for x in lmkiln.diff(path, path)] == ["unchanged"]


def test_arm_compares_an_import_that_is_called_through_a_register(build):
    source = "__declspec(dllimport) int puts(char *); int f(char *s) { return puts(s) + 1; }"
    old, new = (
        build("thumbv7-w64-mingw32", "object", text)
        for text in (source, source.replace("puts", "atoi"))
    )
    assert [x["status"] for x in lmkiln.diff(old, new)] == ["changed"]


def test_a_universal_file_gives_each_architecture(build, tmp_path):
    slices = {"x86_64": 0x1000007, "arm64": 0x100000C}
    header, body, expected = struct.pack(">II", 0xCAFEBABE, 2), b"", []
    for name, processor in slices.items():
        path = build(f"{name}-apple-macos11", "library")
        header += struct.pack(">5I", processor, 0, 4096 + len(body), path.stat().st_size, 0)
        body += path.read_bytes()
        expected += [x | {"file": f"{tmp_path}/both({name})"} for x in lmkiln.extract(path)]
    (tmp_path / "both").write_bytes(header.ljust(4096, b"\0") + body)
    assert list(lmkiln.extract(tmp_path / "both")) == expected
    (tmp_path / "cut").write_bytes(header.ljust(4096, b"\0") + body[:-9])
    with pytest.raises(lmkiln.UserError, match="cut: a damaged or cut-off universal file"):
        by_name(tmp_path / "cut")


MIXED = """
.syntax unified
.arm
.globl in_arm; .type in_arm, %function
in_arm: push {r4, lr}; ldr r0, =0xE92D4010; blx in_thumb; b 1f
.ltorg
1: add r0, r0, #7; pop {r4, pc}
.thumb
.type in_thumb, %function
in_thumb: cmp r0, #1; tbb [pc, r0]
2: .byte (3f - 2b) / 2, (4f - 2b) / 2
3: it eq; moveq r0, #200; bx lr
4: ldr r0, =0xB510B510; bx lr
.ltorg
"""


@pytest.mark.parametrize("kind", ["object", "library", "stripped"])
def test_arm_and_thumb_are_mixed_and_their_literals_are_not_instructions(build, kind):
    path = build("armv7-linux-gnueabihf", kind, MIXED, language="assembler")
    first, second = lmkiln.extract(path, min_instructions=1)
    assert " ".join(first["tokens"]) == (
        "push_LIST ldr_r0_PTR blx_NUM jmp_REL add_r0_r0_NUM 7 pop_LIST"
    )
    assert " ".join(second["tokens"]) == (
        "cmp_r0_NUM 1 tbb_PTR it_eq moveq_r0_NUM 200 bx_lr ldr_r0_PTR bx_lr"
    )
    assert second["address"] == first["address"] + 28


def test_a_radare2_script_tells_arm_from_thumb(build, tmp_path):
    named, stripped = (
        build("armv7-linux-gnueabihf", kind, MIXED, language="assembler")
        for kind in ("library", "stripped")
    )
    lmkiln.diff(named, stripped, radare2=tmp_path / "names.r2")
    start = by_name(named, min_instructions=1)["in_arm"]["address"]
    first_lines = (tmp_path / "names.r2").read_text().splitlines()[:2]
    assert first_lines == [f"ahb 32 @ {start:#x}", f"ahb 16 @ {start + 28:#x}"]


@pytest.mark.skipif(not shutil.which("r2"), reason="There is no radare2.")
@pytest.mark.parametrize("target", TARGETS)
def test_radare2_takes_every_name(build, target, tmp_path):
    """`pc` is a register too, and only a tail call leads to it."""
    named, stripped = (build(target, kind, SHORT) for kind in ("library", "stripped"))
    lmkiln.diff(named, stripped, radare2=tmp_path / "names.r2")
    command = ["r2", "-q", "-N", "-i", tmp_path / "names.r2", "-c", "aflj", stripped]
    listed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    truth = by_name(named, min_instructions=1)
    assert {x["name"]: x["addr"] for x in listed}.items() >= {
        f"sym.{name}": truth[name]["address"] for name in ("masks", "says", "pc", "falls")
    }.items()


@pytest.mark.parametrize("target", ["aarch64-linux-gnu", "armv7-linux-gnueabihf"])
def test_a_size_that_is_far_too_large_ends_with_its_section(build, target):
    source = ".globl f; .type f, %function; f: b f; .size f, 0x7ff00000; .word 1\n"
    source += '.section .text.other, "ax"; nop; b f'
    found = by_name(build(target, "object", source, language="assembler"), min_instructions=1)
    assert found["f"]["tokens"] == ["jmp_REL"]


def test_a_function_with_several_unwind_entries_is_one(build):
    parts = {"start": "test %ecx, %ecx; je 1f", "part": "inc %eax; 1: ret", "other": "ret"}
    source = ".globl start\n" + "".join(
        f".seh_proc {name}\n{name}:\n.seh_endprologue\n{code}\n.seh_endproc\n"
        for name, code in parts.items()
    )
    path = build("x86_64-w64-mingw32", "stripped", source, language="assembler")
    found = [" ".join(x["tokens"]) for x in lmkiln.extract(path, min_instructions=1)]
    assert found == ["test_ecx_ecx cjmp_REL inc_eax ret", "ret"]


def test_aarch64_tokens_have_no_part_of_an_address(build):
    source = """.type f, %function
    f: stp x29, x30, [sp, #-32]!; adrp x0, value; add x0, x0, :lo12:value; ldr w1, [x0, #12]
    cbz w1, 1f; bl elsewhere; 1: fadd d0, d1, d2; ret
    .data; .zero 40; value: .word 1"""
    for kind in ("object", "library"):
        path = build("aarch64-linux-gnu", kind, source, language="assembler")
        assert " ".join(by_name(path, min_instructions=1)["f"]["tokens"]).replace(
            "adr_", "adrp_"
        ) == (
            "stp_x29_x30_SSP! 32 adrp_x0_NUM add_x0_x0_NUM ldr_w1_MEM 12 cjmp_REL bl_NUM "
            "fadd_d_d_d ret"
        )


@pytest.mark.parametrize("kind", ["object", "stripped"])
@pytest.mark.parametrize(
    "target", ["thumbv7-linux-gnueabihf", "i686-w64-mingw32", "arm64-apple-macos11"]
)
def test_damage_gives_functions_or_a_message(build, target, kind, tmp_path):
    whole, draw, outcomes = build(target, kind).read_bytes(), random.Random(0), set()
    used = [offset for offset, byte in enumerate(whole) if byte]
    for _ in range(20):
        content = bytearray(whole)
        for offset in draw.sample(used, 6):
            content[offset] = draw.choice([0, 255, draw.randrange(256)])
        (tmp_path / "bad").write_bytes(content)
        try:
            outcomes.add(bool(by_name(tmp_path / "bad")))
        except lmkiln.UserError as error:
            outcomes.add(str(error).partition(":")[0])
    assert True in outcomes
    assert outcomes <= {True, str(tmp_path / "bad")}
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(lmkiln.UserError, match=r"cut: a damaged or cut-off (ELF|PE|COFF|Mach-O)"):
        by_name(tmp_path / "cut")


@pytest.mark.parametrize("fault", ["os.abort()", "time.sleep(600)"])
def test_a_parser_that_crashes_or_hangs_costs_only_its_file(build, tmp_path, monkeypatch, fault):
    good = build("x86_64-linux-gnu", "library")
    expected = by_name(good)
    (tmp_path / "lief.py").write_text(f"import os, time\n{fault}")
    parser._PARSER.end()  # A new process imports that one.
    with monkeypatch.context() as patched:
        patched.syspath_prepend(tmp_path)
        patched.setattr(parser, "_SECONDS", 0.5)
        with pytest.raises(lmkiln.UserError, match=r"ELF file \(the parser crashed or did not end"):
            by_name(good)
    assert by_name(good) == expected


def test_the_parser_prints_nothing_of_its_own(build):
    path = build("x86_64-w64-mingw32", "library")
    command = [sys.executable, "-m", "lmkiln", "asm", "extract", path, "--min-instructions", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "never_used" in done.stdout
    assert not done.stderr


def test_a_listing_has_the_features_of_its_code(build, tmp_path):
    lines = "mov eax, dword [rdi + 0x24]; cmp eax, 0x4d; cjmp LABEL4; add eax, 5; LABEL4:; ret"
    Path(tmp_path, "f").write_text(" .name f\n .offset 10\n" + lines.replace("; ", "\n"))
    source = ".intel_syntax noprefix\n.type f, @function\nf: "
    source += lines.replace("cjmp LABEL4", "je 1f").replace("LABEL4", "1").replace(" [", " ptr [")
    path = build("x86_64-linux-gnu", "object", source, language="assembler")
    listed = by_name(tmp_path / "f")["f"]["features"]
    assert listed == by_name(path, min_instructions=1)["f"]["features"]
    assert {"branches:1", "@36", "#77", "#5"} <= set(listed)
