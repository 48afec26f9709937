import json
import random
import re
import shutil
import subprocess
import sys

import pytest

import lmkiln
from lmkiln.asm.tokens import normalise

PROGRAM = """
extern int total;
int puts(const char *);
static __attribute__((noinline)) int hidden(int *p, int n) {
    int sum = 0;
    for (int i = 0; i < n; i++) sum += p[i] > 77 ? puts("big") : p[i] * total;
    return sum;
}
int walk(int *p, int n) { return n < 2 ? hidden(p, n) : walk(p, n / 2) * walk(p + 1, n - 3) + 9; }
int relay(int *p, int n) {
    for (int i = 0; i < n; i++) total += p[i] ^ 321;
    if (total == 5) return puts("five");
    return hidden(p, total);
}
"""
MAIN = "int total; int walk(int *, int); int main(int n, char **v) { return walk((int *)v, n); }"


def texts(path, key="name", **options):
    return {x[key]: " ".join(x["tokens"]) for x in lmkiln.extract(path, **options)}


def without_distances(text):
    """A distance from the instruction pointer depends on the layout."""
    return re.sub(r"(PTR\S*)( \d+)+", r"\1", text)


@pytest.mark.parametrize(
    ("instruction", "tokens"),
    [
        ("mov qword [rbp - 0x18], rdi", "mov_qword_SBP_rdi 24"),
        ("mov dword [rbp - 4], 0", "mov_dword_SBP_NUM"),
        ("sub rsp, 8", "sub_rsp_NUM 8"),
        ("mov dword [rax + 0x10], 0x20", "mov_dword_MEM_NUM 16 32"),
        ("lea rdi, [rip + 0x2f1c]", "lea_rdi_PTR"),
        ("mov rax, qword [rsp]", "mov_rax_qword_MEM"),
        ("mov rax, qword fs:[0x28]", "mov_rax_qword_fs_MEM 40"),
        ("movaps xmmword [rbp - 0x80], xmm0", "movaps_xmmword_SBP_XMM 128"),
        ("movsb byte [rdi], byte [rsi]", "movsb_byte_MEM"),
        ("call 0x430", "call_NUM"),
        ("cjmp LABEL5", "cjmp_REL"),
        ("add rax, 0xffffffffffffff80", "add_rax_NUM"),
    ],
)
def test_an_instruction_has_the_originals_tokens(instruction, tokens):
    assert normalise(instruction) == tokens


def test_the_listings_assembled_again_give_their_own_tokens(shared_data, gcc, tmp_path):
    """So the disassembler spells every instruction in them as radare2 did."""
    listings, source = sorted((shared_data / "uniasm").glob("out-*/*")), ".intel_syntax noprefix\n"
    for number, path in enumerate(listings):
        body = "\n".join(line.strip() for line in path.read_text().splitlines()[3:])
        for label in set(re.findall(r"LABEL\d+", body)):  # Some are not where they were listed.
            body = re.sub(
                rf"{label}\b", f".L{number}{label}" if f"{label}:" in body else "1b", body
            )
        body = body.replace("cjmp", "je")
        body = re.sub(r"(?m)^(call|j\w+) 0x\w+", r"\1 elsewhere", body)
        body = re.sub(r"(byte|word) (?=\[|[c-g]s:)", r"\1 ptr ", body)
        source += (
            f".type f{number}, @function\nf{number}:\n1:\n{body}\n.size f{number}, . - f{number}\n"
        )
    found = texts(gcc(tmp_path / "all.o", {"all.s": source}, "-c"), min_instructions=1)
    assert [found[f"f{n}"] for n in range(108)] == [
        " ".join(x["tokens"]) for x in lmkiln.extract(listings)
    ]


def test_a_listing_keeps_its_name_but_for_the_prefix(shared_data):
    folder = shared_data / "uniasm/out-elfedit-gcc-o1"
    found = {x["name"]: x for x in lmkiln.extract(folder)}
    assert len(found) == 48
    assert {"buildargv", "dos_lbasename", "print_version", "entry0", "dupargv"} <= found.keys()
    assert found["adjust_relative_path"]["address"] == 0x4F3F


