"""Encoders in transformers and sentence-transformers. It takes its options as JSON, and prints its
result so.
"""

import contextlib
import csv
import itertools
import json
import statistics
import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())

    def step_seconds(self) -> float:
        """Of the later half, since the first steps compile."""
        ends = self.ends[len(self.ends) // 2 :]
        return statistics.fmean(y - x for x, y in itertools.pairwise(ends))


def rows_of(path: str) -> list[list[str]]:
    with open(path, encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream))


def arguments(options: dict[str, Any], out: str) -> dict[str, Any]:
    """It validates and saves only at the end."""
    return {
        "output_dir": out,
        "use_cpu": True,
        "bf16": options["precision"] == "bf16",
        "num_train_epochs": options["epochs"],
        "max_steps": options.get("steps", -1),
        "per_device_train_batch_size": options["batch_size"],
        "learning_rate": options["lr"],
        "warmup_steps": 0.1,
        "optim": "adamw_torch_fused",
        "torch_compile": options["compile"],
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def classify(options: dict[str, Any], out: str, clock: Clock) -> None:
    texts, labels = zip(*rows_of(options["data"])[1:], strict=True)
    names = sorted(set(labels))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options["model"], id2label=dict(enumerate(names)), attn_implementation=options["attention"]
    )
    columns = {**tokenizer(list(texts), truncation=True), "label": list(map(names.index, labels))}
    settings = arguments(options, out) | {"train_sampling_strategy": "group_by_length"}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
        callbacks=[clock],
    )
    trainer.train()
    trainer.save_model(options["out"])


def sentence_model(options: dict[str, Any], **keywords: Any) -> Any:
    from sentence_transformers import SentenceTransformer

    keywords["attn_implementation"] = options["attention"]
    return SentenceTransformer(options["model"], device="cpu", model_kwargs=keywords)


def sts(options: dict[str, Any], out: str, clock: Clock) -> None:
    import sentence_transformers
    from sentence_transformers.sentence_transformer import losses

    first, second, scores = map(list, zip(*rows_of(options["data"]), strict=True))
    columns = {"sentence1": first, "sentence2": second, "score": [float(x) / 5 for x in scores]}
    model = sentence_model(options)
    trainer = sentence_transformers.SentenceTransformerTrainer(
        model,
        sentence_transformers.SentenceTransformerTrainingArguments(**arguments(options, out)),
        train_dataset=datasets.Dataset.from_dict(columns),
        loss=losses.CosineSimilarityLoss(model),
        callbacks=[clock],
    )
    trainer.train()
    model.save(options["out"], create_model_card=False)


def embed(options: dict[str, Any]) -> dict[str, float]:
    """The second pass is timed."""
    dtype = torch.bfloat16 if options["precision"] == "bf16" else torch.float32
    model = sentence_model(options, dtype=dtype)
    if options["compile"]:
        model[0].auto_model.compile(dynamic=True)
    texts = [text for (text,) in rows_of(options["data"])[1:]]
    model.encode(texts[:: 1 if options["compile"] else 16], batch_size=options["batch_size"])
    began = time.perf_counter()
    vectors = model.encode(texts, batch_size=options["batch_size"], convert_to_tensor=True)
    seconds = time.perf_counter() - began
    torch.save(vectors.float(), options["out"])
    return {"step_seconds": seconds}


def main(options: dict[str, Any]) -> dict[str, float]:
    if options["job"] == "embed":
        return embed(options)
    with tempfile.TemporaryDirectory() as out:
        {"classify": classify, "sts": sts}[options["job"]](options, out, clock := Clock())
    return {"step_seconds": clock.step_seconds(), "steps": len(clock.ends)}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        result = main(json.loads(sys.argv[1]))
    print(json.dumps(result))
