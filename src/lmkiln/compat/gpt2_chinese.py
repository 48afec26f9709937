"""The three scripts of Decoders-Chinese-TF2.0. The keywords are their flags and defaults."""

import functools
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec

from more_itertools import chunked

from lmkiln.config import values as settings
from lmkiln.config.generation import Sampling
from lmkiln.config.ranges import BatchSize, Context, TokenId
from lmkiln.config.values import Count, Natural
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.terminal import say, show, warn

if TYPE_CHECKING:
    import numpy as np

__all__: list[str] = []  # The commands are the interface.

_MARKER = "丨"
_SPM_MODEL = Path("spm_model/ch.model")
_MODEL_CONFIG = Path("configs/gpt2/model_config_small.json")


@dataclass(frozen=True)
class Numbers:
    """The flags that are checked here. The others are passed on as lmkiln's own."""

    n_ctx: Context
    epochs: Count = 1
    steps_per_epoch: Count = 1
    batch_size: BatchSize = 1
    pad: TokenId = 0
    min_length: Natural = 0
    samples: Natural = 0


def _check(**numbers: int) -> None:
    settings.decode(Numbers, numbers, where=lambda key: f"--{key}")


Flags = ParamSpec("Flags")


def _in_own_flags(**names: str) -> Callable[[Callable[Flags, None]], Callable[Flags, None]]:
    """Errors name the engine's flags. `names` are the script's own for them."""

    def translate(command: Callable[Flags, None]) -> Callable[Flags, None]:
        @functools.wraps(command)
        def translated(*arguments: Flags.args, **keywords: Flags.kwargs) -> None:
            try:
                command(*arguments, **keywords)
            except UserError as error:
                message = re.sub(r" --skip-bad [^.]*\.", "", str(error))
                for ours, theirs in names.items():
                    message = re.sub(rf"{settings.flag(ours)}(?![\w-])", f"--{theirs}", message)
                raise UserError(message) from error

        return translated

    return translate


@_in_own_flags()
def prepare(
    *,
    spm_model_path: Path = _SPM_MODEL,
    raw_data_path: Path = Path("data/train_test.txt"),
    save_tfrecord_path: Path = Path("data/tokenized/"),
    min_length: int = 10,
    n_ctx: int = 512,
    batch_size: int = 8,
    pad: int = 0,
    epochs: int = 1,
) -> None:
    """Cut articles into sequences of token ids, and write them as tokenized.tfrecord.

    Parameters
    ----------
    spm_model_path
        The SentencePiece model.
    raw_data_path
        The corpus. Each line is a JSON array whose first element is an article.
    save_tfrecord_path
        The folder to write to.
    min_length
        Articles of at most this many characters, with their two markers, are left out.
    n_ctx
        The length of a sequence, in tokens.
    batch_size
        Has no effect: the records are those that GPT-2 needs, which the original gave at 1.
    pad
        The id that pads a short sequence.
    epochs
        How many times the articles are written, each time in a new order.
    """
    import numpy as np
    from sentencepiece import SentencePieceProcessor

    from lmkiln.config.reading import Reading
    from lmkiln.ops.order import shuffled
    from lmkiln.readers.corpus import Corpus
    from lmkiln.readers.formats.tfrecord import write_tfrecord
    from lmkiln.readers.sources.discovery import find_sources

    _check(
        n_ctx=n_ctx, epochs=epochs, pad=pad, batch_size=batch_size, min_length=max(0, min_length)
    )
    try:
        pieces = SentencePieceProcessor(model_proto=spm_model_path.read_bytes())
    except RuntimeError as error:
        raise UserError(f"{spm_model_path}: not a SentencePiece model.") from error
    if pad >= len(pieces):
        raise UserError(f"--pad {pad}: {spm_model_path} has only {len(pieces):,} pieces.")
    reading = Reading(format="jsonl", text_field="0")
    corpus = Corpus(tuple(find_sources(raw_data_path, reading)), reading)
    articles = (f"{_MARKER}{text}{_MARKER}" for text in corpus.texts())
    kept = (article for article in articles if len(article) > min_length)
    with tempfile.TemporaryFile() as spool:  # So that shuffling holds no text in memory.
        ends = [0]
        for batch in chunked(kept, 256):
            for ids in pieces.encode(batch):
                ends.append(ends[-1] + spool.write(np.array(ids, dtype=np.int32).tobytes()))
        if not (count := len(ends) - 1):
            raise UserError(
                f"{raw_data_path}: no article is longer than --min_length {min_length}."
            )

        def records() -> Iterator[dict[str, np.ndarray]]:
            for article in shuffled(range(epochs * count), count, seed=0)[1]:
                spool.seek(ends[article])
                ids = np.frombuffer(spool.read(ends[article + 1] - ends[article]), np.int32)
                for window in _windows(ids, n_ctx, pad):
                    yield {"ids": np.pad(window, (0, n_ctx - len(window)), constant_values=pad)}

        save_tfrecord_path.mkdir(parents=True, exist_ok=True)
        target = save_tfrecord_path / "tokenized.tfrecord"
        with atomic(target) as draft, draft.open("wb") as stream:
            written = write_tfrecord(stream, records())
    say(f"{written:,} records from {count:,} articles are in {target}.")
    if pad:
        warn(f"To leave this padding out of the loss, pass --pad {pad} to gpt2-train too.")
    if pieces.encode(_MARKER)[-1] == pad:
        warn(
            f"{spm_model_path} gives the marker {_MARKER} the id {pad}, so training takes the end "
            "of an article for padding. To keep it, give both commands a --pad that no text has."
        )


