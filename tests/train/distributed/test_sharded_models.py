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


@pytest.mark.parametrize("job", [*OBJECTIVES, "timed"])
def test_a_steady_step_makes_one_collective_on_the_host(found, job):
    _, *steady, _ = found["collectives"][job]  # The last validates and saves.
    assert set(steady) == {1}
