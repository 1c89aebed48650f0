"""What a program does with the factors of its decompositions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations

from treadle.autodiff.forward import tangent_flow
from treadle.autodiff.spectral.evaluation import PASSING
from treadle.autodiff.spectral.neighbours import Usage, pair_bit
from treadle.autodiff.spectral.rules import Factors
from treadle.ir import ops
from treadle.ir.calls import called
from treadle.ir.core import Block, Inst, Value
from treadle.ir.matmul import entries
from treadle.passes.flow import Carrier, count_uses, links, reachable, storage_of

_POLES = {ops.DIV: 1, ops.SQRT: 0, ops.CBRT: 0, ops.LOG: 0, ops.LOG2: 0, ops.LOG10: 0, ops.POW: 0}
"""The operand at whose zero each op is singular."""
_KEEPS_ZERO = (ops.MUL, ops.DIV, ops.NEG, ops.ABS, *PASSING, ops.SELECT, ops.MIN, ops.COPYSIGN, ops.POW)
_LINEAR = {ops.ADD, ops.SUB, ops.NEG, *PASSING, ops.SELECT, ops.LOOP, ops.FACTORS, *ops.MEMORY}
_KINKS = (ops.MIN, ops.MAX, ops.ABS, ops.COPYSIGN, ops.LT, ops.LE)
_HOMOGENEOUS = {*_KEEPS_ZERO, *_KINKS, *ops.MEMORY, *_POLES, ops.EQ, ops.NE, *ops.OUTPUT}
_SMALL = 1e-2
_LARGEST_POWER = 64


def is_unsplit(inst: Inst) -> bool:
    return inst.op is ops.FACTORS and not inst.decomposition.is_split


class Uses:
    def __init__(self, block: Block) -> None:
        self.counts = count_uses(block)
        self.factors = {inst: Factors(inst.decomposition, inst.results) for inst in block.walk() if is_unsplit(inst)}
        results = {result for inst in self.factors for result in inst.results}
        flow = tangent_flow(Block((), list(_with_rules(block))), "f")
        edges = {source: [y for y in targets if y not in results] for source, targets in flow.items()}
        vectors: list[list[Carrier]] = [[], [], []]
        values: list[list[Carrier]] = [[], [], []]
        for factors in self.factors.values():
            for k, value in enumerate(factors.values):
                vectors[k] += [row[k] for row in (*factors.left, *factors.right)]
                values[k].append(value)
        self.from_vectors = [reachable(column, edges) for column in vectors]
        """For each column, what depends on it."""
        self.from_values = [reachable(column, edges) for column in values]
        self.turning = set[Carrier]().union(*self.from_vectors)
        self.dependent = self.turning.union(*self.from_values)
        self.epsilon = max(value.type.epsilon for value in self.dependent)
        self.instructions = _instructions(block)
        products = (inst for inst in self.instructions if not _is_linear(inst, self.turning))
        self.nonlinear = reachable((result for inst in products for result in inst.results), edges)
        sources: dict[Carrier, list[Carrier]] = defaultdict(list)
        for source, targets in edges.items():
            for target in targets:
                sources[target].append(source)
        curved = (inst for inst in self.instructions if not _is_linear(inst, self.dependent))
        feeding = reachable((operand for inst in curved for operand in inst.operands), sources)
        self.finished = self.nonlinear.intersection(*self.from_vectors) - feeding
        """What is made of all the vectors, and from there on only scaled and added. It needs neighbours no further."""
        self.partners = self._partners(edges)
        self.scalings = _scalings(block)
        self.read_back = _read_back(block)

    def _partners(self, edges: Mapping[Carrier, list[Carrier]]) -> list[Value]:
        """The floats with derivatives of their own that meet vectors, as `A` does in `A * eig3(transpose(A) * A)[0]`.

        They may be tied to the matrix, and yet cannot move with it. The values of another decomposition are such too.
        """
        loads = (inst for inst in self.instructions if inst.op in ops.MEMORY or inst.op is ops.FACTORS)
        varied = reachable((result for inst in loads for result in inst.results if result.type.kind == "f"), edges)
        varied -= self.turning.union(*(inst.operands for inst in self.factors))
        # Values whose own vectors are unused do not move at first order, wherever they meet those that do.
        still = reachable((y for inst in self.factors if not self.has_vectors(inst) for y in inst.results), edges)
        partners = []
        for source, factors in self.factors.items():
            own = reachable(source.results, edges) if self.has_vectors(source) else set()
            linear = reachable(entries([*factors.left, *factors.right]), edges) - self.nonlinear
            for meeting, foreign in ((linear, varied - own), (own, (varied & still) - own)):
                users = (inst for inst in self.instructions if not meeting.isdisjoint(inst.operands))
                partners += [x for inst in users if inst.op not in ops.MEMORY for x in inst.operands if x in foreign]
        return list(dict.fromkeys(partners))

    def has_vectors(self, inst: Inst) -> bool:
        factors = self.factors[inst]
        return any(self.counts[entry] for entry in entries([*factors.left, *factors.right]))

    def usage(self, inst: Inst) -> Usage:
        values = self.factors[inst].values
        scaled = reachable(values, self.scalings)
        users = [user for user in self.instructions if not scaled.isdisjoint(user.operands)]
        # A product with a vector, or a sum of those, only puts the matrix together again.
        scalars = [user for user in users if self.turning.isdisjoint(user.operands)]
        # Singular vectors have a pole themselves, which only their values can cancel.
        is_bare = not (inst.decomposition.is_symmetric or any(self.counts[value] for value in values))
        return Usage(
            has_pole=is_bare or any(_has_pole(user, scaled) for user in users),
            has_kink=any(user.op in _KINKS for user in users),
            has_unit=any(user.op not in _HOMOGENEOUS for user in scalars),
            has_partners=bool(self.partners),
        )

    def parted(self, value: Value, counts_values: bool) -> int:
        """The mask of the pairs of columns at whose meeting a float is plainly not smooth.

        One that is linear in a vector turns with it. One that depends on just one of two columns has a kink.
        """
        turns = [value in column and value not in self.nonlinear for column in self.from_vectors]
        used = [value in a or value in b for a, b in zip(self.from_vectors, self.from_values)]
        pairs = combinations(range(len(used)), 2)
        return sum(pair_bit(i, j) for i, j in pairs if turns[i] or turns[j] or (counts_values and used[i] != used[j]))


def _with_rules(block: Block) -> list[Inst]:
    """The instructions of a block, and those of the custom rules in it."""
    customs = (inst for inst in block.walk() if inst.op is ops.CUSTOM)
    return [*block.body, *(inner for inst in customs for rule in inst.blocks[1:] for inner in rule.body)]


def _scalings(block: Block) -> dict[Value, list[Value]]:
    """From each float, to those that are near zero whenever it is."""
    edges: dict[Value, list[Value]] = defaultdict(list)
    for inst in _instructions(block):
        op = inst.op
        pairs = list(links(inst))
        if op is ops.CALL:
            pairs = [*zip(inst.operands, inst.function.params), *zip(inst.function.yields, inst.results)]
        elif op in _KEEPS_ZERO or (op in (ops.ADD, ops.MAX) and any(map(_is_small, inst.operands))):
            pairs = [(operand, inst.results[0]) for operand in inst.operands]
        for source, target in pairs:
            edges[source].append(target)
    return edges


def _instructions(block: Block) -> list[Inst]:
    return [inst for function in (block, *called(block)) for inst in function.walk()]


def _is_linear(inst: Inst, variables: set[Carrier]) -> bool:
    if inst.op in (ops.MUL, ops.FMA):
        return not variables.issuperset(inst.operands[:2])
    return inst.op in _LINEAR or variables.isdisjoint(inst.operands)


def _has_pole(inst: Inst, scaled: set[Value]) -> bool:
    is_polynomial = inst.op is ops.POW and inst.operands[1].constant in range(_LARGEST_POWER)
    return inst.op in _POLES and inst.operands[_POLES[inst.op]] in scaled and not is_polynomial


def _is_small(value: Value) -> bool:
    return value.constant is not None and abs(value.constant) < _SMALL


def _read_back(block: Block) -> set[Inst]:
    """The writes whose values the thread itself may read."""
    found = set()
    read = set()
    for inst in reversed(list(block.walk())):
        if inst.op in ops.MEMORY:
            data = inst.operands[0]
            if data in read or data.made_by(ops.BUFFER) or storage_of(inst):
                found.add(inst)
            if inst.results:
                read.add(data)
        elif inst.op is ops.SAVE:
            found.add(inst)
    return found
