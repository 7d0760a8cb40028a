"""`verify`: check a program against one device, and its ranks against each other, op by op."""

from shardwise._tools.verify.watcher import verify

__all__ = ["verify"]
