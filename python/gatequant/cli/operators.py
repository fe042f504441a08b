"""The two operators as `run` and `compare` see them: their tensors, their options and their files' metadata."""

import argparse
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import gatequant as gq
from gatequant import _native
from gatequant.cli.console import CommandError
from gatequant.cli.files import Array, TensorFile

Options: TypeAlias = dict[str, Any]

FORMAT_VERSION = "1"
FORMATS = ("e4m3", "e5m2", "e2m1", "e1m2")
FORMAT_OF_DTYPE = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F4": "e2m1"}
FORMAT_OF_NUMBER = {str(number): name for name, number in _native.mx_formats.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_text(value: object) -> str:
    return str(value).lower()


def boolean(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def format_name(text: object) -> str:
    return FORMAT_OF_NUMBER.get(str(text), str(text))


@dataclass(frozen=True)
class Option:
    name: str
    parse: Callable[[str], Any]
    help: str
    alternatives: tuple[object, ...] = ()
    """The values that `compare` tries when a dump differs."""

    def spelled(self, value: object) -> str:
        if self.parse is boolean:
            return flag(self.name if value else f"no_{self.name}")
        return f"{flag(self.name)} {value}"


@dataclass(frozen=True)
class Operator:
    alias: str
    summary: str
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    optional_inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: tuple[Option, ...]

    @property
    def name(self) -> str:
        return self.function.__name__

    def defaults(self) -> Options:
        parameters = inspect.signature(self.function).parameters
        return {option.name: option.parse(str(parameters[option.name].default)) for option in self.options}

    def chosen(self, args: argparse.Namespace) -> Options:
        return {option.name: value for option in self.options if (value := getattr(args, option.name)) is not None}

    def spelled(self, options: Options) -> str:
        return " ".join(option.spelled(options[option.name]) for option in self.options)

    def read_inputs(self, file: TensorFile, names: Mapping[str, str]) -> dict[str, Array]:
        for role, name in names.items():  # a wrong name is refused before the long reads
            file.entry(name, flag(role))
        return {role: file.read(name, flag(role)) for role, name in names.items()}

    def input_names(self, file: TensorFile, args: argparse.Namespace, recorded: Mapping[str, str]) -> dict[str, str]:
        """Which tensor plays each input: the user's choice, else the recorded one, else its namesake."""
        names = {role: role for role in self.inputs} | {r: r for r in self.optional_inputs if r in file.entries}
        for role in (*self.inputs, *self.optional_inputs):
            chosen = getattr(args, role)
            if chosen is not None or role in recorded:
                names[role] = recorded[role] if chosen is None else chosen
        return {role: name for role, name in names.items() if name or role in self.inputs}

    def outputs_for(self, inputs: Mapping[str, Array], options: Options) -> dict[str, Array]:
        result = self.function(**inputs, **options)
        return dict(zip(self.outputs, result if len(self.outputs) > 1 else [result], strict=True))

    def apply(self, file: TensorFile, inputs: Mapping[str, Array], options: Options) -> dict[str, Array]:
        """As `outputs_for`, but a refusal lists what else the inputs' file holds."""
        try:
            return self.outputs_for(inputs, options)
        except (TypeError, ValueError) as error:
            raise file.error(str(error)) from None

    def metadata(self, names: Mapping[str, str], options: Options) -> dict[str, str]:
        return {
            "gatequant.format_version": FORMAT_VERSION,
            "gatequant.version": gq.__version__,
            "gatequant.operator": self.name,
            **{f"gatequant.input.{role}": names.get(role, "") for role in (*self.inputs, *self.optional_inputs)},
            **{f"gatequant.option.{name}": as_text(value) for name, value in options.items()},
        }

    def recorded(self, file: TensorFile) -> tuple[dict[str, str], Options]:
        """The input names and the options in a file's metadata, as far as it has any."""
        version = file.metadata.get("gatequant.format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise CommandError(f"{file.path} has format version {version}, but this gatequant reads {FORMAT_VERSION}")
        if (writer := file.metadata.get("gatequant.operator", self.name)) != self.name:
            raise CommandError(f"{file.path} holds the outputs of {writer}, not of {self.name}")

        def section(prefix: str) -> dict[str, str]:
            return {key.removeprefix(prefix): text for key, text in file.metadata.items() if key.startswith(prefix)}

        parsers, options = {option.name: option.parse for option in self.options}, {}
        for name, text in section("gatequant.option.").items():
            try:
                options[name] = parsers[name](text)
            except (KeyError, ValueError):
                raise CommandError(f'{file.path}: {self.name} has no option {name}="{text}" (in metadata)') from None
        return section("gatequant.input."), options


GEGLU = Operator(
    alias="geglu",
    summary="GeGLU, then INT8 with a scale for each column",
    function=gq.gate_gelu_quant,
    inputs=("x", "scale"),
    optional_inputs=(),
    outputs=("y",),
    options=(
        Option("constrain", boolean, "clamp before scaling", (False, True)),
        Option("clamp_value", float, "where --constrain clamps"),
        Option("approximate", str, "GELU's form: tanh, or none for erf", ("tanh", "none")),
    ),
)
SWIGLU = Operator(
    alias="swiglu",
    summary="SwiGLU, then MX blocks along rows and down columns",
    function=gq.swiglu_mx_quant_with_dual_axis,
    inputs=("x",),
    optional_inputs=("group_index",),
    outputs=gq.DualAxis._fields,
    options=(
        Option("dst_type", format_name, f"{', '.join(FORMATS)}, or Ascend's number for one", FORMATS),
        Option("scale_alg", int, "0 for OCP's scale rule, 1 for cuBLAS's", (0, 1)),
        Option("round_mode", str, "rint, or for FP4 also floor or round", ("rint", "floor", "round")),
        Option("activate_left", boolean, "put the left half of x through SiLU", (False, True)),
    ),
)


def add_operator_parsers(parser: argparse.ArgumentParser) -> Iterator[tuple[Operator, argparse.ArgumentParser]]:
    """Gives each operator a subcommand that takes an input file, tensor names and the operator's options."""
    operators = parser.add_subparsers(required=True)
    for operator in (GEGLU, SWIGLU):
        command = operators.add_parser(
            operator.alias, aliases=[operator.name], help=operator.summary, description=operator.summary
        )
        command.set_defaults(operator=operator)
        command.add_argument("input", type=Path, help=f"a safetensors file with {' and '.join(operator.inputs)}")
        for role in operator.inputs:
            command.add_argument(flag(role), metavar="NAME", help=f"the tensor to use as {role} (default: {role})")
        for role in operator.optional_inputs:
            command.add_argument(flag(role), metavar="NAME", help=f"default: {role}, if it is there; '' for none")
        for option in operator.options:
            text = f"{option.help} (default: {as_text(operator.defaults()[option.name])})"
            if option.parse is boolean:
                command.add_argument(flag(option.name), action=argparse.BooleanOptionalAction, help=text)
            else:
                command.add_argument(flag(option.name), type=option.parse, help=text)
        yield operator, command
