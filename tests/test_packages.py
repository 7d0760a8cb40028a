"""The structure that docs/architecture.md describes."""

import ast
import pathlib

import shardwise

SOURCE = pathlib.Path(shardwise.__file__).parent
TOP_DOWN = [
    "_cli",
    "hf",
    "_tools",
    "_parallel",
    "_checkpoint",
    "_ops",
    "_tensor",
    "_rules",
    "_reshard",
    "_comm",
    "_layout",
    "_supported",
    "_internals",
]
PEERS = ("torch.distributed.tensor", "torch.distributed.fsdp", "torch.distributed.pipelining", "torch.nn.parallel")


def imports():
    """Pairs of a package of ours and something that it imports."""
    for path in SOURCE.rglob("*.py"):
        package = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not package.startswith("__"):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((package, prefix + alias.name) for alias in node.names)


def test_imports_point_down():
    ours = {
        (package, name.split(".")[1]) for package, name in imports() if name.startswith(("shardwise._", "shardwise.hf"))
    }
    assert len(ours) > len(TOP_DOWN)
    assert not [pair for pair in ours if TOP_DOWN.index(pair[1]) < TOP_DOWN.index(pair[0])]


def test_only_comm_talks_to_torch_distributed_and_nothing_builds_on_the_peers():
    found = [(package, name) for package, name in imports() if name.startswith(("torch.distributed", *PEERS))]
    assert {package for package, _ in found} <= {"_comm", "_internals", "_supported", "_cli"}
    assert not [name for _, name in found if name.startswith(PEERS)]
