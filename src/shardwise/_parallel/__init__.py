"""Ways to spread a model and its training over a mesh."""

from shardwise._parallel.foreign import guards

guards.install()
