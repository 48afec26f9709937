"""Features of instruction tokens, such as the mnemonic, from which their embeddings are summed."""

_FAMILIES = {
    "a": "rax eax ax al ah",
    "c": "rcx ecx cx cl ch",
    "d": "rdx edx dx dl dh",
    "si": "rsi esi si sil",
    "di": "rdi edi di dil",
    "sp": "rsp esp sp spl",
    "b": "rbx ebx bx bl bh",
    "bp": "rbp ebp bp bpl",
    **{f"r{n}": f"r{n} r{n}d r{n}w r{n}b" for n in range(8, 16)},
}
_SAVED = {"b", "bp", "r12", "r13", "r14", "r15"}  # A compiler picks among these as it likes.
_REGISTERS = {
    name: ("saved" if family in _SAVED else family, size)
    for family, names in _FAMILIES.items()
    for name, size in zip(names.split(), ["qword", "dword", "word", "byte", "byte"], strict=False)
}
_VARIABLES = {*_REGISTERS, "SBP", "SSP"}  # What is on the stack at O0 is in a register at O2.


def traits(token: str) -> dict[str, float]:
    """The token's features, with their weights. One of them belongs to this token alone.

    A checkpoint has optimizer state for each feature, so a change here changes its format.
    """
    if token.startswith(("[", "<")):
        return {f"is {token}": 1.0}
    if token.isdecimal():
        return {f"is {token}": 1.0, "constant": 0.5, f"of {int(token).bit_length()} bits": 0.5}
    mnemonic, *words = token.split("_")
    operands = [word for word in words if not word.endswith(("word", "byte"))]
    sizes = [word for word in words if word not in operands]
    sizes += [_REGISTERS[word][1] for word in operands if word in _REGISTERS]
    shared = [
        f"mnemonic {mnemonic}",
        f"moves {mnemonic} {sizes[:1]} {['V' if x in _VARIABLES else x for x in operands]}",
        f"form {mnemonic} {['R' if x in _REGISTERS else x for x in operands]}",
        *(f"operand {n} {_REGISTERS.get(x, (x,))[0]}" for n, x in enumerate(operands)),
    ]
    return {f"is {token}": 0.5} | dict.fromkeys(shared, 1.0)
