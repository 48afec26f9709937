"""Checks all that needs a GPU, and writes a report to attach to a bug. It fetches nothing.

Without a GPU it runs the same checks on the CPU, at toy size.
"""

import argparse
import csv
import importlib.util
import json
import logging
import logging.handlers
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import harness
import made_up_data
import step_speed
import torch

import lmkiln
from lmkiln.models.model import Model
from lmkiln.objectives.table import OBJECTIVES
from lmkiln.ops.machine import hardware
from lmkiln.ops.matmul_speed import measure_flops

_AIM = 0.45  # Of an H100's peak FLOP/s.
_FIRST_LOSS = 0.02  # The relative error that 16 bits may leave in the loss of the same weights.
_LAST_LOSS = 0.05  # Of what the CPU's run gains.
_NOISY_LAST_LOSS = 0.15  # For the contrastive loss.
_KERNEL_TESTS = (
    "tests/ops/test_kernels.py",
    "tests/ops/test_hardware.py",
    "tests/models/test_packed.py",
)


class NotRunError(Exception):
    """Says what a check lacks here."""


def expect(is_right: bool, finding: str) -> str:
    if not is_right:
        raise AssertionError(finding)
    return finding


def losses(run: Path) -> list[float]:
    with (run / "metrics.csv").open() as stream:
        return [float(row["loss"]) for row in csv.DictReader(stream) if row["loss"]]


