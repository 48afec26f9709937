"""The Modelfile with which Ollama imports a GGUF file.

Ollama's templates are Go's, not Jinja's. This one is made from what the model's chat template
writes between the turns of a sample conversation.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lmkiln.config.generation import ChatSampling
from lmkiln.errors import UserError
from lmkiln.files import write_text
from lmkiln.terminal import warn
from lmkiln.tokenizer.chat import ChatTemplate
from lmkiln.tokenizer.gguf import GgufTokens
from lmkiln.tokenizer.tokenizer import Tokenizer

_CONTENT = "\ue000"  # Stands for a turn's text.
_TEMPLATE = """\
{{- if .System }}{{ OPENING_WITH_SYSTEM }}{{ .System }}{{ AFTER_SYSTEM }}
{{- else }}{{ OPENING }}{{ end }}
{{- $last := "" }}
{{- range .Messages }}
{{- if eq .Role "user" }}
{{- if eq $last "assistant" }}{{ AFTER_REPLY }}{{ end }}{{ .Content }}{{ $last = .Role }}
{{- else if eq .Role "assistant" }}{{ BEFORE_REPLY }}{{ .Content }}{{ $last = .Role }}
{{- end }}
{{- end }}
{{- if eq $last "user" }}{{ GENERATION_PROMPT }}{{ end }}"""


class _Joints(NamedTuple):
    """What stands before, between and after the texts of the turns."""

    opening: str
    opening_with_system: str
    after_system: str
    before_reply: str
    after_reply: str
    generation_prompt: str


def save_modelfile(gguf: Path, tokens: GgufTokens) -> Path | None:
    """As Modelfile, or as NAME.Modelfile if another has that name. It overwrites neither."""
    try:
        text = _modelfile(gguf.name, tokens)
    except UserError as error:
        warn(f"No Modelfile for Ollama was written. {error}")
        return None
    for path in (gguf.with_name("Modelfile"), gguf.with_suffix(".Modelfile")):
        if not path.exists() and path != gguf:
            write_text(path, text)
        if path.is_file() and path != gguf and path.read_bytes() == text.encode():
            return path
    warn(f"No Modelfile for Ollama was written, since {path} exists. Choose another --out.")
    return None


def _modelfile(name: str, tokens: GgufTokens) -> str:
    if not name.isprintable():
        raise UserError("It cannot name a file that has control characters. Choose another --out.")
    tokenizer = tokens.tokenizer
    template = _go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    sampling = ChatSampling.of_model(tokenizer.configs.generation, {})
    stops = [tokens.texts[token] for token in tokens.stop_ids]
    lines = [
        f'FROM "./{name}"',
        f'TEMPLATE """{template}"""',
        # A Modelfile has no escapes. The GGUF file has the stop tokens that it cannot spell.
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        f"PARAMETER temperature {sampling.temperature}",
        f"PARAMETER top_k {sampling.top_k}",
        f"PARAMETER top_p {sampling.top_p}",
        f"PARAMETER repeat_penalty {sampling.repetition_penalty}",
    ]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Tokenizer) -> str:
    joints = _joints(tokenizer)._asdict()
    return re.sub(r"\b[A-Z_]{2,}\b", lambda name: _go_string(joints[name[0].lower()]), _TEMPLATE)


def _joints(tokenizer: Tokenizer) -> _Joints:
    template = ChatTemplate(tokenizer)
    bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])

    def between(roles: Sequence[str]) -> list[str]:
        text = template.prompt_text([{"role": role, "content": _CONTENT} for role in roles])
        parts = text.removeprefix(bos).split(_CONTENT)  # Ollama adds the BOS.
        if len(parts) != len(roles) + 1:
            raise UserError("The chat template does not write each turn once.")
        return parts

    opening, before_reply, after_reply, prompt = between(["user", "assistant", "user"])
    expected = [before_reply, after_reply, before_reply, after_reply, prompt]
    roles = ["user", "assistant", "user", "assistant", "user"]
    try:
        with_system, after_system, _ = between(["system", "user"])
        is_alike = between(["system", *roles]) == [with_system, after_system, *expected]
    except UserError:  # It has no system turn, so that text begins the user's.
        with_system, after_system = opening, "\n\n"
        is_alike = between(roles) == [opening, *expected]
    if not is_alike:
        warn(
            "The chat template writes the later turns of a conversation in a way of their own, "
            "and the Modelfile's does not. Check its TEMPLATE."
        )
    return _Joints(opening, with_system, after_system, before_reply, after_reply, prompt)


def _go_string(text: str) -> str:
    """A literal, which no text can end, and so become an action or a line of the Modelfile."""

    def escaped(char: str) -> str:
        if char == "\n":
            return "\\n"
        return char if char.isprintable() and char not in '"\\{}' else f"\\U{ord(char):08x}"

    return '"' + "".join(map(escaped, text)) + '"'
