from collections.abc import Callable, Sequence
from typing import Any

version: str
mx_formats: dict[str, int]
words: dict[tuple[str, str], dict[str, int]]  # by operator and argument
numpy_operators: dict[str, Callable[[tuple[object, ...], Sequence[object] | None], Any]]
describers: dict[str, Callable[[dict[str, Any]], tuple[Any, ...]]]

def cpu_isa() -> str: ...
def built_with_cuda() -> bool: ...
def default_workers() -> int: ...
def register_torch_operators(extension: str, /) -> None: ...
def begin_torch_call(arguments: tuple[object, ...], tensor_type: type, attribute: str, /) -> bool:
    """Forgets the last failure, and says whether the attribute of any tensor among the arguments is True."""

def take_torch_failure() -> Exception | None: ...
