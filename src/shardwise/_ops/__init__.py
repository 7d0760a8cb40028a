"""Lowerings, random ops, factories and users' rules. They register into the table of rules."""

from shardwise._ops import dropout, foreach, indexing, metadata, sampling, vocabulary

__all__ = ["dropout", "foreach", "indexing", "metadata", "sampling", "vocabulary"]
