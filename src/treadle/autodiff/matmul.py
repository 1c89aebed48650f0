"""The derivatives of a product of large matrices, which are products again."""

from __future__ import annotations

from collections.abc import Callable, Container

from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import Inst, Value
from treadle.ir.matmul import entries, factors, in_rows, multiply, transposed


def sweep_product(
    builder: Builder,
    inst: Inst,
    operands: Values,
    seeds: Values,
    adjoints: dict[Value, Value],
    active: Container[Value],
    add: Callable[[Value, Value], None],
) -> None:
    """Give each active operand of `inst` its share of the `seeds`. `operands` are their recomputed values."""
    a, b, _ = factors(inst.product, operands)
    left, right, addend = factors(inst.product, inst.operands)
    seed = in_rows(seeds, inst.product.columns)
    for targets, x, y in ((entries(left), seed, transposed(b)), (entries(right), transposed(a), seed)):
        if not any(target in active for target in targets):
            continue
        if len(set(targets)) == len(targets) and all(target in adjoints for target in targets):
            adjoints.update(zip(targets, multiply(builder, x, y, [adjoints[target] for target in targets])))
        else:
            for target, term in zip(targets, multiply(builder, x, y)):
                add(target, term)
    for target, term in zip(addend, seeds):
        add(target, term)


def product_tangents(builder: Builder, shape: ops.Product, operands: Values, tangents: Values) -> Values:
    """The tangents of the results, or none if they are all zero."""
    a, b, _ = factors(shape, operands)
    da, db, total = factors(shape, tangents)
    for tangent, x, y in ((da, da, b), (db, a, db)):
        if any(entry is not zero(entry.type) for entry in entries(tangent)):
            total = multiply(builder, x, y, total)
    return total
