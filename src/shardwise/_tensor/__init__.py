"""DistTensor: dispatch, aliasing, autograd entry points and the bridge for autograd Functions."""

# The class comes first: its methods dispatch, and dispatch needs the class.
from shardwise._tensor import dist_tensor  # isort: skip
from shardwise._tensor import backward, checkpoint_inputs, functions, plain, queries

__all__ = ["backward", "checkpoint_inputs", "dist_tensor", "functions", "plain", "queries"]
