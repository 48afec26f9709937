"""Windows's formats: PE executables and DLLs, and the COFF objects that they are linked from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lmkiln.asm.formats import eh_frame
from lmkiln.asm.formats.image import (
    FAR,
    Architecture,
    Image,
    Layout,
    Section,
    Symbol,
    part_of,
    patch,
    text_of,
    unsupported,
)

_ARCHITECTURES: dict[int, Architecture] = {
    0x8664: "x86-64",
    0x14C: "x86",
    0xAA64: "aarch64",
    0x1C4: "arm",  # Windows runs only Thumb code.
}
_DISCARDED, _EXECUTABLE, _WRITABLE = 0x2000000, 0x20000000, 0x80000000  # A section's flags.
_FUNCTION_TYPE = 0x20
_CHAINED = 4  # The flag of unwind information that continues another entry's.
_CLR_DIRECTORY = 14


def read(lief: Any, content: bytes) -> Image:
    config = lief.PE.ParserConfig()
    config.parse_signature = config.parse_rsrc = config.parse_reloc = False
    config.parse_exceptions = True
    if (file := lief.PE.parse(content, config)) is None:
        raise ValueError("its header cannot be read")
    image = Image("PE", _architecture(file.header.machine), has_absolute_addresses=True)
    base = file.optional_header.imagebase
    thumb = image.architecture == "arm"
    addresses = [base + section.virtual_address for section in file.sections]
    for section, address in zip(file.sections, addresses, strict=True):
        stored = part_of(content, section.pointerto_raw_data, section.sizeof_raw_data)
        loaded = stored[: section.virtual_size or None]
        if loaded and not section.characteristics & _DISCARDED:
            image.sections.append(_section(section, address, loaded))
        if _section_name(section).startswith(".eh_fram"):  # MinGW's, for 32-bit code.
            image.starts |= dict(eh_frame.extents(loaded, address, 4, {}))
    image.sections.sort()
    image.symbols = list(_symbols(file.symbols, addresses, image))
    for entry in file.get_export().entries if file.has_exports else ():
        if not entry.is_forwarded:
            image.symbols.append(Symbol(text_of(entry.name), base + entry.address | thumb))
    if entry_point := file.optional_header.addressof_entrypoint:
        image.starts.setdefault(base + entry_point | thumb, 0)
    image.starts |= {base + start: size for start, size in _unwound(file.exceptions).items()}
    for library in file.imports:
        for entry in library.entries:
            name = f"{text_of(library.name)}#{entry.ordinal}" if entry.is_ordinal else entry.name
            image.imports[base + entry.iat_address] = text_of(name)
    directories = list(file.data_directories)
    if directories[_CLR_DIRECTORY:] and directories[_CLR_DIRECTORY].size and not file.exceptions:
        image.sections.clear()
        image.remark = "is a .NET assembly, which holds bytecode and not machine code"
    return image


def read_object(lief: Any, content: bytes) -> Image:
    if (file := lief.COFF.parse(content)) is None:
        raise ValueError("its header cannot be read")
    header = file.header
    part_of(content, header.pointerto_symbol_table, 18 * header.nb_symbols)
    image = Image("PE", _architecture(header.machine), is_object=True)
    layout = Layout(image)
    addresses = [layout.place(section.sizeof_raw_data) for section in file.sections]

    def address_of(symbol: Any) -> int:
        if 0 < symbol.section_idx <= len(addresses):
            return _address(symbol, addresses, image)
        return layout.imported(_c_name(text_of(symbol.name).removeprefix("__imp_"), image))

    for section, address in zip(file.sections, addresses, strict=True):
        if section.pointerto_raw_data and not section.characteristics & _DISCARDED:
            loaded = bytearray(
                part_of(content, section.pointerto_raw_data, section.sizeof_raw_data)
            )
            if section.characteristics & _EXECUTABLE:
                _relocate(section.relocations, loaded, address, address_of, image)
            image.sections.append(
                _section(section, address, bytes(loaded))._replace(origin=address)
            )
    image.symbols = list(_symbols(file.symbols, addresses, image))
    return image


def _architecture(machine: Any) -> Architecture:
    if (number := getattr(machine, "value", machine)) not in _ARCHITECTURES:
        raise unsupported(getattr(machine, "name", "unknown"))
    return _ARCHITECTURES[number]


def _section_name(section: Any) -> str:
    return text_of(section.coff_string.string if section.coff_string else section.name)


def _section(section: Any, address: int, content: bytes) -> Section:
    if section.characteristics & _EXECUTABLE:
        return Section(address, content, "code")
    is_writable = section.characteristics & _WRITABLE
    return Section(address, content, "variables" if is_writable else "constants")


def _c_name(name: str, image: Image) -> str:
    """32-bit x86 puts an underscore before each."""
    return name.removeprefix("_") if image.architecture == "x86" else name


def _address(symbol: Any, addresses: list[int], image: Image) -> int:
    is_thumb = image.architecture == "arm" and symbol.type == _FUNCTION_TYPE
    return int(addresses[symbol.section_idx - 1] + symbol.value | is_thumb)


def _symbols(symbols: Iterable[Any], addresses: list[int], image: Image) -> Iterator[Symbol]:
    unit = ""
    for symbol in symbols:
        if symbol.is_file_record:
            names = [getattr(x, "filename", "") for x in symbol.auxiliary_symbols]
            unit = "".join(map(text_of, names)).replace("\\", "/").rpartition("/")[2]
        elif symbol.type == _FUNCTION_TYPE and 0 < symbol.section_idx <= len(addresses):
            address = _address(symbol, addresses, image)
            is_local = getattr(symbol.storage_class, "name", "") == "STATIC"
            name = _c_name(text_of(symbol.name), image)
            yield Symbol(name, address, 0, is_local, unit if is_local else "")


def _unwound(entries: Iterable[Any]) -> dict[int, int]:
    """The start and size of each function in .pdata, where one may have several entries."""
    sizes: dict[int, int] = {}
    last = 0
    for entry in entries:
        information = getattr(entry, "unwind_info", None)
        is_chained = information is not None and information.flags & _CHAINED
        if not (is_chained and last + sizes.get(last, 0) == entry.rva_start):
            last = entry.rva_start
        sizes[last] = max(0, entry.rva_end - last)
    return sizes


def _relocate(
    relocations: Iterable[Any],
    content: bytearray,
    address: int,
    address_of: Callable[[Any], int],
    image: Image,
) -> None:
    for relocation in relocations:
        if relocation.symbol is None:
            continue
        offset, target = relocation.address, address_of(relocation.symbol)
        if image.architecture.startswith("x86"):
            target += int.from_bytes(content[offset : offset + 4], "little", signed=True)
            patch(content, offset, 4, FAR)
        image.relocations[address + offset] = target
