"""The two operators as `run` and `compare` see them: their tensors, their options and their files' metadata."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import gatequant as gq
from gatequant.cli.console import CommandError
from gatequant.cli.files import Array, TensorFile

Options: TypeAlias = dict[str, Any]

FORMAT_VERSION = "1"
FORMATS = ("e4m3", "e5m2", "e2m1", "e1m2")
FORMAT_OF_DTYPE = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F4": "e2m1"}
OTHER_NAMES = {"35": "e5m2", "36": "e4m3", "40": "e2m1", "41": "e1m2", "float4_e2m1fn_x2": "e2m1"}
OTHER_NAMES |= {"float8_e5m2": "e5m2", "float8_e4m3fn": "e4m3", "float4_e2m1fn": "e2m1"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def boolean(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def format_name(text: str) -> str:
    if OTHER_NAMES.get(text, text) not in FORMATS:
        raise argparse.ArgumentTypeError(f'"{text}" does not name one of {", ".join(FORMATS)}')
    return OTHER_NAMES.get(text, text)


class Option(NamedTuple):
    name: str
    default: object
    parse: Callable[[str], Any]
    help: str
    alternatives: tuple[object, ...] = ()
    """The values that `compare` tries when a dump differs."""

    def spelled(self, value: object) -> str:
        if self.parse is boolean:
            return flag(self.name if value else f"no_{self.name}")
        return f"{flag(self.name)} {value}"


class Operator(NamedTuple):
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

    def settle(self, args: argparse.Namespace, recorded: Options) -> Options:
        """Each option's value: the user's choice, else the recorded one, else the default."""
        chosen = {option.name: value for option in self.options if (value := getattr(args, option.name)) is not None}
        for given in (chosen, recorded):
            if "clamp_value" in given and "constrain" not in chosen | given and not recorded.get("constrain"):
                raise CommandError("--clamp-value clamps nothing without --constrain")
        return {option.name: option.default for option in self.options} | recorded | chosen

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
            **{f"gatequant.option.{name}": str(value).lower() for name, value in options.items()},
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
                options[name] = parsers[name]("e1m2" if text == "uint8" else text)  # as 0.1.0 could record E1M2
            except (argparse.ArgumentTypeError, KeyError, ValueError):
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
        Option("constrain", False, boolean, "clamp before scaling", (False, True)),
        Option("clamp_value", 128.0, float, "where --constrain clamps"),
        Option("approximate", "tanh", str, "GELU's form: tanh, or none for erf", ("tanh", "none")),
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
        Option("dst_type", "e5m2", format_name, f"{', '.join(FORMATS)}, or Ascend's number for one", FORMATS),
        Option("scale_alg", 0, int, "0 for OCP's scale rule, 1 for cuBLAS's", (0, 1)),
        Option("round_mode", "rint", str, "rint, or for FP4 also floor or round", ("rint", "floor", "round")),
        Option("activate_left", True, boolean, "put the left half of x through SiLU", (False, True)),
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
            text = f"{option.help} (default: {str(option.default).lower()})"
            if option.parse is boolean:
                command.add_argument(flag(option.name), action=argparse.BooleanOptionalAction, help=text)
            else:
                command.add_argument(flag(option.name), type=option.parse, help=text)
        yield operator, command
