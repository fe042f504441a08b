"""Installs into clean environments outside the checkout. Run by `make test-package`, which first builds dist/."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from samples import PAGES, ROOT, copy_checkout, run_shell, samples_of

USE = Path(__file__).with_name("use.py")
UV = Path(sys.executable).with_name("uv")
SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libgcc_s|libstdc\+\+|ld-linux[-\w]*)\.so")


def output(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **settings).stdout


@pytest.fixture(scope="module")
def wheel():
    [path] = (ROOT / "dist").glob("*.whl")
    return path


@pytest.fixture(scope="module")
def checkouts_result(tmp_path_factory):
    return output(sys.executable, USE, cwd=tmp_path_factory.mktemp("checkout"))


@pytest.fixture
def clean(tmp_path):
    """The variables of a shell in which a new virtual environment, and not the checkout's, is active."""
    output(UV, "venv", "--quiet", "--seed", "--no-project", "--python", sys.executable, tmp_path / "venv")
    others = [folder for folder in os.get_exec_path() if Path(folder) != UV.parent]
    path = os.pathsep.join([str(tmp_path / "venv" / "bin"), *others])
    return os.environ | {"PATH": path, "VIRTUAL_ENV": str(tmp_path / "venv")}


def use(folder, environment):
    result = output("python", USE, cwd=folder, env=environment)
    commands = """
        gatequant info
        gatequant run swiglu x.safetensors y.safetensors
        gatequant compare swiglu x.safetensors y.safetensors
    """
    run_shell(commands, folder, environment)
    return result


def test_the_wheel_needs_only_system_libraries(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    [extension] = tmp_path.rglob("*.so*")
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output("readelf", "--dynamic", extension))
    assert needed
    assert [name for name in needed if not SYSTEM_LIBRARY.match(name)] == []
    assert (tmp_path / "gatequant" / "py.typed").exists()


@pytest.mark.parametrize("beside", ["numpy==2.0.*", "torch==2.11.0", "torch"])
def test_the_wheel(beside, wheel, clean, checkouts_result, tmp_path):
    output(UV, "pip", "install", "--quiet", wheel, beside, cwd=tmp_path, env=clean)
    assert use(tmp_path, clean) == checkouts_result


def test_graphs_and_autograd_on_the_oldest_torch(wheel, clean, tmp_path):
    output(UV, "pip", "install", "--quiet", wheel, "torch==2.11.0", "pytest", "hypothesis", cwd=tmp_path, env=clean)
    tests = [
        ROOT / "tests" / "python" / f"test_{name}.py" for name in ("graph_mode", "autograd", "fake_quant", "interface")
    ]
    subprocess.run(
        ["python", "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *tests], cwd=tmp_path, env=clean, check=True
    )


def test_a_git_url(clean, checkouts_result, tmp_path):
    """Installs the latest commit, not the working tree."""
    output("pip", "install", "--quiet", f"git+{ROOT.as_uri()}", cwd=tmp_path, env=clean)
    assert use(tmp_path, clean) == checkouts_result


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(sample.installs for sample in samples_of(page))], ids=lambda page: page.name
)
def test_samples_that_install(page, clean, tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    for sample in samples_of(page):
        if sample.installs:
            run_shell(sample.code.replace("~/", f"{tmp_path}/"), checkout, clean)