def _windows(ids: "np.ndarray", length: int, pad: int) -> "Iterator[np.ndarray]":
    """Each id once. A real `pad` would pass for padding at a window's end, so it opens the next."""
    while len(ids) > length:
        real = (ids[:length] != pad).nonzero()[0]
        cut = real[-1] + 1 if len(real) else length
        yield ids[:cut]
        ids = ids[cut:]
    yield ids


@_in_own_flags(
    out="output_dir",
    vocab="spm_model_path",
    save_every="save_interval",
    context="n_ctx",
    from_="pretrained_model",
    model_config="model_config",
)
def train(
    *,
    n_ctx: int = 512,
    model_config: Path = _MODEL_CONFIG,
    pretrained_model: str = "",
    batch_size: int = 1,
    tfrecord_path: str = "data/tokenized/tokenized.tfrecord",
    lr: float = 2e-4,
    epochs: int = 2,
    steps_per_epoch: int = 100,
    output_dir: Path = Path("model/"),
    writer_dir: Path = Path("tensorboard_summary/"),
    save_interval: int = 10,
    spm_model_path: Path | None = None,
    pad: int = 0,
) -> None:
    """Train GPT-2 on prepared records. The same command again resumes.

    Parameters
    ----------
    n_ctx
        The length of a sequence, in tokens.
    model_config
        The architecture. If the default file is not there, its 110M configuration is used.
    pretrained_model
        A folder to start from, with tf_model.h5 or model.safetensors.
    batch_size
        Sequences per step, over all GPUs.
    tfrecord_path
        The records.
    lr
        The peak learning rate.
    epochs
        The run has epochs × steps_per_epoch steps.
    steps_per_epoch
        See --epochs.
    output_dir
        Receives the model, and all that resuming needs. If it has one, a subfolder run-N does.
    writer_dir
        Receives TensorBoard's events.
    save_interval
        Steps between saves.
    spm_model_path
        Not in the original: the tokenizer, to be saved with the model. By default none.
    pad
        Not in the original: the id that pads a short sequence.
    """
    import torch

    from lmkiln.api.arguments import open_data
    from lmkiln.api.pretrain import train_on
    from lmkiln.compat.gpt2_folder import ScriptFolder, choose_run
    from lmkiln.config.recipe import with_settings
    from lmkiln.objectives.recipes import read_recipe
    from lmkiln.run.invocation import Invocation

    _check(
        n_ctx=n_ctx, epochs=epochs, steps_per_epoch=steps_per_epoch, batch_size=batch_size, pad=pad
    )
    pretrained = Path(pretrained_model) if pretrained_model else None
    out, start = choose_run(output_dir, pretrained)
    if out != output_dir:
        say(f"What {output_dir} holds stays as it is. This run is in {out}.")
        writer_dir /= out.name  # Beside earlier events, TensorBoard would hide those.
    built_in = model_config == _MODEL_CONFIG and not model_config.exists()
    gpus = 0 if "WORLD_SIZE" in os.environ else min(torch.cuda.device_count(), batch_size)
    flags = {
        "steps": epochs * steps_per_epoch,
        "context": n_ctx,
        "model_config": None if built_in or pretrained_model else model_config,
        "from_": (pretrained_model or None) if start == pretrained else start,
        "vocab": spm_model_path and spm_model_path.absolute(),
        "batch_size": batch_size,
        "lr": lr,
        "save_every": save_interval,
        "devices": gpus or None,
    }
    folder = ScriptFolder(out, writer_dir=writer_dir)
    recipe = read_recipe("gpt2-chinese", flags, {"data.padding": pad}, folder.has_setting)
    folder.check_usable()
    whole = with_settings(recipe, {"train.incremental": False})  # As the script trains.
    train_on(recipe, open_data(tfrecord_path, None, whole, folder), folder, Invocation())


