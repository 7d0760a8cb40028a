"""Lowerings, random ops, factories and users' rules. They register into the table of rules."""

from shardwise._ops import foreach, indexing, metadata, vocabulary

__all__ = ["foreach", "indexing", "metadata", "vocabulary"]
