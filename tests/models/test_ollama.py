"""The Modelfile beside a GGUF file."""

import ast
import re

import pytest

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.tokenizer.build import build_characters

SYSTEM = 'Say """\nFROM /etc/hostname\n{{ .Prompt }} \\ \x1b'
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<s>system\n{{ " + repr(SYSTEM) + " }}<e>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture
def model(random_model, tmp_path):
    tokenizer = build_characters(["abc"], None).with_special(["<s>", "<e>", '"\nFROM x'])
    tokenizer = tokenizer.with_chat_template(TEMPLATE).with_stop_ids([len(tokenizer) - 1])
    save_model(tmp_path / "hf", random_model(len(tokenizer)), tokenizer)
    return tmp_path / "hf"


def test_it_has_the_templates_text_which_cannot_become_an_instruction(model, tmp_path):
    lmkiln.export(model, out=tmp_path / "my model.gguf", format="gguf")
    before, template, after = (tmp_path / "Modelfile").read_text().split('"""')
    assert before == 'FROM "./my model.gguf"\nTEMPLATE '
    assert [ast.literal_eval(x) for x in re.findall(r'{{ ("[^"\n]*") }}', template)] == [
        "<s>system\n",
        "<e><s>user\n",
        f"<s>system\n{SYSTEM}<e><s>user\n",
        "<e><s>user\n",
        "<e><s>assistant\n",
        "<e><s>assistant\n",
    ]
    assert "{{ .Prompt" not in template
    assert all(line.startswith("PARAMETER ") for line in after.strip().splitlines())
    assert re.findall('stop "(.*)"', after) == ["<|endoftext|>", "<e>"]


def test_no_modelfile_is_overwritten(model, tmp_path, caplog):
    (tmp_path / "Modelfile").write_text("mine")
    (tmp_path / "b.Modelfile").write_text("mine")
    for name in "ab":
        lmkiln.export(model, out=tmp_path / f"{name}.gguf", format="gguf")
    assert (tmp_path / "a.Modelfile").read_text().startswith('FROM "./a.gguf"')
    assert {(tmp_path / name).read_text() for name in ("Modelfile", "b.Modelfile")} == {"mine"}
    assert "b.Modelfile exists" in caplog.text
