"""What a file's name says that it is."""

import os
import posixpath
import re
from collections.abc import Collection, Sequence
from functools import cache

from lmkiln.readers.formats.table import FORMATS, PACKED_SUFFIXES, named_format, suffix_of


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


_CODE = _suffixes(
    "py pyi pyx ipynb js mjs cjs jsx ts tsx vue svelte css scss c h cc cpp cxx hpp hh cu cuh m mm"
    " go rs java kt kts scala groovy cs fs swift rb php lua pl pm r jl hs ml ex exs erl clj lisp el"
    " dart zig nim f90 asm s sh bash zsh ps1 bat sql proto cmake gradle tf sol v sv vhd"
)
_MEDIA = _suffixes(
    "png jpg jpeg gif webp bmp ico icns tif tiff heic avif psd svg eps mp3 wav flac ogg m4a opus"
    " mp4 mov avi mkv webm ttf otf woff woff2 eot ckpt safetensors gguf onnx"
)
_BINARY = _MEDIA | _suffixes(
    "o a so dll dylib exe class jar whl pyc wasm pkl pickle pt pth h5 db sqlite sqlite3 rtf pptx"
    " odt ods odp"
)
PROSE = _suffixes("md markdown mdx rst adoc org tex")

_PROJECT = re.compile(
    r"package\.json|pyproject\.toml|setup\.(py|cfg)|Cargo\.toml|go\.mod|pom\.xml|CMakeLists\.txt"
    r"|build\.gradle(\.kts)?|Gemfile|composer\.json|tsconfig\.json|Package\.swift|mix\.exs|.*\.sln"
)
_README = re.compile(
    r"((?i:read_?me([-_.][a-z]{2}([-_][a-z]{2})?)?|changelog)|CHANGES)(?i:\.(md|txt|rst|html|pdf))?"
)
_METADATA = re.compile(
    r"""(?ix) (licen[cs]e|(?-i:(LICEN[CS]E|COPYING|COPYRIGHT|NOTICE|AUTHORS|CITATION)([-_][\w.]+)?))
      (\.(md|txt|rst|html|pdf|cff|bib))? | citation\.(cff|bib)
    | (data(set)?[-_]?(card|sheet)|checksums?|(md5|sha\d+)sums?)(\.\w+)? | .*\.(md5|sha\d+|dvc|lock)
    | (dataset[-_](infos?|dict|metadata)|meta(data)?|state|manifest|datapackage|croissant|schema
      |stats|config|info|package(-lock)?)\.(json|ya?ml|toml)
    | metadata\.(csv|jsonl|txt|xml) | requirements\.txt | makefile | dockerfile | dummy_data\.zip
    | cache-\w{16,}\.arrow  # What datasets' map and filter leave beside the data.
    """
)
# What Windows names files in, by region. Archives keep such names, and do not say which it is.
_CODE_PAGES = "gb18030", "cp950", "cp932", "cp949", "cp850", "cp866", "cp1252"
_UNDECODED = re.compile("[\udc80-\udcff]")


def code_among(names: Collection[str]) -> set[str]:
    """Beside news.en, news.pl and news.cs are Polish and Czech."""
    code = (name for name in names if suffix_of(name) in _CODE)
    return {name for name in code if f"{name.rpartition('.')[0]}.en" not in names}


def is_media(name: str) -> bool:
    """Whether it is a picture, a sound or the like, which is never worth fetching or unpacking."""
    return suffix_of(name) in _MEDIA


def is_binary_name(name: str) -> bool:
    """Whether it is surely not text. RTF and SVG are markup that holds little of it."""
    return suffix_of(name) in _BINARY


def is_compressed_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in PACKED_SUFFIXES


def document_format(name: str) -> str | None:
    kind = named_format(name)
    return kind if kind and FORMATS[kind].extractor else None


def has_records(name: str) -> bool:
    return named_format(name) is not None and not document_format(name)


def is_project_file(base_name: str) -> bool:
    return bool(_PROJECT.fullmatch(base_name))


def is_readme(base_name: str) -> bool:
    return bool(_README.fullmatch(base_name))


def is_about(base_name: str) -> bool:
    """Whether it describes the files beside it."""
    return any(kind.fullmatch(base_name) for kind in (_README, _METADATA, _PROJECT))


def matches(name: str, globs: Sequence[str]) -> bool:
    """As in a .gitignore file: a glob may match the file's name, or a folder that it is in."""
    for spelling in _spellings(name) if globs else ():
        parts = spelling.replace("\\", "/").encode(errors="replace").split(b"/")
        paths = [b"/".join(parts[:end]) for end in range(1, len(parts) + 1)]
        if any(_pattern(glob).match(path) for glob in globs for path in paths):
            return True
    return False


def _spellings(name: str) -> list[str]:
    """Several, if it has bytes that are not UTF-8."""
    if not _UNDECODED.search(name):
        return [name]

    def spelt(part: str, page: str) -> str:
        if not _UNDECODED.search(part):
            return part
        return part.encode(errors="surrogateescape").decode(page, errors="replace")

    return [name, *("/".join(spelt(x, page) for x in name.split("/")) for page in _CODE_PAGES)]


@cache
def _pattern(glob: str) -> re.Pattern[bytes]:
    from dulwich.ignore import translate  # It is slow to import.

    anywhere = "**/" + posixpath.normpath(glob.replace("\\", "/")).lstrip("/")
    return re.compile(translate(anywhere.encode(errors="replace")))
