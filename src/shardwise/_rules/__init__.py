"""The notation for rules, the engine that applies them, and one table per family of ops. Nothing here communicates."""

from shardwise._rules import (
    attention,
    dimwise,
    joins,
    linalg,
    losses,
    normalisation,
    pointwise,
    products,
    recurrent,
    reductions,
    shapes,
    spatial,
    views,
)

__all__ = [
    "attention",
    "dimwise",
    "joins",
    "linalg",
    "losses",
    "normalisation",
    "pointwise",
    "products",
    "recurrent",
    "reductions",
    "shapes",
    "spatial",
    "views",
]
