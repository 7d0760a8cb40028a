"""A pass over the traced graph that makes backward cast gathered weights again.

Under autocast the program would save each cast, and so keep all of a ZeRO 3 model's weights until backward. It saves
the gathered weight instead, which is freed after its layer and gathered anew.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_LAST_REGION = 2**30  # what one checkpointed region hands to a later one is saved


def recompute_casts(module: GraphModule, are_gathered: Sequence[bool]) -> None:
    """`are_gathered` has a flag for each argument of the program. Tokens for its effects come before those."""
    inputs = [node for node in module.graph.find_nodes(op="placeholder") if "tangent" not in node.name]
    derived = {node for node, flag in zip(reversed(inputs), reversed(are_gathered)) if flag}
    forms: list[Node] = []
    for node in module.graph.nodes:
        is_form = node.target in _CASTS or getattr(node.target, "is_view", False)
        if is_form and node.args[0] in derived and node.meta.get("partitioner_tag") != "is_backward":
            derived.add(node)
            forms.append(node)
    for node in forms if any(node.target in _CASTS for node in forms) else ():
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=_LAST_REGION)
