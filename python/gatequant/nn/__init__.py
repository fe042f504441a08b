"""Layers in low precision, and `convert`, which puts them into a model. docs/models.md is the manual."""

from gatequant.nn._convert import convert
from gatequant.nn._experts import Experts
from gatequant.nn._feed_forward import FeedForward
from gatequant.nn._linear import Linear

__all__ = ["Experts", "FeedForward", "Linear", "convert"]
