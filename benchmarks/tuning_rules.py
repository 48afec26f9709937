"""The rules in planning/tuning.py, beside the settings next to them, on any model and data.

Every run has the same budget in tokens and the same validation data, so no figure is a time.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import harness

import lmkiln
from lmkiln.run.folder import RunFolder


def tuned(arguments: argparse.Namespace, **settings: Any) -> tuple[dict[str, Any], list[str]]:
    """The settings that the run had, and its row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        run = lmkiln.finetune(
            arguments.model,
            arguments.data,
            out=f"{folder}/run",
            val=arguments.val,
            tokens=arguments.tokens,
            set={"train.validations": 1},
            **settings,
        )
        plan = RunFolder(run.path).read().plan
    used = {"lora": plan.lora.rank, "lr": plan.optimizer.lr, "batch_size": plan.train.batch_size}
    losses = (run.summary[key] for key in ("val_loss_before", "val_loss"))
    return used, [*(f"{x:.2g}" for x in used.values()), *(f"{x:.4f}" for x in losses)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--val", type=Path)
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--factor", type=float, default=2.5, help="between learning rates")
    arguments = parser.parse_args()
    rows = []
    for rank in (16, 0):
        used, row = tuned(arguments, lora=rank)
        rows.append(["the rule", *row])
        others = {
            "a lower learning rate": {"lr": used["lr"] / arguments.factor},
            "a higher learning rate": {"lr": used["lr"] * arguments.factor},
        }
        if rank:
            others["twice the batch"] = {"batch_size": 2 * used["batch_size"]}
        for name, changed in others.items():
            rows.append([name, *tuned(arguments, **used | changed)[1]])
    harness.print_table(["", "Rank", "Learning rate", "Batch", "Loss before", "Loss after"], rows)


if __name__ == "__main__":
    main()