@pytest.mark.parametrize("flags", [["-O0"], ["-O2"], ["-O2", "-ffunction-sections"]], ids=" ".join)
def test_an_object_and_an_archive_read_as_the_linked_program_does(gcc, tmp_path, flags):
    program = gcc(tmp_path / "program", {"a.c": PROGRAM, "main.c": MAIN}, *flags)
    member = gcc(tmp_path / "a_member_with_a_long_name.o", {"a.c": PROGRAM}, "-c", *flags)
    subprocess.run(["ar", "rcs", tmp_path / "lib.a", member], check=True)
    linked, own = texts(program), texts(member)
    assert own.keys() == {"hidden", "walk", "relay"}
    assert own == texts(tmp_path / "lib.a")
    assert own == {name: without_distances(linked[name]) for name in own}
    assert "call_REL" in own["walk"]
    assert "call_REL" not in own["relay"]
    assert "puts" not in json.dumps(linked)
    assert set(texts(tmp_path / "lib.a", "file")) == {f"{tmp_path}/lib.a({member.name})"}


@pytest.mark.parametrize("flags", [[], ["-no-pie"], ["-shared", "-fPIC"]], ids=str)
def test_stripping_changes_only_the_names(gcc, tmp_path, flags):
    program = gcc(tmp_path / "program", {"a.c": PROGRAM, "main.c": MAIN}, "-O2", *flags)
    named = {x["address"]: x for x in lmkiln.extract(program)}
    subprocess.run(["strip", program], check=True)
    stripped = texts(program, "address")
    ours = [x for x in named.values() if x["name"] in ("hidden", "walk", "relay")]
    assert [stripped[x["address"]] for x in ours] == [" ".join(x["tokens"]) for x in ours]
    assert len(ours) == 3
    assert stripped.keys() <= named.keys()  # No stub of the linker counts as a function.
    assert ("walk" in texts(program)) == ("-shared" in flags)

    content = bytearray(program.read_bytes())
    content[40:48], content[60:64] = bytes(8), bytes(4)  # Now it has no section headers either.
    program.write_bytes(content)
    assert stripped.items() <= texts(program, "address").items()


def test_an_object_without_local_symbols_is_read_by_its_unwind_table(gcc, tmp_path):
    member = gcc(tmp_path / "a.o", {"a.c": PROGRAM}, "-c", "-O1")
    before = texts(member, "address")
    subprocess.run(["strip", "--strip-unneeded", member], check=True)
    assert texts(member, "address") == before
    assert "fcn.00000000" in texts(member)


def test_addresses_are_those_of_the_symbols(gcc, tmp_path, command):
    program = gcc(tmp_path / "program", {"a.c": PROGRAM, "main.c": MAIN}, "-O1")
    symbols = subprocess.run(["nm", program], capture_output=True, text=True).stdout
    rows = list(map(json.loads, command("asm", "extract", program, "--json").stdout.splitlines()))
    assert len(rows) > 3
    assert all(re.search(f"{x['address']:016x} [tT] {x['name']}\n", symbols) for x in rows)


