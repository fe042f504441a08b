"""Files that earlier releases wrote. Every later release must open them, so never write these samples again."""

import shutil
from pathlib import Path

import pytest
from safetensors import deserialize, safe_open

FORMAT_1 = Path(__file__).parent / "format_1"
WRITTEN_WITH = {
    "geglu": "--x h --scale s --constrain --clamp-value 0.25 --approximate none",
    "swiglu-e4m3": "--x h --group-index= --dst-type e4m3 --scale-alg 1",
    "swiglu-e2m1": "--x h --group-index ends --dst-type e2m1 --round-mode floor --no-activate-left",
    "swiglu-e1m2": "--x h --group-index ends --dst-type e1m2 --round-mode round",
}


def contents(path):
    metadata = safe_open(path, "numpy").metadata()
    del metadata["gatequant.version"]
    return metadata, dict(deserialize(Path(path).read_bytes()))


@pytest.mark.parametrize("name", WRITTEN_WITH)
def test_format_1_is_read_and_still_written(command, name):
    shutil.copytree(FORMAT_1, "stored")
    operator, stored = name.partition("-")[0], f"stored/{name}.safetensors"
    assert ": equal" in command(f"compare {operator} stored/input.safetensors {stored}")  # by its metadata alone
    command(f"run {operator} stored/input.safetensors out {WRITTEN_WITH[name]}")
    assert contents("out") == contents(stored)


@pytest.mark.parametrize(("dtype", "fmt"), [("uint8", "e1m2"), ("float4_e2m1fn", "e2m1")])
def test_format_1_that_records_a_dtype_name_is_read(command, dtype, fmt):
    shutil.copytree(FORMAT_1, "stored")
    out = command(f"compare swiglu stored/input.safetensors stored/swiglu-{dtype}.safetensors")
    assert f"--dst-type {fmt}" in out
    assert out.count(": equal") == 2
