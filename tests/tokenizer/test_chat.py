from importlib import resources

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from lmkiln.errors import UserError
from lmkiln.tokenizer.build import build_bpe, build_characters
from lmkiln.tokenizer.chat import ChatTemplate, with_chat_template_or_plain
from lmkiln.tokenizer.load import load_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALK = [
    {"role": "user", "content": "Is the kiln hot?"},
    {"role": "assistant", "content": "Yes, 青花 is in it."},
    {"role": "user", "content": "Say: Not yet."},
    {"role": "assistant", "content": "Not yet."},
]
MARKS = "<|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>"
MARKS += " <start_of_turn> <end_of_turn> <|user|> <|assistant|> <|end|>"


@pytest.fixture(scope="module")
def base(prose):
    return build_bpe([prose(200), "Assistant: Not yet. Yes, user\n\n" * 9], 400)


def learnt_text(tokenizer, messages):
    ((ids, learnt, _),) = ChatTemplate(tokenizer).encode_batch([messages])
    return tokenizer.decode(ids[learnt].tolist())


def as_transformers(tokenizer, folder, messages, **options):
    tokenizer.save(folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    return theirs.apply_chat_template(messages, return_dict=False, **options)


def test_a_template_that_marks_no_replies_still_has_them_learnt(hub):
    tokenizer, theirs = load_tokenizer(SMOL), AutoTokenizer.from_pretrained(SMOL)
    assert "generation %}" not in theirs.chat_template
    chat = ChatTemplate(tokenizer)
    ((ids, learnt, _),) = chat.encode_batch([TALK])
    assert ids.tolist() == theirs.apply_chat_template(TALK, return_dict=False)
    assert theirs.decode(ids[learnt]) == "Yes, 青花 is in it.<|im_end|>Not yet.<|im_end|>"
    prompt = theirs.apply_chat_template(TALK[:3], add_generation_prompt=True, return_dict=False)
    assert chat.prompt_ids(TALK[:3]) == prompt
    assert chat.reply_end_ids == [theirs.convert_tokens_to_ids("<|im_end|>")]


@pytest.mark.parametrize(
    ("name", "end", "before_last"),
    [
        ("llama3_2", "<|eot_id|>", ""),
        ("gemma3", "<end_of_turn>", ""),
        ("qwen2_5_training", "<|im_end|>", ""),
        ("qwen3", "<|im_end|>", "<think>\n\n</think>\n\n"),
        ("phi3", "<|end|>", ""),
    ],
)
def test_published_templates_give_the_ids_of_transformers(base, tmp_path, name, end, before_last):
    source = (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = base.with_special(MARKS.split()).with_chat_template(source)
    ((ids, *_),) = ChatTemplate(tokenizer).encode_batch([TALK])
    assert ids.tolist() == as_transformers(tokenizer, tmp_path, TALK)
    if "training" not in name:
        assert learnt_text(tokenizer, TALK) == f"Yes, 青花 is in it.{end}{before_last}Not yet.{end}"
    assert tokenizer.special[end] in with_chat_template_or_plain(tokenizer).stop_ids


def test_a_special_token_in_a_message_stays_text(base):
    tokenizer = with_chat_template_or_plain(base)
    talk = [{"role": role, "content": "a <|endoftext|> b"} for role in ("user", "assistant")]
    ((ids, *_),) = ChatTemplate(tokenizer).encode_batch([talk])
    assert (ids == tokenizer.eos_id).nonzero()[0].tolist() == [0, len(ids) - 1]
    assert learnt_text(tokenizer, talk) == "a <|endoftext|> b<|endoftext|>"


def test_bos_is_not_doubled(base):
    adding = base.with_special(["<s>"])
    bos, hf_tokenizer = adding.special["<s>"], adding.hf_tokenizer()
    hf_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", bos)]
    )
    chat = ChatTemplate(with_chat_template_or_plain(adding.with_hf_tokenizer(hf_tokenizer)))
    for ids in chat.prompt_ids(TALK[:1]), chat.encode_batch([TALK])[0].ids.tolist():
        assert ids[0] == bos
        assert ids.count(bos) == 1


def test_a_marker_that_tokenizes_differently_in_context(base):
    source = (
        "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}"
    )
    tokenizer = base.with_chat_template(source)
    chat, talk = ChatTemplate(tokenizer), [TALK[2], {"role": "assistant", "content": " Not yet.\n"}]
    prompt = chat.prompt_ids(talk[:1])
    assert chat.encode_batch([talk])[0].ids[: len(prompt)].tolist() != prompt
    assert learnt_text(tokenizer, talk) == " Not yet.<|endoftext|>"


def test_the_last_reply_ends_though_the_template_has_no_end_token(base):
    source = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    source += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    assert learnt_text(base.with_chat_template(source), TALK[2:]) == "Not yet.<|endoftext|>"


def test_the_plain_template_suits_characters_and_transformers(tmp_path):
    letters = build_characters(["User Assistant:\n", *(m["content"] for m in TALK)], None)
    tokenizer = with_chat_template_or_plain(letters)
    assert len(tokenizer) == len(letters)
    ((ids, *_),) = ChatTemplate(tokenizer).encode_batch([TALK])
    assert ids.tolist() == as_transformers(tokenizer, tmp_path, TALK)
    unweighted = [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]
    assert learnt_text(tokenizer, unweighted) == "Not yet.<|endoftext|>"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "cannot have"),
    ],
)
def test_a_template_may_refuse_but_not_leave_its_sandbox(base, source, reason):
    with pytest.raises(UserError, match=reason):
        ChatTemplate(base.with_chat_template(source)).prompt_ids(TALK[:1])
