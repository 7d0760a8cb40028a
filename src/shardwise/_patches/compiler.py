"""The table's rows for torch.compile. They apply when the program imports Dynamo, if it ever does."""

from __future__ import annotations

from shardwise._compile import comm_ops, dynamo
from shardwise._utils.patching import Patch, around

COMPILER = [
    Patch(f"torch._dynamo.{module}", path, change)
    for module, path, change in [
        ("variables.builder", "VariableBuilder._wrap", around(dynamo.wrap_value)),
        ("variables.builder", "infer_subclass_type", around(dynamo.subclass_type)),
        ("variables.builder", "wrap_to_fake_tensor_and_record", around(dynamo.make_fake)),
        ("variables.tensor", f"TensorVariable.{dynamo.GETATTR}", around(dynamo.read_attribute)),
        ("variables.tensor", "TensorVariable.call_obj_hasattr", around(dynamo.has_attribute)),
        ("variables.tensor", "TensorVariable.call_method", around(dynamo.call_method)),
        ("variables.misc", "AutogradFunctionVariable.call_apply", around(dynamo.apply_function)),
        ("variables.optimizer", "GradSource", dynamo.gradient_source),
        ("trace_rules", "check_file", around(dynamo.check_file)),
        ("output_graph", "OutputGraph.call_user_compiler", around(dynamo.call_backend)),
    ]
] + [Patch("torch._inductor.codecache", "CacheabilityValidator.validate_graph", around(comm_ops.allow_caching), True)]
HOOK_GUARDS = Patch("torch._dynamo.guards", "GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT", around(dynamo.guard_no_hooks))
