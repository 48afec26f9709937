"""Conversations as ids, by a model's chat template, with the tokens of the replies marked.

The ids are those of `transformers`' `apply_chat_template`, except that a special token spelt in a
message stays text. A conversation is tokenized whole, since its parts alone would get other ids.
"""

import bisect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from tokenizers import AddedToken, Encoding, processors

from lmkiln.errors import UserError
from lmkiln.readers.passages import Ids
from lmkiln.tokenizer.chat_sandbox import compile_template
from lmkiln.tokenizer.fast import FastTokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

# "role" and "content". A reply with "weight": 0 is not learnt, as in OpenAI's files.
Message = Mapping[str, Any]

# Unicode keeps these characters for a program's own use, so they are taken out of messages.
_RESERVED = re.compile("[\ufdd0-\ufdd4]")
_ALIAS = "\ufdd0{}\ufdd1"  # With its id, a special token that the template wrote.
_ESCAPE = "\ufdd2"  # Round its id, a special token that a message spelt.
_ESCAPED = re.compile(f"{_ESCAPE}(\\d+){_ESCAPE}")
_REPLY_END, _USER_START = "\ufdd3", "\ufdd4"

PLAIN_WORDS = "System:\nUser:\nAssistant:\n\n"  # A new tokenizer must be able to spell them.
_PLAIN = """\
{{- FIRST }}
{%- for message in messages %}
    {{- (message['role'] | capitalize) + ':\\n' + (message['content'] | trim) }}
    {%- if message['role'] == 'assistant' %}{{- EOS }}{%- else %}{{- '\\n\\n' }}{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{- 'Assistant:\\n' }}{%- endif %}"""


class Example(NamedTuple):
    ids: Ids
    learnt: NDArray[np.bool_]  # For each id, whether it is part of a reply or its end token.
    user_starts: NDArray[np.int64]  # Where the text of each of the user's turns begins.


class _Rendered(NamedTuple):
    """Positions are in characters."""

    text: str
    replies: list[tuple[int, int]]  # Where each begins and ends.
    user_starts: list[int]


class ChatTemplateError(UserError):
    """The template refuses a conversation, or fails on it."""


