"""What Python and torch are told about the operators must agree with the library."""

import inspect
import os
import subprocess
import typing
from pathlib import Path

import pytest
import torch

import gatequant as gq
from gatequant import _native, _operators, _pairs
from samples import ROOT

each_function = pytest.mark.parametrize("name", [name for name in gq.__all__ if "quant" in name])


def parameters_of(name):
    return {key: value for key, value in inspect.signature(getattr(gq, name)).parameters.items() if key != "out"}


def schema_of(name):
    return getattr(torch.ops.gatequant, name).default._schema.arguments


@each_function
def test_operators_have_the_functions_names_and_defaults(name):
    wanted = {key: parameter.default for key, parameter in parameters_of(name).items()}
    if "x" in wanted:
        wanted["up"] = None
    if "clamp_value" in wanted:
        wanted["clamp_value"] = 128  # the function has None for it, to tell whether it was given
    assert {
        a.name: a.default_value if a.has_default_value() else inspect.Parameter.empty for a in schema_of(name)
    } == wanted


@each_function
def test_each_argument_reaches_its_place_in_the_schema(name, monkeypatch):
    def stop(operator, arguments, out):
        raise LookupError(*arguments)

    monkeypatch.setattr(_operators, "run", stop)
    monkeypatch.setattr(_pairs, "run", stop)
    monkeypatch.setattr(_pairs, "mx_places", lambda *_: [0] * 6)
    monkeypatch.setattr(_operators, "_dst_type_number", str)
    with pytest.raises(LookupError) as passed:
        getattr(gq, name)(**{key: ("x", "up") if key == "x" else key for key in parameters_of(name)})
    assert list(passed.value.args) == [argument.name for argument in schema_of(name)]


@each_function
def test_the_literal_types_list_the_librarys_words(name):
    for key, parameter in parameters_of(name).items():
        if key != "fmt":  # which also takes dtypes
            literal = typing.get_origin(parameter.annotation) is typing.Literal
            assert set(typing.get_args(parameter.annotation) if literal else ()) == set(
                _native.operators[name].words(key)
            )


def test_the_declared_abi_is_torchs():
    folders = [ROOT / "bindings", ROOT / "include", ROOT / "src", Path(torch.__file__).with_name("include")]
    compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders)]
    done = subprocess.run([*compiler, Path(__file__).with_name("torch_abi.cc")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
