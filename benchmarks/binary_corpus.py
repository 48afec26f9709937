"""Build the corpus for function similarity: C projects, for x86-64 and AArch64, by gcc and clang.

    python benchmarks/binary_corpus.py CORPUS [--builds gcc-O0 clang-O3 ...]

Needs Debian 12 on x86-64 (for its source packages), gcc, gcc-aarch64-linux-gnu, clang, make,
the autotools, and the headers of zlib and ncurses. It writes CORPUS/train, CORPUS/validation and
CORPUS/test, each laid out as project/build/binary, and goes on where it stopped. No project is part
of binutils or links libiberty.
"""

import argparse
import os
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CONFIGURE = "./configure --disable-shared --disable-nls --disable-dependency-tracking"
# Some distributions harden code by default and some do not, so the corpus has both.
HARDENING = "-fcf-protection -fstack-protector-strong -D_FORTIFY_SOURCE=2"

# The AArch64 programs are never run, so the libraries that they import need not be there.
CROSS = "-Wl,--unresolved-symbols=ignore-all"
COMPILERS = {
    "gcc": "gcc",
    "clang": "clang",
    "aarch64-gcc": f"aarch64-linux-gnu-gcc {CROSS}",
}
WITHOUT_LIBRARIES = 'for x; do shift; case $x in -l*) ;; *) set -- "$@" "$x";; esac; done'
BUILDS = [f"{compiler}-O{level}" for compiler in COMPILERS for level in range(4)]
USUAL_BUILDS = [f"{compiler}-O{level}" for compiler in COMPILERS for level in (0, 2)] + ["gcc-O1"]


@dataclass(frozen=True)
class Project:
    package: str
    part: str
    binaries: str  # Paths in the built tree.
    configure: str = CONFIGURE
    make: str = ""  # Arguments of make.
    generated: str = ""  # A source that a program of the build writes. A cross build keeps it.


PROJECTS = [
    Project(
        "libxml2",
        "train",
        ".libs/libxml2.a",
        f"autoreconf -fi && {CONFIGURE} --without-python --without-lzma --without-zlib",
        "libxml2.la",
    ),
    Project(
        "libarchive",
        "train",
        "bsdtar bsdcpio",
        f"{CONFIGURE} --without-xml2 --without-expat --without-openssl",
        "bsdtar bsdcpio",
    ),
    Project("lua5.4", "test", "src/lua", "true", "-C src lua LIBS=-lm"),
    Project(
        "e2fsprogs",
        "train",
        "e2fsck/e2fsck misc/mke2fs debugfs/debugfs",
        make="libs progs 'LD=$(CC)'",
    ),
    Project("libpng1.6", "train", ".libs/libpng16.a", f"autoreconf -fi && {CONFIGURE}"),
    Project("less", "test", "less", make="less"),
    Project("file", "train", "src/file", make="-C src"),
    Project("dash", "test", "src/dash", make="-C src"),
    Project("expat", "test", "lib/.libs/libexpat.a", f"./buildconf.sh && {CONFIGURE}", "-C lib"),
    Project("libyaml", "test", "src/.libs/libyaml.a", f"autoreconf -fi && {CONFIGURE}", "-C src"),
    Project(
        "jansson", "test", "src/.libs/libjansson.a", f"autoreconf -fi && {CONFIGURE}", "-C src"
    ),
    Project("screen", "train", "screen", "./autogen.sh && ./configure", "screen"),
    Project("bc", "train", "bc/bc dc/dc", make="SUBDIRS='lib bc dc'", generated="libmath.h"),
    Project("mawk", "validation", "mawk", make="mawk"),
    Project("byacc", "train", "yacc", make="yacc"),
    Project("mtools", "validation", "mtools", make="mtools"),
    Project("libuv1", "validation", ".libs/libuv.a", f"./autogen.sh && {CONFIGURE}"),
    Project("bzip2", "train", "bzip2", "true", "bzip2"),
]


def run(command: str, folder: Path) -> None:
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"In {folder}, `{command}` failed:\n{done.stderr[-1500:]}")


def fetch(packages: list[str], folder: Path) -> None:
    """Download source packages from the system's own mirrors, changing none of apt's state."""
    wanted = [name for name in packages if not any(folder.glob(f"{name}_*.orig.tar.*"))]
    if not wanted:
        return
    (folder / "apt/lists/partial").mkdir(parents=True, exist_ok=True)
    line = "deb-src $(REPO_URI) $(RELEASE) main"
    query = ["apt-get", "indextargets", "--format", line, "Created-By: Packages", "Label: Debian"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    (folder / "apt/sources.list").write_text("\n".join(sorted(set(mirrors.splitlines()))))
    apt = (
        'apt-get -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts=- '
        '-o Dir::State::Lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt"'
    )
    run(f"{apt} update && {apt} source --download-only {' '.join(wanted)}", folder)


def unpack(project: Project, sources: Path) -> Path:
    """The project's configured tree."""
    folder = sources / project.package
    done = folder / "configured"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        archive = min(sources.glob(f"{project.package}_*.orig.tar.*"))
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
    tree = next(path for path in folder.iterdir() if path.is_dir())
    if (tree / project.package / "configure.ac").exists():
        tree /= project.package
    if not done.exists():
        run(f"export CFLAGS=-O0 && {project.configure}", tree)
        done.touch()
    return tree


def build(project: Project, name: str, corpus: Path) -> None:
    """Both architectures are 64-bit and little-endian, so they share one configured tree."""
    target = corpus / project.part / project.package / name
    if target.exists():
        return
    compiler, level = name.rsplit("-", 1)
    is_cross = compiler.startswith("aarch64")
    hardening = HARDENING if PROJECTS.index(project) % 2 else ""
    make = project.make
    if is_cross:
        build(project, "gcc-O0", corpus)
        hardening = hardening.replace("-fcf-protection", "-mbranch-protection=standard")
        make += f" AM_MAKEFLAGS='-o {project.generated}'" if project.generated else ""
    tree = unpack(project, corpus / "sources")
    for pattern in ("*.o", "*.lo", "*.a", "*.la", *project.binaries.split()):
        for stale in tree.rglob(pattern):
            if stale.is_file() or stale.is_symlink():
                stale.unlink()
    # Flags ride on CC, because makefiles keep what they need in CFLAGS. The last -O wins.
    command = f'exec {COMPILERS[compiler]} "$@" -{level} -g0 -w {hardening}'
    wrapper = tree / "compile.sh"
    wrapper.write_text(f"#!/bin/sh\n{WITHOUT_LIBRARIES if is_cross else ''}\n{command}\n")
    wrapper.chmod(0o755)
    native = "BUILD_CC=gcc CC_FOR_BUILD=gcc"
    run(f"make CC='{wrapper}' {native} LIBTOOLFLAGS=--tag=CC {make}", tree)
    staged = tree / "staged"
    staged.mkdir(exist_ok=True)
    for binary in project.binaries.split():
        shutil.copy(tree / binary, staged)
    target.parent.mkdir(parents=True, exist_ok=True)
    staged.rename(target)
    print(target, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "--builds", nargs="+", choices=BUILDS, default=USUAL_BUILDS, metavar="BUILD"
    )
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    (corpus / "sources").mkdir(parents=True, exist_ok=True)
    fetch([project.package for project in PROJECTS], corpus / "sources")
    failures = []
    for name in arguments.builds:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            jobs = [pool.submit(build, project, name, corpus) for project in PROJECTS]
        failures += [str(job.exception()) for job in jobs if job.exception()]
    if failures:
        raise SystemExit("\n\n".join(failures))


if __name__ == "__main__":
    main()