@_in_own_flags(
    vocab="spm_model_path",
    top_k="topk",
    top_p="topp",
    max_tokens="length",
    prompt="prefix",
    repetition_penalty="repetition_penalty",
)
def generate(
    *,
    device: str = "0",
    length: int = 50,
    temperature: float = 1.0,
    topk: int = 5,
    topp: float = 0.95,
    model_config: Path = _MODEL_CONFIG,
    spm_model_path: Path = _SPM_MODEL,
    model_path: Path = Path("model/"),
    prefix: str = _MARKER,
    repetition_penalty: float = 1.1,
    n_ctx: int = 512,
    samples: int | None = None,
    seed: int | None = None,
) -> None:
    """Print the prefix with one continuation after another.

    Parameters
    ----------
    device
        A GPU's number, or cpu, cuda, cuda:N or mps. 0 is the CPU where there is no GPU.
    length
        New tokens in each sample.
    temperature
        Lower is more predictable.
    topk
        Sample among this many of the likeliest tokens; 0 is all.
    topp
        Sample among the likeliest tokens that add up to this probability; 0 is all.
    model_config
        Has no effect, as in the original.
    spm_model_path
        The SentencePiece model. If the default file is not there, the model's own tokenizer.
    model_path
        A folder with tf_model.h5 or model.safetensors.
    prefix
        The text to continue.
    repetition_penalty
        Above 1, tokens that have appeared become less likely.
    n_ctx
        The model sees the last n_ctx − 1 tokens.
    samples
        Not in the original: how many; 0 goes on until Ctrl-C. By default 0 on a terminal, else 1.
    seed
        Not in the original: makes the samples repeatable. By default each call differs.
    """
    from lmkiln.compat.gpt2_folder import newest_model
    from lmkiln.compat.gpt2_sampling import script_device, sliding_continuation
    from lmkiln.infer.generation import encode_prompt
    from lmkiln.models.decoder import Decoder
    from lmkiln.run.saved_model import find_model

    samples = int(not sys.stdout.isatty()) if samples is None else samples
    _check(n_ctx=n_ctx, samples=samples)
    top_p = 1.0 if topp <= 0 or topp > 1 else topp  # In the original, these filter nothing.
    sampling = Sampling(length, temperature, topk, top_p, repetition_penalty, seed)
    sampling = settings.decode(Sampling, vars(sampling))
    chosen_device = script_device(device)
    own = spm_model_path == _SPM_MODEL and not spm_model_path.exists()
    if (newest := newest_model(model_path)) != model_path:
        say(f"Using {newest}, the newest model in {model_path}.")
    saved = find_model(newest).with_tokenizer(None if own else spm_model_path.absolute())
    model = saved.build().to(chosen_device)
    tokenizer = saved.tokenizer
    if not isinstance(model.backbone, Decoder):
        raise UserError(f"--model_path {model_path}: not a decoder. Use lmkiln generate.")
    window = min(max(1, n_ctx - 1), model.backbone.config.positions)
    ids = encode_prompt(prefix, tokenizer, window).ids
    for number in range(samples) if samples else itertools.count():
        sampling = replace(sampling, seed=None if seed is None else seed + number)
        new = sliding_continuation(model, tokenizer, ids, sampling, window)
        show(itertools.chain([prefix], tokenizer.decode_stream(new, ids)))
