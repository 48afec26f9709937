import ast
import platform
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import lmkiln


def test_the_wheel_runs_the_demo_with_its_kernels_and_no_compiler(process, program, tmp_path):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("The wheel is for Linux on x86-64.")
    installed = f"{sys.prefix}/.installed-dev"  # So that make installs nothing.
    build = program("make"), "-o", installed, "wheel", f"VENV={sys.prefix}", f"WHEELS={tmp_path}"
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site/lmkiln/py.typed").exists()
    (tmp_path / "runs/demo").mkdir(parents=True)

    env = {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": "", "CXX": "absent"}
    result = process("demo", "--minutes", 0.05, cwd=tmp_path, env=env)
    assert (tmp_path / "site/lmkiln/run/__pycache__").exists()  # So the wheel's code ran.
    assert "with lmkiln's kernels" in result.stderr
    assert len(list(tmp_path.glob("site/lmkiln/ops/machine/prebuilt/*.so"))) == 4
    assert result.stdout.startswith("def read(self")
    assert (tmp_path / "runs/demo-2/model/model.safetensors").exists()


def test_all_that_the_source_imports_is_a_dependency():
    """The tests' own environment has far more, so no other test would miss one."""

    def plain(name):
        return re.sub(r"[-_.]", "-", re.match(r"[\w.-]+", name)[0].lower())

    required = {plain(line) for line in metadata.requires("lmkiln") if "extra ==" not in line}
    imported, providers = set(), metadata.packages_distributions()
    for path in Path(lmkiln.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [x.name for x in node.names]
                imported |= {name.partition(".")[0] for name in names}
    behind_a_check_for_their_extra = "inscriptis", "lxml", "docx", "pypdfium2", "faiss"
    since_python_3_14 = "compression"
    imported -= {"lmkiln", since_python_3_14, *behind_a_check_for_their_extra}
    imported -= sys.stdlib_module_names
    assert {name for name in imported if not required & set(map(plain, providers[name]))} == set()
    assert lmkiln.__version__ == metadata.version("lmkiln")
