from lmkiln.asm.extraction import Extractor
from lmkiln.asm.function import Function
from lmkiln.asm.matching import match


def matched(*builds):
    """A function is "binary:unit:name:text"."""
    functions = [
        [Function(f, name, 0, text, unit) for f, unit, name, text in (x.split(":") for x in build)]
        for build in builds
    ]
    return [[[x.text for x in build] for build in found] for found in match(functions)]


def test_clones_are_their_function_and_fragments_are_not():
    assert matched(
        ["p:a.c:f:1", "p::g:2", "p:a.c:h:3", "p::fcn.00000010:4"],
        ["p:a.c:f.isra.0:5", "p:a.c:g.part.0:6", "p:a.c:f.cold:7", "p::fcn.00000010:8"],
        ["p:a.c:f.constprop.0.isra.0:9", "p:a.c:h.llvm.123:0"],
    ) == [[["1"], ["5"], ["9"]], [["3"], [], ["0"]]]


def test_static_namesakes_go_by_their_source_file():
    assert matched(["p:a.c:f:1", "p:b.c:f:2"], ["p:b.c:f:3"]) == [[["2"], ["3"]]]
    assert matched(["p:a.c:f:1"], ["p:b.c:f:3"]) == []
    assert matched(["p::f:1", "p:b.c:f:2"], ["p::f:3"]) == [[["1"], ["3"]]]


def test_namesakes_in_several_binaries_go_by_the_binary():
    found = matched(["x/ls::main:1", "x/cp::main:2"], ["y/cp::main:3", "y/ls::main:4"])
    assert found == [[["2"], ["3"]], [["1"], ["4"]]]
    assert matched(["ls-O0::main:1"], ["ls-O2::main:2"]) == [[["1"], ["2"]]]


def test_namesakes_that_nothing_tells_apart_are_left_out():
    assert matched(["p:util.c:f:1", "p:util.c:f:2"], ["p:util.c:f:3"]) == []


def test_a_compilers_own_statics_and_clones_are_matched(gcc, tmp_path):
    source = """
    struct box {{ long unused, size; }};
    static __attribute__((noinline)) long work(struct box *b, long n) {{
        long sum = b->size;
        while (n > 1) {{ n = n % 2 ? 3 * n + {0} : n / 2; sum += n * n > 99 ? n : sum >> 2; }}
        return sum;
    }}
    long use{0}(struct box *b, long n) {{ return work(b, n) + 1; }}
    """
    sources = {f"{n}.c": source.format(n) for n in (101, 203)}
    programs = (gcc(tmp_path / level, sources, level, "-shared") for level in ("-O0", "-O2"))
    found = [
        x
        for x in match([list(Extractor().functions(x)) for x in programs])
        if x[0][0].name == "work"
    ]
    assert [
        (x.name, n in x.tokens)
        for builds, n in zip(found, ("101", "203"), strict=True)
        for (x,) in builds
    ] == [("work", True), ("work.isra.0", True)] * 2
