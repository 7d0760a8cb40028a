"""Linear algebra on batches of matrices. The matrices are whole, but for the right-hand sides of a solve.

One matrix of a batch can make a factorisation fail, so those rules have the ranks compare outcomes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardwise._rules.notation import Notation
from shardwise._rules.rule import LocalShards, Operand, Rule, broadcast
from shardwise._rules.table import rule

# For each result, how many dims follow the batch.
_CANNOT_FAIL = {
    "det linalg_det logdet": [0],
    "slogdet linalg_slogdet": [0, 0],
    "matrix_exp linalg_matrix_exp": [2],
    "geqrf": [2, 1],
    "linalg_qr qr": [2, 2],
    "linalg_lu": [2, 2, 2],
}
_CAN_FAIL = {
    "linalg_cond": [0],
    "linalg_eigvals linalg_eigvalsh linalg_svdvals": [1],
    "cholesky cholesky_inverse inverse linalg_cholesky linalg_inv linalg_matrix_power matrix_power pinverse": [2],
    "linalg_cholesky_ex linalg_inv_ex": [2, 0],
    "linalg_eig linalg_eigh": [1, 2],
    "linalg_ldl_factor linalg_lu_factor": [2, 1],
    "linalg_ldl_factor_ex linalg_lu_factor_ex _lu_with_info": [2, 1, 0],
    "linalg_svd svd": [2, 1, 2],
}


def _of_matrices(tails: list[int], can_fail: bool) -> Callable[..., Rule | None]:
    results = ", ".join("..." + " _" * count for count in tails)
    notation = Notation(f"... _ _ -> {results}")

    def declare(input: Any = None, *args: Any, A: Any = None, **kwargs: Any) -> Rule | None:
        if "r" in (*args, kwargs.get("mode")) or kwargs.get("pivot") is False:
            return None  # a result that was not asked for is empty, and has no batch
        return notation.fit(input or A, checked=[input or A] if can_fail else [], raises_on_gpu=True)

    declare.__doc__ = f"`{notation.text}`"
    return declare


for _table in (_CANNOT_FAIL, _CAN_FAIL):
    for _names, _tails in _table.items():
        rule(_names)(_of_matrices(_tails, _table is _CAN_FAIL))

_PSEUDO_INVERSE = Notation("... _ _, [...] -> ... _ _")
_RANK = Notation("... _ _, [...] -> ...")
# By the side on which the matrix stands. The term in the middle holds pivots or reflectors' scales.
_APPLIED = {
    True: Notation("... _ _, ... _?, ... _ n -> ... _ n"),
    False: Notation("... _ _, ... _?, ... m _ -> ... m _"),
}
_SOLVE_VECTORS = Notation("... _ _, ... _ -> ... _")
_HOUSEHOLDER = Notation("... _ _, ... _ -> ... _ _")
_UNPACK = Notation("... _ _, ... _ -> [... _ _]")
_POWERS = Notation("... n -> ... n _", whole="n")


@rule("linalg_pinv")
def pinv(input: Operand, *args: Any, **kwargs: Any) -> Rule:
    """`... _ _, ... -> ... _ _`, with a tolerance for each matrix"""
    return _PSEUDO_INVERSE.fit(input, [*args, *kwargs.values()], checked=[input], raises_on_gpu=True)


@rule("linalg_matrix_rank")
def matrix_rank(input: Operand, *args: Any, **kwargs: Any) -> Rule:
    """`... _ _, ... -> ...`, with a tolerance for each matrix"""
    return _RANK.fit(input, [*args, *kwargs.values()], checked=[input], raises_on_gpu=True)


@rule("linalg_solve")
def solve(A: Operand, B: Operand, *, left: bool = True) -> Rule:
    """`... _ _, ... _ n -> ... _ n`, or `... _ _, ... _ -> ... _`"""
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return _SOLVE_VECTORS.fit(A, B, checked=[A], raises_on_gpu=True)

    def local(shards: LocalShards) -> Callable[..., Any]:
        # Torch tells vectors from matrices by their sizes, and shards could happen to look like vectors.
        return lambda A, B, **options: shards.func(A, B.unsqueeze(0), **options)

    return _APPLIED[left].fit(
        A, None, B, checked=[A], raises_on_gpu=True, local=local if B.ndim == A.ndim - 1 else None
    )


@rule("linalg_solve_ex")
def solve_ex(A: Operand, B: Operand, *, left: bool = True, check_errors: bool = False) -> Rule:
    """as `linalg_solve`, with a code for each matrix"""
    found = solve(A, B, left=left)
    found.outputs = [*found.outputs, found.inputs[A][:-2]]
    return found


@rule("linalg_solve_triangular")
def solve_triangular(input: Operand, B: Operand, *, left: bool = True, **options: Any) -> Rule:
    """`... _ _, ... _ n -> ... _ n`"""
    return _APPLIED[left].fit(input, None, B)


@rule("cholesky_solve")
def cholesky_solve(input: Operand, input2: Operand, upper: bool = False) -> Rule:
    """`... _ n, ... _ _ -> ... _ n`"""
    return _APPLIED[True].fit(input2, None, input)


@rule("triangular_solve")
def triangular_solve(input: Operand, A: Operand, *args: Any, **kwargs: Any) -> Rule:
    """`... _ _, ... _ _ -> ... _ _, ... _ _`"""
    return Notation("... _ _, ... _ _ -> [... _ _]").fit(input, A)


@rule("linalg_lu_solve linalg_ldl_solve")
def solve_factored(LU: Operand, pivots: Operand, B: Operand, *, left: bool = True, **options: Any) -> Rule | None:
    """`... _ _, ... _, ... _ n -> ... _ n`"""
    return _APPLIED[left].fit(LU, pivots, B, checked=[pivots]) if pivots.shape == LU.shape[:-1] else None


@rule("lu_solve")
def lu_solve(input: Operand, LU_data: Operand, LU_pivots: Operand) -> Rule | None:
    """`... _ n, ... _ _, ... _ -> ... _ n`"""
    return solve_factored(LU_data, LU_pivots, input)


@rule("lu_unpack")
def lu_unpack(LU_data: Operand, LU_pivots: Operand, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    """`... _ _, ... _ -> ... _ _, ... _ _, ... _ _`"""
    fits = unpack_data and unpack_pivots and LU_data.shape[:-2] == LU_pivots.shape[:-1]
    return _UNPACK.fit(LU_data, LU_pivots, checked=[LU_pivots]) if fits else None


@rule("linalg_householder_product orgqr")
def householder_product(input: Operand, tau: Operand) -> Rule | None:
    """`... _ _, ... _ -> ... _ _`"""
    return _HOUSEHOLDER.fit(input, tau) if input.shape[:-2] == tau.shape[:-1] else None


@rule("ormqr")
def ormqr(input: Operand, input2: Operand, input3: Operand, left: bool = True, transpose: bool = False) -> Rule | None:
    """`... _ _, ... _, ... _ n -> ... _ n`"""
    fits = input.shape[:-2] == input2.shape[:-1] == input3.shape[:-2]
    return _APPLIED[left].fit(input, input2, input3) if fits else None


@rule("linalg_cross")
def cross(input: Operand, other: Operand, *, dim: int = -1) -> Rule | None:
    """`a k, a k -> a k`; whole k"""
    inputs, dims = broadcast(input.shape, other.shape)
    return Rule(dict(zip((input, other), inputs)), [dims], [input.dim(dim)]) if input.ndim == other.ndim else None


@rule("cross")
def old_cross(input: Operand, other: Operand, dim: int | None = None) -> Rule | None:
    """`a k, a k -> a k`; whole k, which must be named"""
    return None if dim is None else cross(input, other, dim=dim)


@rule("linalg_vander")
def vander(input: Operand, *, N: int | None = None) -> Rule:
    """`... n -> ... n _`; whole n"""
    return _POWERS.fit(input)


_DISTANCES = Notation("... p _, ... r _ -> ... p r")


@rule("cdist")
def cdist(input: Operand, other: Operand, p: float = 2, compute_mode: int | None = None) -> Rule:
    """`... p _, ... r _ -> ... p r`"""
    # Above 25 rows torch turns to a product, which rounds much more. The global sizes decide.
    mode = compute_mode or (1 if max(input.shape[-2], other.shape[-2]) > 25 else 2)
    return _DISTANCES.fit(input, other, local=lambda shards: lambda x1, x2, *_, **__: shards.func(x1, x2, p, mode))


@rule("cosine_similarity")
def between_vectors(input: Operand, other: Operand, dim: int = 1, eps: float = 1e-8, keepdim: bool = False) -> Rule:
    """`a _ c, a _ c -> a c`"""
    inputs, dims = broadcast(input.shape, other.shape)
    out = [None if label == dims[dim] else label for label in dims if keepdim or label != dims[dim]]
    return Rule(dict(zip((input, other), inputs, strict=True)), [out], orderly=True)


@rule("pairwise_distance")
def pairwise_distance(input: Operand, other: Operand, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Rule:
    """`... _, ... _ -> ...`"""
    return between_vectors(input, other, -1, eps, keepdim)
