"""Compile a function, and see what was left to run eagerly."""

import contextlib
import logging

import torch

from shardwise._comm import world
from shardwise._dispatch import dispatch, unrolled
from shardwise._utils.patching import patched


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", **options})


class _Notes(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@contextlib.contextmanager
def eager_nodes():
    """The list of the nodes that are found to be untraceable, each with its reason."""
    logger, notes = logging.getLogger("shardwise.compile"), _Notes()
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    try:
        yield notes.lines
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(notes)


def ops_dispatched_by(run):
    """The titles of the ops that are dispatched one by one."""
    titles, original = [], dispatch.run_op

    def counted(op, *args, **kwargs):
        titles.append(op.title)
        return original(op, *args, **kwargs)

    world.current.plans.clear()  # unrolled code would go past the count
    with patched(dispatch, "run_op", counted), patched(unrolled, "admit", lambda *_: None):
        run()
    return titles


def nodes_before(node):
    """All that backward reaches from it."""
    found, waiting = set(), {node}
    while waiting:
        found |= waiting
        waiting = {following for node in waiting for following, _ in node.next_functions if following} - found
    return found
