"""`generate`, `chat` and `predict` for a decoder, whichever objective trained it."""

from collections.abc import Iterator
from typing import Any

from lmkiln.config.generation import Sampling, Search
from lmkiln.errors import UserError
from lmkiln.infer.chat import Chat
from lmkiln.infer.decoding import continuation
from lmkiln.infer.generation import Generation, check_prompt, encode_prompt
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.replies import Replies
from lmkiln.readers.rows import Rows
from lmkiln.tokenizer.chat import Message


class DecoderUse:
    """It comes before `Objective` among an objective's base classes."""

    def generate(self, loaded: LoadedModel, prompt: str, sampling: Sampling) -> Generation:
        model, tokenizer = loaded.model, loaded.tokenizer
        encoded = encode_prompt(prompt, tokenizer, model.config.context)
        ids = continuation(model, tokenizer, encoded.ids, sampling, loaded.end_ids)
        new = loaded.backend.computed(ids)
        return Generation(encoded, new, tokenizer, sampling.max_tokens, sampling.stop)

    def chat(
        self, loaded: LoadedModel, system: str | None, sampling: Sampling, context: int | None
    ) -> Chat:
        model, tokenizer = loaded.model, loaded.tokenizer
        if not tokenizer.chat_template:
            raise UserError(
                "The model has no chat template, so it can only continue a text. Use lmkiln "
                "generate, choose its Instruct version, or teach it to reply with lmkiln finetune."
            )
        positions = model.backbone.config.positions
        if context and context > positions:
            raise UserError(
                f"--context {context}: the model has {positions:,} positions. "
                "Give that many or fewer."
            )
        messages: list[Message] = []
        if system is not None:
            check_prompt(system, "--system")
            messages.append({"role": "system", "content": system})
        context = context or positions
        return Chat(model, tokenizer, sampling, context, loaded.backend.computed, messages)

    def predict(self, loaded: LoadedModel, rows: Rows, search: Search) -> Iterator[dict[str, Any]]:
        if search.top_k:
            raise UserError("--top-k ranks the first words of a T5's output. Leave it out.")
        return Replies(loaded, search).results(rows)
