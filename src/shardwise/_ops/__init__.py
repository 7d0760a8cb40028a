"""Lowerings, random ops, factories and users' rules. They register into the table of rules."""

from shardwise._ops import (
    adam,
    attention,
    dropout,
    experts,
    foreach,
    gradient_lists,
    indexing,
    lookups,
    metadata,
    normalisation,
    rearranging,
    reductions,
    sampling,
    vocabulary,
)

__all__ = [
    "adam",
    "attention",
    "dropout",
    "experts",
    "foreach",
    "gradient_lists",
    "indexing",
    "lookups",
    "metadata",
    "normalisation",
    "rearranging",
    "reductions",
    "sampling",
    "vocabulary",
]
