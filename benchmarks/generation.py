"""Tokens a second from the 110M GPT-2 in fp32, beside `generate` of `transformers`.

Both sample 128 tokens after 16, from the same random weights, once they have been loaded.
"""

import argparse
import json
import tempfile
import time
from functools import partial

import harness
import torch

PROMPT, TOKENS = list(range(100, 116)), 128


def generate(who: str, folder: str) -> float:
    if who == "lmkiln":
        import lmkiln

        model, prompt = lmkiln.load(folder, device="cpu"), " ".join(map(str, PROMPT))

        def write(count: int) -> int:
            return len(model.generate(prompt, max_tokens=count, seed=0).split())
    else:
        from transformers import AutoModelForCausalLM

        stock = AutoModelForCausalLM.from_pretrained(folder)

        def write(count: int) -> int:
            return stock.generate(
                torch.tensor([PROMPT]), do_sample=True, max_new_tokens=count
            ).numel()

    write(4)
    start = time.perf_counter()
    return (write(TOKENS) - len(PROMPT)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps({"rate": generate(*arguments.one)}))
        return
    from transformers import GPT2Config, GPT2LMHeadModel

    with tempfile.TemporaryDirectory() as folder:
        config = GPT2Config(vocab_size=50_000, n_layer=10, bos_token_id=None, eos_token_id=None)
        GPT2LMHeadModel(config).save_pretrained(folder)
        run = partial(harness.run_python, __file__, "--one")
        runners = {who: partial(run, who, folder) for who in ("transformers", "lmkiln")}
        results = harness.alternate(runners, arguments.rounds)
    peer = harness.median(results["transformers"], "rate")
    rows = [
        [
            who,
            harness.spread([x["rate"] for x in runs], ".1f"),
            f"{harness.median(runs, 'rate') / peer:.2f}×",
        ]
        for who, runs in results.items()
    ]
    print(harness.machine(), end="\n\n")
    harness.print_table(["", "Tokens/s", "Speed"], rows)


if __name__ == "__main__":
    main()
