"""Models that no rank holds whole, and what the ranks' hosts say to each other in a step."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lmkiln.models.table import FAMILIES
from lmkiln.objectives.table import OBJECTIVES


@pytest.fixture(scope="module")
def found(tmp_path_factory, objective_jobs):
    program = Path(__file__).with_name("sharded_program.py")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"
    jobs = {name: flags | {"steps": 5} for name, flags in objective_jobs.items()}
    jobs["timed"] = objective_jobs["causal"] | {"minutes": 0.1}
    words = [*torchrun, program, tmp_path_factory.mktemp("sharded"), json.dumps(jobs, default=str)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_begin_with_the_weights_of_one_process_and_load_a_folders(found, family):
    assert found["families"][family] == {"initialises": True, "loads": True}


def test_a_rank_holds_little_more_than_its_third_of_a_new_model(found):
    assert 1 / 3 <= found["fraction_held"] < 0.45


@pytest.mark.parametrize("job", ["sft", "dpo"])
def test_a_trained_model_is_tuned_in_shards_as_it_is_whole(found, column, job):
    whole, sharded = (Path(found["folder"], name) for name in (job, f"{job}-sharded"))
    assert len(list(sharded.glob("checkpoints/step-5/rank-*"))) == 3
    for what in ("loss", "val_loss", "gradient_norm"):
        assert column(sharded, what) == pytest.approx(column(whole, what), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("job", [*OBJECTIVES, "timed"])
def test_a_steady_step_makes_one_collective_on_the_host(found, job):
    _, *steady, _ = found["collectives"][job]  # The last validates and saves.
    assert set(steady) == {1}
