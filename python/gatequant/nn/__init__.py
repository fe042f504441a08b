"""Layers in low precision, and `convert`, which puts them into a model. docs/models.md is the manual."""

from gatequant.nn._convert import convert
from gatequant.nn._layers import Experts, FeedForward, Linear

__all__ = ["Experts", "FeedForward", "Linear", "convert"]
