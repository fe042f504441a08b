"""What Python and torch are told about the operators must agree with the library."""

import inspect
import os
import subprocess
import typing
from pathlib import Path

import pytest
import torch

import gatequant as gq
from gatequant import _mx, _native, _operators, _pairs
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
    if "seed" in wanted:
        wanted |= dict(amax=None, amax_scope="tensor", seed_value=None, first_row=0, first_col=0)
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
    monkeypatch.setattr(_mx, "run", stop)
    monkeypatch.setattr(_pairs, "mx_places", lambda *_: [0] * 10)
    monkeypatch.setattr(_operators, "_dst_type_number", str)
    with pytest.raises(LookupError) as passed:
        getattr(gq, name)(**{key: ("x", "up") if key == "x" else key for key in parameters_of(name)})
    # A word for amax is its scope, and the arguments after an array for seed are left out.
    names = {"amax_scope": "amax", "amax": None, "seed_value": "", "first_row": "", "first_col": ""}
    wanted = [names.get(argument.name, argument.name) for argument in schema_of(name)]
    assert list(passed.value.args) == [value for value in wanted if value != ""]


@each_function
def test_the_literal_types_list_the_librarys_words(name):
    for key, parameter in parameters_of(name).items():
        if key not in ("fmt", "dst_type"):  # which also take dtypes
            kinds = [parameter.annotation, *typing.get_args(parameter.annotation)]
            words = {
                word for kind in kinds if typing.get_origin(kind) is typing.Literal for word in typing.get_args(kind)
            }
            assert words == set(_native.operators[name].words("amax_scope" if key == "amax" else key))


def test_the_declared_abi_is_torchs():
    folders = [ROOT / "bindings", ROOT / "include", ROOT / "src", Path(torch.__file__).with_name("include")]
    compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders)]
    done = subprocess.run([*compiler, Path(__file__).with_name("torch_abi.cc")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
