"""Build the corpus for function similarity: C projects, by gcc and clang, at O0 to O3.

    python benchmarks/binary_corpus.py CORPUS

Needs Debian 12 (for its source packages), gcc, clang, make, the autotools, and the headers of zlib
and ncurses. It writes CORPUS/train and CORPUS/test, each laid out as project/build/binary, and
goes on where it stopped. No project is part of binutils or links libiberty.
"""

import argparse
import os
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

CONFIGURE = "./configure --disable-shared --disable-nls --disable-dependency-tracking"
# Some distributions harden code by default and some do not, so the corpus has both.
HARDENING = "-fcf-protection -fstack-protector-strong -D_FORTIFY_SOURCE=2"


@dataclass(frozen=True)
class Project:
    package: str
    part: str
    binaries: str  # Paths in the built tree.
    configure: str = CONFIGURE
    make: str = ""  # Arguments of make.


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
    Project("e2fsprogs", "train", "e2fsck/e2fsck misc/mke2fs debugfs/debugfs", make="libs progs"),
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
    Project("bc", "train", "bc/bc dc/dc", make="SUBDIRS='lib bc dc'"),
    Project("mawk", "train", "mawk", make="mawk"),
    Project("byacc", "train", "yacc", make="yacc"),
    Project("mtools", "train", "mtools", make="mtools"),
    Project("libuv1", "train", ".libs/libuv.a", f"./autogen.sh && {CONFIGURE}"),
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


def build(project: Project, corpus: Path) -> None:
    hardening = HARDENING if PROJECTS.index(project) % 2 else ""
    for compiler, level in product(["gcc", "clang"], range(4)):
        target = corpus / project.part / project.package / f"{compiler}-O{level}"
        if target.exists():
            continue
        tree = unpack(project, corpus / "sources")
        for pattern in ("*.o", "*.lo", "*.a", "*.la", *project.binaries.split()):
            for stale in tree.rglob(pattern):
                if stale.is_file() or stale.is_symlink():
                    stale.unlink()
        # Flags ride on CC, because makefiles keep what they need in CFLAGS. The last -O wins.
        wrapper = tree / "compile.sh"
        wrapper.write_text(f'#!/bin/sh\nexec {compiler} "$@" -O{level} -g0 -w {hardening}\n')
        wrapper.chmod(0o755)
        run(f"make CC='{wrapper}' LIBTOOLFLAGS=--tag=CC {project.make}", tree)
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
    corpus = parser.parse_args().corpus.resolve()
    (corpus / "sources").mkdir(parents=True, exist_ok=True)
    fetch([project.package for project in PROJECTS], corpus / "sources")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(build, project, corpus) for project in PROJECTS]
    if failures := [str(job.exception()) for job in jobs if job.exception()]:
        raise SystemExit("\n\n".join(failures))


if __name__ == "__main__":
    main()
