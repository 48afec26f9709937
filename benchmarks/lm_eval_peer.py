"""lm-evaluation-harness on one of lmkiln's files of questions, as its own tasks define them.

It imports nothing of lmkiln, so that it can run in an environment of its own.
"""

import json
import resource
import sys
import time
from importlib.metadata import version

import torch
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM


def task_of(path: str, is_choice: bool) -> ConfigurableTask:
    config = {
        "task": "file",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": path}},
        "test_split": "test",
        "num_fewshot": 0,
    }
    if is_choice:
        metrics = "acc", "acc_norm"
        config.update(output_type="multiple_choice", doc_to_text="query")
        config.update(doc_to_choice="choices", doc_to_target="gold")
    else:
        metrics = "acc", "perplexity"
        config.update(output_type="loglikelihood", doc_to_text="context")
        config.update(doc_to_target=lambda record: " " + record["continuation"])
    return ConfigurableTask(config=config | {"metric_list": [{"metric": x} for x in metrics]})


def main(model: str, path: str, batch_size: int, precision: str, attention: str) -> None:
    with open(path, encoding="utf-8") as lines:
        is_choice = "choices" in json.loads(next(lines))
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    lm = HFLM(
        model, device="cpu", dtype=dtype, batch_size=batch_size, attn_implementation=attention
    )
    task = task_of(path, is_choice)
    began = time.perf_counter()
    found = evaluate(lm, {"file": task}, bootstrap_iters=0)
    seconds = time.perf_counter() - began
    scores = found["results"]["file"]
    samples = [
        {
            "log_likelihoods": [log_prob for log_prob, _ in sample["filtered_resps"]],
            "accuracy": sample["acc"],
            "accuracy_norm": sample.get("acc_norm"),
        }
        for sample in sorted(found["samples"]["file"], key=lambda sample: sample["doc_id"])
    ]
    result = {
        "seconds": seconds,
        "accuracy": scores["acc,none"],
        "accuracy_norm": scores.get("acc_norm,none"),
        "perplexity": scores.get("perplexity,none"),
        "peak_memory_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "version": version("lm_eval"),
        "samples": samples,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
