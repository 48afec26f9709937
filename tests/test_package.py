import subprocess
import sys
import zipfile
from pathlib import Path


def test_the_wheel_runs_the_demo_outside_the_checkout(command, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site/lmkiln/py.typed").exists()
    (tmp_path / "runs/demo").mkdir(parents=True)

    env = {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": ""}
    result = command("demo", "--minutes", 0.2, cwd=tmp_path, env=env)
    assert (tmp_path / "site/lmkiln/pipeline/__pycache__").exists()  # So the wheel's code ran.
    assert result.stdout.startswith("def read(self")
    assert (tmp_path / "runs/demo-2/model/model.safetensors").exists()