def test_padding_that_is_never_reached_is_left_out(gcc, tmp_path):
    code = ".type f, @function\nf: nop\njmp 1f\n.p2align 4\n1: rep ret\n.p2align 5\n"
    found = texts(gcc(tmp_path / "f.o", {"f.s": code}, "-c"), min_instructions=1)
    assert found == {"f": "nop jmp_REL ret"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:18] + b"\xf3\0" + x[20:], "architecture is 64-bit RISCV"),
        (lambda x: x[: len(x) // 2], "damaged or cut-off ELF"),
        (lambda x: x[:30], "damaged or cut-off ELF"),
        (lambda x: b"MZ" + b"dos" * 99, "a DOS program"),
        (lambda x: b"\xca\xfe\xba\xbe\0\0\0\x3d", "a Java class"),
        (lambda x: b"!<arch>\n" + x, "damaged or cut-off archive"),
        (lambda x: b"!<thin>\n", "thin archive"),
        (lambda x: b"some notes", "not an ELF, PE or Mach-O file"),
        (lambda x: b" .name f\n ret\n", "no .offset"),
        (lambda x: b" .name f\n .offset 10\n", "no instructions"),
        (lambda x: b" .name f\n .offset 10\n ret\n {}\n", "line 4: not an instruction"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(gcc, tmp_path, spoil, message):
    good = gcc(tmp_path / "good.o", {"a.c": PROGRAM}, "-c")
    (bad := tmp_path / "bad").write_bytes(spoil(good.read_bytes()))
    with pytest.raises(lmkiln.UserError, match=f"{bad}.*{message}"):
        texts([good, bad])
    assert texts([bad, good], skip_bad=True) == texts(good)


def test_random_damage_gives_functions_or_a_message(gcc, tmp_path):
    draw, outcomes = random.Random(0), set()
    for flags in (["-c"], ["-s", "-shared", "-fPIC"]):
        whole = gcc(tmp_path / "good", {"a.c": PROGRAM}, *flags).read_bytes()
        for _ in range(100):
            content = bytearray(whole)
            for _ in range(12):
                content[draw.randrange(-2000, 200)] = draw.choice([0, 255, draw.randrange(256)])
            (tmp_path / "bad").write_bytes(content)
            try:
                outcomes.add(bool(texts(tmp_path / "bad")))
            except lmkiln.UserError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_file_without_functions_says_why(gcc, tmp_path):
    with pytest.raises(lmkiln.UserError, match=r"no functions\. .*data.o: has no code"):
        texts(gcc(tmp_path / "data.o", {"a.c": "int x = 1;"}, "-c"))
    tiny = gcc(tmp_path / "tiny.o", {"a.c": "int f(void) { return 1; }"}, "-c", "-O2")
    with pytest.raises(lmkiln.UserError, match="1 have under 10 instructions"):
        texts(tiny)
    (tmp_path / "notes.txt").write_text("In a folder, this is passed over.")
    assert list(texts(tmp_path, min_instructions=1)) == ["f"]


def test_a_missing_extra_gives_its_install_command(gcc, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lief", None)
    with pytest.raises(lmkiln.UserError, match='pip install "capstone<6" lief'):
        texts(gcc(tmp_path / "a.o", {"a.c": PROGRAM}, "-c"), skip_bad=True)


def test_code_that_cannot_be_read_is_told_of(gcc, c_source, tmp_path, capsys):
    sources, good = {"a.c": c_source("f", 20)}, gcc(tmp_path / "in/good.o", {"a.c": PROGRAM}, "-c")
    (tmp_path / "in/gone.so").symlink_to("nowhere")
    (tmp_path / "bitcode.o").write_bytes(b"BC\xc0\xde")
    subprocess.run(["ar", "rcS", tmp_path / "mixed.a", good, tmp_path / "bitcode.o"], check=True)
    subprocess.run(["objcopy", "--only-keep-debug", good, tmp_path / "good.debug"], check=True)
    remarks = {
        "compiled with -flto": gcc(tmp_path / "lto.o", sources, "-c", "-flto"),
        "(bitcode.o): is LLVM bitcode": tmp_path / "mixed.a",
        "holds debugging information": tmp_path / "good.debug",
    }
    for remark, path in remarks.items():
        assert texts([tmp_path / "in", path]) == texts(good)
        assert remark in capsys.readouterr().err


def test_builds_are_read_from_an_archive_as_from_their_folder(builds, tmp_path):
    archive = shutil.make_archive(tmp_path / "builds", "zip", builds.parent, builds.name)
    packed, plain = (
        [(x["name"], x["tokens"]) for x in lmkiln.extract(y)] for y in (archive, builds)
    )
    assert packed == plain
    stores = [
        lmkiln.prepare(data, out=tmp_path / name, recipe="similarity")
        for name, data in {"a": archive, "b": builds}.items()
    ]
    assert stores[0] == stores[1]
