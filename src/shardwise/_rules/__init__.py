"""The notation for rules, the engine that applies them, and one table per family of ops. Nothing here communicates."""

from shardwise._rules import attention, joins, normalisation, pointwise, products, reductions, views

__all__ = ["attention", "joins", "normalisation", "pointwise", "products", "reductions", "views"]
