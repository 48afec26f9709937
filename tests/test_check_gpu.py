"""`make check-gpu`, which without a GPU runs at toy size."""

import subprocess
import sys
from pathlib import Path

from lmkiln.objectives.table import OBJECTIVES


def test_every_check_passes_and_is_in_the_report(tmp_path, program):
    report = tmp_path / "report.md"
    words = program("make"), "check-gpu", f"CHECK_PYTHON={sys.executable}", f"REPORT={report}"
    result = subprocess.run(words, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, report.read_text() if report.exists() else result.stderr
    assert report.read_text().count("| passed |") >= 2 * len(OBJECTIVES) + 6
