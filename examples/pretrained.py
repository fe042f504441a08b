"""Loads a model from Hugging Face or from a folder, for the other examples."""

from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import logging


def load_pretrained(auto_class: Any, name: str, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    """The model, and its tokenizer."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        return auto_class.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load {name}: {str(error).splitlines()[0]}") from None
