"""Lowerings, random ops, factories and users' rules. They register into the table of rules."""

from shardwise._ops import (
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