class Checks:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.device = hardware.choose_device()
        self.is_toy = self.device.type == "cpu"
        self.text = made_up_data.documents(folder / "text.jsonl", 60 if self.is_toy else 600)
        self._references: dict[str, Any] = {}

    def all(self) -> dict[str, Callable[[], str]]:
        checks = {
            f"{name} in {precision} agrees with the CPU": partial(self.agrees, name, precision)
            for name in (*OBJECTIVES, "lora")
            for precision in ("bf16", "fp16")
        }
        for name in () if self.is_toy else ("sft", "span"):  # Their shapes vary. It takes long.
            label = f"{name}, compiled and recomputed, agrees with the CPU"
            settings = {"train.compile": True, "train.activation_checkpointing": True}
            checks[label] = partial(self.agrees, name, "auto", settings)
        return checks | {
            "LoRA over int8 agrees with the CPU": partial(
                self.agrees, "lora", "auto", {"lora.base_type": "int8"}
            ),
            "A killed run resumes": self.resumes,
            "Running out of memory recovers": self.recovers,
            "Two ranks agree with one": self.ranks_agree,
            "The kernels equal their formulas": self.kernels,
            "The memory estimate holds": self.memory,
            "A step, beside transformers": self.speed,
        }

    def train(self, job: str, settings: dict[str, Any] | None = None, **flags: Any) -> Any:
        width, steps = (32, 10) if self.is_toy else (128, 60)
        own = dict(self._jobs[job])
        size = {"model.layers": 2, "model.width": width}
        if job in ("sft", "dpo", "lora"):
            own["from_"], size = self.reference("causal").path, {}
        usual = {"steps": steps, "batch_size": 8, "dropout": 0, "device": self.device.type}
        settings = size | {"train.validations": 1, "train.compile": False} | (settings or {})
        out = tempfile.mkdtemp(dir=self.folder)
        return lmkiln.pretrain(**usual | own | flags, out=out, set=settings)

    @cached_property
    def _jobs(self) -> dict[str, dict[str, Any]]:
        records = 100 if self.is_toy else 300
        pairs = made_up_data.pairs(self.folder / "pairs.jsonl", records)
        choices = made_up_data.pairs(self.folder / "choices.jsonl", records, prefers=True)
        jobs = {
            "causal": {"data": self.text, "context": 32},
            "span": {"data": self.text, "context": 32},
            "seq2seq": {"data": pairs},
            "recommend": {"data": made_up_data.events(self.folder / "events.jsonl", 300)},
            "sft": {"data": pairs},
            "dpo": {"data": choices},
            "mlm": {"data": self.text, "context": 32},
            "classify": {
                "data": made_up_data.labelled(self.folder / "labelled.jsonl", records),
                "steps": 60,  # fp16 skips its first few, until the loss scale has fallen.
            },
            "embed": {"data": choices, "text_field": "chosen,rejected"},
            "similarity": {
                "data": made_up_data.builds(self.folder / "builds", 300),
                "batch_size": 64,
            },
        }
        jobs = {name: flags | {"recipe": name} for name, flags in jobs.items()}
        return jobs | {"lora": jobs["sft"] | {"lora": 8}}

    def reference(self, job: str) -> Any:
        if job not in self._references:
            self._references[job] = self.train(job, device="cpu", precision="fp32")
        return self._references[job]

    def agrees(self, job: str, precision: str, settings: dict[str, Any] | None = None) -> str:
        if precision == "bf16" and not (self.is_toy or hardware.has_bf16(self.device)):
            raise NotRunError("this GPU has no bf16")
        runs = self.reference(job), self.train(job, settings, precision=precision)
        firsts = [losses(run.path)[0] for run in runs]
        expected, found = (run.summary["val_loss"] for run in runs)
        gain = (runs[0].summary["val_loss_before"] or firsts[0]) - expected
        begins_alike = abs(firsts[1] / firsts[0] - 1) < _FIRST_LOSS
        allowed = _NOISY_LAST_LOSS if job == "similarity" else _LAST_LOSS
        return expect(
            begins_alike and abs(found - expected) < allowed * gain,
            f"from {firsts[1]:.4f} to {found:.4f}; in fp32 from {firsts[0]:.4f} to {expected:.4f}",
        )

    def resumes(self) -> str:
        flags = {"steps": 60 if self.is_toy else 400, "context": 32, "save_every": 10}
        whole = lmkiln.pretrain(self.text, out=self.folder / "whole", **flags)
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        run = self.folder / "killed"
        command = [sys.executable, "-m", "lmkiln", "train", self.text, "--out", run, *words]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(run.glob("checkpoints/step-*")):
                time.sleep(0.005)
            process.kill()
        summary = lmkiln.pretrain(self.text, out=run, **flags).summary
        step, found, expected = (
            summary["resumed_from"],
            summary["val_loss"],
            whole.summary["val_loss"],
        )
        return expect(
            0 < (step or 0) < flags["steps"] and abs(found / expected - 1) < 0.02,
            f"from step {step} to a loss of {found:.4f}; without the kill {expected:.4f}",
        )

    def recovers(self) -> str:
        rows = 8 if self.is_toy else 2048
        flags = {"steps": 3, "batch_size": rows, "context": 32 if self.is_toy else 256}
        run = partial(self.train, "causal", {"train.micro_batch": rows}, **flags)
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        whole = run()
        with self._short_of_memory(whole.summary["peak_memory_bytes"]), warnings() as told:
            short = run()
        halvings = sum("Out of device memory" in record.getMessage() for record in told)
        found, expected = losses(short.path)[-1], losses(whole.path)[-1]
        return expect(
            halvings > 0 and abs(found / expected - 1) < _FIRST_LOSS,
            f"{halvings} halving(s), to a loss of {found:.4f}; with enough memory {expected:.4f}",
        )

    @contextmanager
    def _short_of_memory(self, needed: int) -> Iterator[None]:
        """On CUDA the allocator has half of what is `needed`. Elsewhere the failure is staged."""

        def refuse(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
            if isinstance(module, Model) and len(inputs[0].ids) > 64 * (1 if self.is_toy else 2048):
                raise torch.OutOfMemoryError("out of memory")

        if self.device.type != "cuda":
            with torch.nn.modules.module.register_module_forward_pre_hook(refuse):
                yield
            return
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(needed / 2 / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()

    def ranks_agree(self) -> str:
        if not self.is_toy and torch.cuda.device_count() < 2:
            raise NotRunError("there is one GPU")
        expected = self.reference("causal").summary["val_loss"]
        layouts = {"FSDP2": True} if self.is_toy else {"DDP": False, "FSDP2": True}
        found = {
            name: self.train("causal", {"train.shard": shards}, devices=2).summary["val_loss"]
            for name, shards in layouts.items()
        }
        each = ", ".join(f"{name} {loss:.4f}" for name, loss in found.items())
        is_near = all(abs(loss / expected - 1) < 0.05 for loss in found.values())
        return expect(is_near, f"{each}; one process {expected:.4f}")

    def kernels(self) -> str:
        if not importlib.util.find_spec("pytest"):
            raise NotRunError("pytest is not installed")
        chosen = ["-m", "gpu"]
        files = _KERNEL_TESTS
        if self.is_toy:
            chosen, files = ["-m", "not gpu", "-k", "qwen3"], files[-1:]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rf", *chosen, *files]
        result = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True
        )
        shown = result.stdout[-6000:] if result.returncode else result.stdout.splitlines()[-1]
        return expect(not result.returncode, shown)

    @cached_property
    def _shape(self) -> step_speed.Shape:
        if self.is_toy:
            return step_speed.Shape("qwen3", 2, 64, 8192, 4, 64, 4)
        is_small = self.device.type != "cuda" or torch.cuda.mem_get_info()[1] < 2**35
        return step_speed.Shape("qwen3", 12, 768, 50_304, 8 if is_small else 32, 1024, 30)

    @cached_property
    def _runners(self) -> tuple[Callable[..., harness.Result], Callable[..., harness.Result]]:
        return step_speed.runners(self._shape, self.text, self.folder, self.device.type)

    @cached_property
    def _timed(self) -> harness.Result:
        return self._runners[1](train__compile=json.dumps(self.device.type == "cuda"))

    def memory(self) -> str:
        if not (peak := self._timed["peak_memory_bytes"]):
            raise NotRunError("PyTorch does not tell this device's peak")
        ours = self._runners[1]
        settings = [f"--set={key.replace('__', '.')}={x}" for key, x in ours.keywords.items()]
        settings.append(f"--set=train.compile={json.dumps(self.device.type == 'cuda')}")
        flags = [*ours.args, *settings]
        steps = flags.index("--steps")
        flags[steps : steps + 2] = "--minutes", 1e-3  # It then runs no trial steps.
        plan = harness.run_python("-m", "lmkiln", "plan", *flags, "--json")
        driver = 0 if self.is_toy else plan["memory_bytes"]["program"]  # It is not in the peak.
        planned = plan["peak_memory_bytes"] - driver
        finding = f"{planned / 2**20:,.0f} MiB planned, and a peak of {peak / 2**20:,.0f}"
        return expect(0.9 < planned / peak < 2, finding)

    def speed(self) -> str:
        """It fails only if the models differ. The utilisation is for the reader to judge."""
        shape, ours, precision = self._shape, self._timed, hardware.best_precision(self.device)
        compiles = self.device.type == "cuda"
        config = shape.config | {"use_cache": False}
        theirs = self._runners[0](config=config, precision=precision, compile=compiles)
        tokens = shape.rows * shape.context
        flops = tokens * ours["flops_per_second"] / ours["tokens_per_second"] / ours["step_seconds"]
        peak = hardware.peak_flops(self.device, precision)
        limit = peak or measure_flops(self.device, precision, 512 if self.is_toy else 4096)
        basis = (
            f"the data sheet's FLOP/s (the aim is {_AIM:.0%} on an H100)" if peak else "a matmul's"
        )
        return expect(
            ours["parameters"] == theirs["parameters"],
            f"{shape}, {precision}: {tokens / ours['step_seconds']:,.0f} tokens/s, "
            f"{theirs['step_seconds'] / ours['step_seconds']:.2f}× the speed of transformers, "
            f"at {flops / limit:.0%} of {basis}",
        )


@contextmanager
def warnings() -> Iterator[list[logging.LogRecord]]:
    handler = logging.handlers.BufferingHandler(10**6)
    logging.getLogger("lmkiln").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("lmkiln").removeHandler(handler)


def machine(device: torch.device) -> str:
    wanted = "lmkiln", "torch", "transformers"
    packages = ", ".join(
        f"{x.name} {x.version}" for name in wanted for x in distributions(name=name)
    )
    count = f"{torch.cuda.device_count()} × " if device.type == "cuda" else ""
    cuda = f", CUDA {torch.version.cuda}" if device.type == "cuda" else ""
    toy = " There is no GPU, so the checks ran on the CPU at toy size." * (device.type == "cpu")
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return f"{count}{hardware.describe(device)}{cuda}; {system}; {packages}.{toy}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report, began = parser.parse_args().report, time.monotonic()
    logging.getLogger("lmkiln").setLevel(logging.WARNING)
    rows, faults = ["| Check | Result | Finding | Seconds |", "|---|---|---|---|"], []
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"LMKILN_CACHE": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
        checks = Checks(Path(folder))
        for name, check in checks.all().items():
            start = time.monotonic()
            try:
                result, finding = "passed", check()
            except NotRunError as reason:
                result, finding = "not run", str(reason)
            except (Exception, SystemExit) as error:  # The others must still run.
                result, finding = "FAILED", str(error).strip().rpartition("\n")[2]
                details = traceback.format_exc().replace(str(Path.home()), "~")
                faults.append(f"## {name}\n\n```\n{details}```")
            rows.append(f"| {name} | {result} | {finding} | {time.monotonic() - start:.0f} |")
            print(rows[-1], flush=True)
            parts = "# lmkiln's GPU check", machine(checks.device), "\n".join(rows), *faults
            report.write_text("\n\n".join(parts) + "\n", encoding="utf-8")  # In case one hangs.
    print(f"{len(faults)} failed, in {time.monotonic() - began:.0f} s. The report is {report}.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
