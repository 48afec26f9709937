import csv
import gc
import io
import json
import multiprocessing
import os
import platform
import random
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from datetime import datetime, timedelta
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import settings

import lmkiln
from lmkiln.cli.app import run_command
from lmkiln.config.recipe import ModelSettings
from lmkiln.models.packed import Packed
from lmkiln.models.table import build_model
from lmkiln.planning.architecture import Architecture
from lmkiln.train.loop import Loop
from lmkiln.train.task import Task

TOPICS = {
    "Billing": ["invoice", "refund", "charge", "receipt"],
    "Delivery": ["parcel", "courier", "tracking", "address"],
    "账户": ["password", "login", "profile", "username"],
}

gc.set_threshold(50_000)  # Searching the libraries' objects for cycles takes seconds.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that two workers end together."""
    slowest = {
        *("test_devices.py", "test_lost_ranks.py", "test_sharded_models.py"),
        *("test_trainer_ranks.py", "test_check_gpu.py", "test_steady_steps.py", "test_docs.py"),
    }
    items.sort(key=lambda item: item.path.name not in slowest)


def pytest_collection_finish():
    gc.freeze()  # The modules' objects live to the end, and each search of them takes a second.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FORCE_COLOR", raising=False)
        # Or each of the many processes that the tests start would compile lmkiln again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting():
    """In this process, nothing waits for the disk, where a flush may queue behind the other
    worker's gigabytes, and `plan` spends no seconds on a steadier estimate.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr("lmkiln.run.trial_steps._SECONDS", 0.05)
        yield


class ForkedPython:
    """A `Popen` of `python SCRIPT` or `python -m MODULE`, forked from a server that has spent the
    seconds that PyTorch takes to import.

    It is a real process, but the server's child, with the server's hash seed, and it skips Python's
    shutdown. A test of any of those, or of imports, needs a fresh one: see `process` and `start`.
    """

    PRELOADED = "lmkiln.cli.app", "lmkiln.run.rank", "torch._dynamo", "torch.distributed.fsdp"
    _lock = threading.RLock()  # multiprocessing loses a status that two threads read at once.

    def __init__(self, words, stdin=None, stdout=None, stderr=None, env=None, **options):
        assert options.keys() <= {"encoding", "process_group"}
        mode = "t" if "encoding" in options else "b"
        own_ends, streams = [None] * 3, []
        for number, wanted in enumerate([stdin, stdout, stderr]):
            if wanted == subprocess.PIPE:
                reading, writing = os.pipe()
                own, other = (reading, writing) if number else (writing, reading)
                access = "r" if number else "w"
                own_ends[number] = os.fdopen(own, access + mode, encoding=options.get("encoding"))
            else:
                other = os.dup(number)
            streams.append(Connection(other))
        self.stdin, self.stdout, self.stderr = own_ends

        given = {
            "words": [str(word) for word in words[1:] if word != "-P"],
            "env": dict(env or os.environ),
            "streams": streams,
        }
        script = str(Path(__file__).with_name("forked_python.py"))
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(list(self.PRELOADED))
        self._process = context.Process(target=runpy.run_path, args=(script, given))
        with self._lock:
            self._process.start()
        self.pid = self._process.pid
        for stream in streams:
            stream.close()

    def poll(self):
        with self._lock:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self):
        while self.poll() is None:
            time.sleep(0.002)
        return self.returncode

    def communicate(self):
        """Only for one whose standard error is its only pipe."""
        errors = self.stderr.read()
        self.wait()
        return None, errors

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in filter(None, [self.stdout, self.stderr, self.stdin]):
            with suppress(BrokenPipeError):
                stream.close()
        self.wait()


@pytest.fixture(scope="session", autouse=True)
def forked_python():
    """`ForkedPython`, where forking is safe. It also starts the ranks and the sweeps' workers of
    whatever a test calls in its own process.
    """
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    popen = ForkedPython if can_fork else subprocess.Popen
    with pytest.MonkeyPatch.context() as patch:
        for module in ("lmkiln.run.launcher", "lmkiln.sweeps.workers"):
            patch.setattr(
                f"{module}.subprocess", SimpleNamespace(Popen=popen, PIPE=subprocess.PIPE)
            )
        yield popen


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    """Public corpora that are not part of the project."""
    folder = Path(os.environ.get("LMKILN_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        end = pytest.fail if os.environ.get("CI") else pytest.skip
        end(f"The public corpora are not in {folder}. Set LMKILN_TEST_DATA.")
    return folder


@pytest.fixture(scope="session")
def reference(shared_data):
    """Weights and outputs of the original programs."""
    return shared_data.parent / "reference"


@pytest.fixture(scope="session")
def prose():
    """Makes text of a small grammar, which a model learns in a few dozen steps."""

    def make(sentences, seed=0):
        choose = random.Random(seed).choice
        who = ["The potter", "A baker", "Her sister", "The old miller", "Nobody"]
        did = ["fired", "glazed", "carried", "dropped", "admired"]
        what = ["the bowl", "a blue jug", "seven cups", "the 青花 vase", "every plate"]
        ends = [". ", ". ", ".\n", "!\n\n"]
        return "".join(
            f"{choose(who)} {choose(did)} {choose(what)}{choose(ends)}" for _ in range(sentences)
        )

    return make


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, prose):
    path = tmp_path_factory.mktemp("corpus") / "stories.jsonl"
    path.write_text("".join(json.dumps({"text": prose(40, n)}) + "\n" for n in range(60)))
    return path


@pytest.fixture(scope="session")
def events(tmp_path_factory):
    """A shuffled table of 300 users. Of 60 items, each is mostly followed by the next."""
    draw, rows = random.Random(0), []
    for user in range(300):
        item, day = draw.randrange(60), datetime(2024, 1, 1) + timedelta(hours=user)
        for _ in range(draw.randint(3, 12)):
            rows.append(f"{user:03},item {item},{day}\n")
            item = (item + 1) % 60 if draw.random() < 0.9 else draw.randrange(60)
            day += timedelta(hours=draw.randint(1, 200))
    draw.shuffle(rows)
    path = tmp_path_factory.mktemp("events") / "events.csv"
    path.write_text("user,item,time\n" + "".join(rows))
    return path


@pytest.fixture(scope="session")
def tickets():
    """Makes texts, each with the topic that one of its words tells."""

    def make(count, seed=0):
        draw = random.Random(seed)
        others = [
            "my",
            "the",
            "is",
            "not",
            "where",
            "please",
            "help",
            "again",
            "today",
            "still",
            "wrong",
            "new",
            "old",
            "why",
        ]
        rows = []
        for _ in range(count):
            topic = draw.choice(list(TOPICS))
            words = [draw.choice(TOPICS[topic]), *draw.sample(others, draw.randint(3, 7))]
            rows.append((" ".join(draw.sample(words, len(words))), topic))
        return rows

    return make


@pytest.fixture(scope="session")
def table():
    """Writes rows as CSV, and returns the path."""

    def write(path, rows):
        with path.open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows(rows)
        return path

    return write


@pytest.fixture(scope="session")
def stock_encoder(tmp_path_factory, tickets, prose):
    """Makes a small checkpoint with `transformers`, with its family's kind of tokenizer. No weight
    is 0 or 1, so that every one of them matters.
    """
    import tokenizers
    import transformers

    texts = [text for text, _ in tickets(200)] + [prose(50)]

    def tokenizer_of(family):
        if family.endswith("roberta"):
            made = tokenizers.ByteLevelBPETokenizer()
            special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
            made.train_from_iterator(texts, 500, special_tokens=special, show_progress=False)
            merges = list(map(tuple, json.loads(made.to_str())["model"]["merges"]))
            mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
            return transformers.RobertaTokenizer(made.get_vocab(), merges, mask_token=mask)
        words = sorted({word for text in texts for word in re.findall(r"\w+|\S", text.lower())})
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", ":", "query", *words]
        tokens += ["who", "has", "pot", "?", *map(str, range(100))]
        name = "BertTokenizer" if family == "bert" else "DistilBertTokenizer"
        return getattr(transformers, name)({token: n for n, token in enumerate(tokens)})

    @cache
    def make(family="bert", head="ForMaskedLM", labels=2):
        tokenizer = tokenizer_of(family)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 48
        sizes |= {"type_vocab_size": 1} if family.endswith("roberta") else {}
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=len(tokenizer),
            max_position_embeddings=34,
            num_labels=labels,
            **sizes,
        )
        config.update({key: 0.0 for key in config.to_dict() if "dropout" in key})
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = getattr(transformers, f"AutoModel{head}").from_config(config)
            for name, weight in model.named_parameters():
                is_gain = weight.ndim == 1 and name.endswith("weight")
                std = 1.0 if "word_embeddings" in name else 0.15
                torch.nn.init.normal_(weight, mean=float(is_gain), std=std)
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory, corpus):
    """pytest keeps only one value of a fixture at a time."""

    @cache
    def train(family, vocab):
        out, settings = tmp_path_factory.mktemp("trained") / "run", {"model.family": family}
        return lmkiln.pretrain(corpus, out=out, steps=80, vocab=vocab, context=32, set=settings)

    return train


@pytest.fixture(scope="session", params=[("qwen3", "bpe"), ("gpt2", "char")], ids="-".join)
def trained(request, trained_once):
    return trained_once(*request.param)


@pytest.fixture(scope="session")
def objective_jobs(tmp_path_factory, corpus, builds, events, trained_once, prose, tickets, table):
    """For each objective, the keywords of a small run, without its budget or its folder."""
    records = tmp_path_factory.mktemp("records") / "preferences.jsonl"
    pairs = records.with_name("pairs.jsonl")
    texts = [[prose(3 + n % 5, 3 * n + side) for side in range(3)] for n in range(80)]
    for path, keys in {
        pairs: ["prompt", "completion"],
        records: ["prompt", "chosen", "rejected"],
    }.items():
        path.write_text("".join(json.dumps(dict(zip(keys, x, strict=False))) + "\n" for x in texts))
    labelled = table(records.with_name("labelled.csv"), [("text", "label"), *tickets(80)])
    base = {"from_": str(trained_once("qwen3", "bpe").path)}
    jobs = {
        "causal": {"data": corpus, "context": 16},
        "span": {"data": corpus, "context": 16},
        "seq2seq": {"data": pairs},
        "recommend": {"data": events},
        "similarity": {"data": builds},
        "sft": {"data": pairs, **base},
        "dpo": {"data": records, **base},
        "mlm": {"data": corpus, "context": 16},
        "classify": {"data": labelled, "dropout": 0.0},
        "embed": {"data": pairs, "text_field": "prompt,completion", "dropout": 0.0},
    }
    shared = {"batch_size": 6, "precision": "fp32", "device": "cpu"}
    shared["set"] = {"train.validations": 1, "train.micro_batch": 2, "schedule.name": "linear"}
    return {name: flags | shared | {"recipe": name} for name, flags in jobs.items()}


@pytest.fixture(scope="session")
def command():
    """Runs the command line in this process."""

    def run(*arguments, status=0):
        out, errors, returncode = io.StringIO(), io.StringIO(), 0
        with redirect_stdout(out), redirect_stderr(errors):
            try:
                run_command(list(map(str, arguments)))
            except SystemExit as ending:
                returncode = ending.code
        assert returncode == status, errors.getvalue()
        return SimpleNamespace(stdout=out.getvalue(), stderr=errors.getvalue())

    return run


@pytest.fixture(scope="session")
def process():
    """Runs lmkiln in a process of its own, for tests whose subject that is."""

    def run(*arguments, status=0, env=None, **options):
        result = subprocess.run(
            [sys.executable, "-m", "lmkiln", *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            env=os.environ | (env or {}),
            timeout=600,
            **options,
        )
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def outcome():
    """What must not differ between a run that was interrupted and one that was not."""

    def read(folder):
        return (folder / "model/model.safetensors").read_bytes(), (
            folder / "metrics.csv"
        ).read_text()

    return read


@pytest.fixture(scope="session")
def column():
    def read(folder, name="loss"):
        with (folder / "metrics.csv").open() as stream:
            return [float(row[name]) for row in csv.DictReader(stream) if row[name]]

    return read


def starter(popen):
    with ExitStack() as stack:

        def run(*arguments, ready):
            words = [sys.executable, "-m", "lmkiln", "train", *map(str, arguments)]
            process = stack.enter_context(popen(words, stderr=subprocess.PIPE, encoding="utf-8"))
            stack.callback(process.kill)
            while process.poll() is None and not ready():
                time.sleep(0.001)
            return process

        yield run


@pytest.fixture
def start():
    """Starts `lmkiln train`, and returns its process once `ready()` is true or it has ended."""
    yield from starter(subprocess.Popen)


@pytest.fixture
def fork(forked_python):
    """Like `start`, but seconds sooner, as a `ForkedPython`."""
    yield from starter(forked_python)


@pytest.fixture(scope="session")
def past():
    """A `ready` for `start`: the run has logged that step."""

    def make(folder, step):
        path = folder / "metrics.csv"
        return lambda: path.exists() and path.read_bytes().count(b"\n") > step

    return make


@pytest.fixture
def assert_resumes_exactly(command, fork, past, outcome, tmp_path):
    """`lmkiln train`, killed after a step and run again, ends as one that was left alone."""

    def check(*flags, steps, killed_after):
        whole, killed = tmp_path / "whole", tmp_path / "killed"
        flags = *flags, "--steps", steps
        command("train", *flags, "--out", whole)
        process = fork(*flags, "--out", killed, ready=past(killed, killed_after))
        process.kill()
        process.communicate()
        summary = json.loads(command("train", *flags, "--out", killed, "--json").stdout)
        assert 0 < summary["resumed_from"] < steps
        assert outcome(killed) == outcome(whole)

    return check


@pytest.fixture
def clock(monkeypatch):
    """The time that a run sees, on a machine where a step takes 80 ms and a validation 40 ms.

    Nothing else takes any. A test may change `step_seconds` and `validation_seconds`.
    A run gets Ctrl-C in the step `interrupt_at`.
    """
    clock, step, evaluate = SimpleNamespace(now=0.0, interrupt_at=None), Loop._step, Task.evaluate
    clock.step_seconds, clock.validation_seconds = 0.08, 0.04
    clock.monotonic = clock.perf_counter = lambda: clock.now

    def timed_step(loop, span):
        clock.now += clock.step_seconds
        if loop.progress.step + 1 == clock.interrupt_at:
            clock.interrupt_at = None
            signal.raise_signal(signal.SIGINT)
        return step(loop, span)

    def timed_evaluation(*arguments):
        clock.now += clock.validation_seconds
        return evaluate(*arguments)

    monkeypatch.setattr(Loop, "_step", timed_step)
    monkeypatch.setattr(Task, "evaluate", timed_evaluation)
    monkeypatch.setattr("lmkiln.ops.matmul_speed.usual_flops", lambda *_: 1e10)
    modules = "run.invocation run.job run.samples train.loop train.progress train.checkpoint.saver"
    for name in modules.split():
        monkeypatch.setattr(f"lmkiln.{name}.time", clock)
    return clock


@pytest.fixture(scope="session")
def random_model():
    """Makes a small model in which no weight is 0 or 1, so that every one of them matters."""

    def make(vocab_size=50, **settings):
        defaults = {"layers": 2, "width": 32, "heads": 4, "context": 16, "dropout": 0.0}
        architecture = Architecture(ModelSettings(**defaults | settings), "qwen3")
        if "config" not in settings:  # The rule's pairs would hardly turn in so short a context.
            architecture.fixed.pop("rope_theta", None)
        model = build_model(architecture.config(1e5, 1e5, vocab_size))
        for weight in model.parameters():
            torch.nn.init.normal_(weight, mean=0.5 if weight.ndim == 1 else 0, std=0.2)
        return model

    return make


@pytest.fixture(scope="session")
def logits():
    """Of a decoder for [B, T] ids, as [B, T, V]."""
    return lambda model, ids: model(Packed.of_rows(ids)).unflatten(0, ids.shape)


@pytest.fixture(
    params=["cpu", *(pytest.param(gpu, marks=pytest.mark.gpu) for gpu in ("cuda", "mps"))]
)
def device(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"There is no {request.param} device.")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def hub():
    """For tests that download small models."""
    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The Hub is out of reach: {error}")


@pytest.fixture(scope="session")
def program():
    """Finds one that is not part of the project."""

    def find(name):
        if not (path := shutil.which(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on the PATH.")
        return path

    return find


@pytest.fixture(scope="session")
def gcc():
    """Compiles C sources, given by their names, into `target`."""
    if not (shutil.which("gcc") and sys.platform == "linux" and platform.machine() == "x86_64"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no gcc for x86-64 ELF.")

    def build(target, sources, *flags):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            for name, text in sources.items():
                Path(folder, name).write_text(text)
            subprocess.run(["gcc", "-w", *flags, *sources, "-o", target], cwd=folder, check=True)
        return target

    return build


@pytest.fixture(scope="session")
def c_source():
    """Makes C functions that differ in their shapes and constants."""

    def make(prefix, count, seed=0):
        draw, text = random.Random(seed), "int puts(const char *); long labs(long);\n"
        statements = [
            "a += p[{0}] * {1};",
            "if (a > {1}) p[{0}] = b;",
            "for (int i = 0; i < b; i++) a ^= p[i + {0}] + {1};",
            'if (p[{0}] == {1}) puts("x");',
            "b = (b << {2}) - p[{0}];",
        ]
        for number in range(count):
            body = " ".join(
                draw.choice(statements).format(*(draw.randrange(2, n) for n in (60, 900, 9)))
                for _ in range(draw.randrange(4, 8))
            )
            text += f"long {prefix}{number}(long *p, long a, int b) {{ {body} return a + b; }}\n"
        return text

    return make


@pytest.fixture(scope="session")
def builds(tmp_path_factory, gcc, c_source):
    """Three projects, each at O0, O1 and O2."""
    folder = tmp_path_factory.mktemp("builds")
    for seed, (project, count) in enumerate({"kiln": 120, "glaze": 60, "clay": 24}.items()):
        for level in ("O0", "O1", "O2"):
            sources = {"all.c": c_source(f"{project}_", count, seed)}
            gcc(folder / project / level / "all.o", sources, f"-{level}", "-c")
    return folder


@pytest.fixture(scope="session")
def uniasm(tmp_path_factory, shared_data, reference):
    """The original's small model as a folder, and what the original makes of it."""
    folder = reference / "uniasm"
    model = lmkiln.export(
        folder / "weights.h5",
        out=tmp_path_factory.mktemp("uniasm") / "model",
        model_config=folder / "config.json",
        vocab=shared_data / "uniasm/vocab.txt",
    )
    return model, json.loads((folder / "expected.json").read_text())