def with_chat_template_or_plain(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with a chat template, and with the end token of a reply among its stop ids.

    A base model's plain template needs no new token: it begins as a document does, and its EOS
    ends a reply.
    """
    if not tokenizer.chat_template:
        if tokenizer.eos_id is None or tokenizer.first_id is None:
            raise UserError(
                "The model has no chat template, and no EOS token with which to end a reply. "
                "Choose another model."
            )
        spellings = {"FIRST": tokenizer.first_id, "EOS": tokenizer.eos_id}
        plain = re.sub(
            "|".join(spellings),
            lambda name: json.dumps(tokenizer.decode([spellings[name[0]]]), ensure_ascii=False),
            _PLAIN,
        )
        tokenizer = tokenizer.with_chat_template(plain)
    end_ids = ChatTemplate(tokenizer).end_ids
    return (
        tokenizer if set(end_ids) == set(tokenizer.stop_ids) else tokenizer.with_stop_ids(end_ids)
    )


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, FastTokenizer) or tokenizer.kind == "numbers":
            raise UserError(
                "The model's tokens are words or numbers, which cannot spell a conversation. "
                "Choose a model with a BPE, unigram or character tokenizer."
            )
        if not tokenizer.chat_template:
            raise UserError("The model has no chat template. Tune it with lmkiln finetune.")
        try:
            self._template = compile_template(tokenizer.chat_template)
        except TemplateError as error:
            raise UserError(f"The model's chat template is not valid Jinja: {error}") from error
        self._tokenizer = tokenizer
        self._variables = {"tools": None, "documents": None, **tokenizer.template_tokens}
        self._spellings = {number: token for token, number in tokenizer.special.items()}
        longest_first = sorted(tokenizer.special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._add_aliases(tokenizer)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, and the generation prompt after which the model replies."""
        text = self._render([self._escaped(message) for message in messages], prompts=True)
        ids: list[int] = self._ids(self._encoder.encode(text, add_special_tokens=False)).tolist()
        return ids

    def prompt_text(self, messages: Sequence[Message]) -> str:
        """As `prompt_ids`, with the special tokens spelt out."""
        text = self._render([self._escaped(message) for message in messages], prompts=True)
        return re.sub(_ALIAS.format(r"(\d+)"), lambda match: self._spellings[int(match[1])], text)

    def encode_batch(self, conversations: Sequence[Sequence[Message]]) -> list[Example]:
        """If the template gives the last reply no end token, the EOS is put after it."""
        rendered = [self._rendered(messages) for messages in conversations]
        texts = [conversation.text for conversation in rendered]
        encodings = self._encoder.encode_batch(texts, add_special_tokens=False)
        return list(map(self._example, encodings, rendered))

    @cached_property
    def reply_end_ids(self) -> list[int]:
        """The tokens that the template puts after a reply: most have only one."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        ((ids, learnt, _),) = self.encode_batch([exchange * 2])
        last_learnt = ids[learnt & ~np.append(learnt[1:], False)].tolist()
        return list(dict.fromkeys(n for n in reversed(last_learnt) if n in self._added_ids))

    @property
    def end_ids(self) -> list[int]:
        """Every token that ends a reply: the model's stop ids, and the template's own."""
        return list(dict.fromkeys([*self._tokenizer.stop_ids, *self.reply_end_ids]))

    def _add_aliases(self, tokenizer: FastTokenizer) -> None:
        """The tokenizer takes no text for a special token. A copy of it gets a second spelling of
        each, which treats the white space round it as the first does.
        """
        self._encoder = tokenizer.hf_tokenizer()
        self._encoder.encode_special_tokens = True
        self._encoder.post_processor = processors.Sequence([])  # It might trim the offsets.
        added = self._encoder.get_added_tokens_decoder()
        self._added_ids = {number for number, token in added.items() if token.content.strip()}
        aliases = {
            number: AddedToken(
                _ALIAS.format(number),
                lstrip=added[number].lstrip,
                rstrip=added[number].rstrip,
                normalized=False,
            )
            for number in self._spellings
        }
        self._encoder.add_tokens(list(aliases.values()))
        added_now = self._encoder.get_added_tokens_decoder()
        alias_ids = sorted(set(added_now) - set(added))
        self._true_ids = np.arange(max([len(tokenizer), *alias_ids]) + 1, dtype=np.uint32)
        self._true_ids[alias_ids] = list(aliases)

    def _ids(self, encoding: Encoding) -> Ids:
        ids: Ids = self._true_ids[encoding.ids]
        return ids

    def _escaped(self, message: Message) -> dict[str, Any]:
        def escape(match: re.Match[str]) -> str:
            return f"{_ESCAPE}{self._tokenizer.special[match[0]]}{_ESCAPE}"

        return {
            key: self._special.sub(escape, _RESERVED.sub("", value))
            if isinstance(value, str)
            else value
            for key, value in message.items()
        }

    def _unescaped(self, text: str) -> str:
        return _ESCAPED.sub(lambda match: self._spellings[int(match[1])], text)

    def _render(self, escaped: Sequence[Message], prompts: bool) -> str:
        """The text to tokenize, in which the template's special tokens are aliases."""
        try:
            text = self._template.render(
                self._variables, messages=escaped, add_generation_prompt=prompts
            )
        except Exception as error:  # A template is a program, and may raise anything.
            roles = ", ".join(message["role"] for message in escaped[:6])
            raise ChatTemplateError(
                f"The model's chat template refuses a conversation of {roles}: "
                f"{str(error).rstrip('.')}."
            ) from error
        special = self._tokenizer.special
        return self._unescaped(self._special.sub(lambda m: _ALIAS.format(special[m[0]]), text))

    def _rendered(self, messages: Sequence[Message]) -> _Rendered:
        """A mark at the end of a reply survives a template that trims it or drops its reasoning.

        A reply begins where the generation prompt would end: it is all that the model must write.
        """
        escaped = [self._escaped(message) for message in messages]
        marked = self._render(list(map(_marked, escaped)), prompts=False)
        text = marked.replace(_USER_START, "").replace(_REPLY_END, "")
        ends = _positions(_REPLY_END, marked.replace(_USER_START, ""))
        turns = [n for n, message in enumerate(messages) if is_learnt(message)]
        if len(ends) != len(turns):
            raise ChatTemplateError(
                "The model's chat template does not write each of the assistant's turns once, "
                "so the replies cannot be learnt."
            )
        replies, previous_end = [], 0
        for turn, end in zip(turns, ends, strict=True):
            start = self._reply_start(escaped[: turn + 1], text, previous_end, end)
            replies.append((start, end))
            previous_end = end
        return _Rendered(text, replies, _positions(_USER_START, marked.replace(_REPLY_END, "")))

    def _reply_start(self, escaped: Sequence[Message], text: str, earliest: int, end: int) -> int:
        """Of the last of the messages, which ends at `end` in the whole conversation's text."""
        reply = self._unescaped(escaped[-1]["content"]).rstrip()
        if self._reply_marker and text.endswith(self._reply_marker + reply, earliest, end):
            return end - len(reply)  # As usual, and so without rendering the prompt.
        prompt = self._render(escaped[:-1], prompts=True) if escaped[1:] else ""
        if earliest < len(prompt) <= end and text.startswith(prompt):
            return len(prompt)
        # The conversation does not begin with that prompt, so the reply's own text must serve.
        return end - len(_common_suffix(reply, text[earliest:end]).lstrip())

    @cached_property
    def _reply_marker(self) -> str:
        """What the generation prompt adds to a conversation, if it only adds."""
        turn = [{"role": "user", "content": "a"}]
        without, prompt = self._render(turn, prompts=False), self._render(turn, prompts=True)
        return prompt.removeprefix(without) if prompt.startswith(without) else ""

    def _example(self, encoding: Encoding, rendered: _Rendered) -> Example:
        text, replies, user_starts = rendered
        ids = self._ids(encoding)
        learnt = np.zeros(len(ids), dtype=np.bool_)
        positions = range(len(ids))

        def span(position: int) -> tuple[int, int]:
            return encoding.token_to_chars(position) or (0, 0)

        def token_at(character: int) -> int:
            return bisect.bisect_right(positions, character, key=lambda n: span(n)[1])

        for start, end in replies:
            after = bisect.bisect_left(positions, end, key=lambda n: span(n)[0])
            end_token = after
            while end_token < len(ids) and not text[slice(*span(end_token))].strip():
                end_token += 1
            if end_token < len(ids) and int(ids[end_token]) in self._added_ids:
                after = end_token + 1
            elif end == replies[-1][1]:
                ids = np.append(ids[:after], np.uint32(self._eos_id()))
                learnt = np.append(learnt[:after], True)
            learnt[token_at(start) : after] = True
        learnt[:1] = False  # Nothing comes before it, to predict it from.
        return Example(ids, learnt, np.array(list(map(token_at, user_starts)), dtype=np.int64))

    def _eos_id(self) -> int:
        if self._tokenizer.eos_id is None:
            raise ChatTemplateError(
                "The model's chat template puts no end token after a reply, and it has no EOS."
            )
        return self._tokenizer.eos_id


def is_learnt(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _marked(message: Message) -> Message:
    """The marks are inside the white space, so that a template trims that as usual."""
    content = message["content"]
    if is_learnt(message):
        mark, position = _REPLY_END, len(content.rstrip())
    elif message["role"] == "user" and content.strip():
        mark, position = _USER_START, len(content) - len(content.lstrip())
    else:
        return message
    return {**message, "content": content[:position] + mark + content[position:]}


def _positions(mark: str, text: str) -> list[int]:
    """Where each mark would be, if the marks were taken out."""
    return list(itertools.accumulate(map(len, text.split(mark)[:-1])))


def _common_suffix(first: str, second: str) -> str:
    pairs = zip(reversed(first), reversed(second), strict=False)
    length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return first[len(first) - length :]
