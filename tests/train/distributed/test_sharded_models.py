"""Models that no rank holds whole, and what the ranks' hosts say to each other in a step."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from lmkiln.models.table import FAMILIES
from lmkiln.objectives.table import OBJECTIVES


@pytest.fixture(scope="module")
def found(tmp_path_factory, objective_jobs, forked_python):
    """The first rank is a fresh process, so that its hash seed is not the others'."""
    program = Path(__file__).with_name("sharded_program.py")
    jobs = {name: flags | {"steps": 5} for name, flags in objective_jobs.items()}
    jobs["timed"] = objective_jobs["causal"] | {"minutes": 0.1}
    folder = tmp_path_factory.mktemp("sharded")
    words = [sys.executable, program, folder, json.dumps(jobs, default=str)]
    meeting = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "OMP_NUM_THREADS": "1"}
    meeting["LMKILN_RENDEZVOUS"] = (folder / "store").as_uri()
    first, *others = (os.environ | meeting | {"RANK": rank} for rank in "012")
    with ExitStack() as stack:
        ranks = [stack.enter_context(forked_python(words, env=env)) for env in others]
        for rank in ranks:
            stack.callback(rank.kill)
        result = subprocess.run(words, env=first, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        assert [rank.wait() for rank in ranks] == [0, 0]
    return json.loads(result.stdout)


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_begin_with_the_weights_of_one_process_and_load_a_folders(found, family):
    assert found["families"][family] == {"initialises": True, "loads": True}


def test_a_rank_holds_little_more_than_its_third_of_a_new_model(found):
    assert 1 / 3 <= found["fraction_held"] < 0.45


@pytest.mark.parametrize("job", ["sft", "dpo", "classify", "embed"])
def test_a_trained_model_is_tuned_in_shards_as_it_is_whole(found, column, job):
    whole, sharded = (Path(found["folder"], name) for name in (job, f"{job}-sharded"))
    assert len(list(sharded.glob("checkpoints/step-5/rank-*"))) == 3
    for what in ("loss", "val_loss", "gradient_norm"):
        assert column(sharded, what) == pytest.approx(column(whole, what), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("job", [*OBJECTIVES, "timed"])
def test_a_steady_step_makes_one_collective_on_the_host(found, job):
    _, *steady, _ = found["collectives"][job]  # The last validates and saves.
    assert set(steady) == {1}
