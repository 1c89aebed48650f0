"""What the operators mean. `a * b` in a kernel, or on values in Python, is `mul(a, b)`."""

from typing import Any

from treadle.ir import ops
from treadle.library.annotations import AnyMatrix, AnyVector, C, Numbers, Scaled
from treadle.library.definitions import helper
from treadle.library.intrinsics import (
    components,
    is_float,
    matrix_type,
    primitive,
    product_in_loops,
    refuse,
    require,
    vector_type,
)
from treadle.types.functions import builtin
from treadle.types.generics import Float, Int, Scalar
from treadle.types.scalars import UNSIGNED, int32, uint32, uint64

MAX_UNROLLED_PRODUCT = 256
"""Multiplications. A product of spatial matrices, which has 216, runs faster in registers."""


@builtin
def add(a: Numbers, b: Numbers) -> Numbers:
    """Return ``a + b``."""
    return primitive(ops.ADD, a, b)


@builtin
def sub(a: Numbers, b: Numbers) -> Numbers:
    """Return ``a - b``."""
    return primitive(ops.SUB, a, b)


@builtin
def neg(x: Numbers) -> Numbers:
    """Return ``-x``."""
    return primitive(ops.NEG, x)


@builtin
def pos(x: Numbers) -> Numbers:
    """Return ``x``."""
    return x


@builtin
def mul(a: Scalar, b: Scalar) -> Scalar:
    """Return ``a * b``: a scaling, or the product of matrices, quaternions or transforms."""
    return primitive(ops.MUL, a, b)


@builtin
def mul(a: Scaled, b: Scalar) -> Scaled:
    return primitive(ops.MUL, a, b)


@builtin
def mul(a: Scalar, b: Scaled) -> Scaled:
    return primitive(ops.MUL, a, b)


@builtin
def mul(a: AnyMatrix, b: AnyVector) -> AnyVector:
    return matmul(a, b)


@builtin
def mul(a: AnyVector, b: AnyMatrix) -> AnyVector:
    return matmul(a, b)


@builtin
def mul(a: AnyMatrix, b: AnyMatrix) -> AnyMatrix:
    return matmul(a, b)


@builtin
def matmul(a: AnyMatrix, b: AnyVector) -> AnyVector:
    """Return ``a @ b``. A vector is a column on the right, and a row on the left."""
    if a.shape[1] != len(b):
        refuse("cannot multiply {} by {}", a, b)
    return vector_type(len(a), a.dtype)([sum(primitive(ops.MUL, row, b)) for row in a])


@builtin
def matmul(a: AnyVector, b: AnyMatrix) -> AnyVector:
    if len(a) != len(b):
        refuse("cannot multiply {} by {}", a, b)
    return vector_type(b.shape[1], a.dtype)([sum(primitive(ops.MUL, a, b[:, j])) for j in range(b.shape[1])])


@builtin
def matmul(a: AnyMatrix, b: AnyMatrix) -> AnyMatrix:
    if a.shape[1] != len(b):
        refuse("cannot multiply {} by {}", a, b)
    if len(a) * len(b) * b.shape[1] > MAX_UNROLLED_PRODUCT and len(a) > 1 and b.shape[1] > 1:
        return product_in_loops(a, b)
    return matrix_type((len(a), b.shape[1]), a.dtype)([components(matmul(row, b)) for row in a])


@builtin
def div(a: Scalar, b: Scalar) -> Scalar:
    """Return ``a / b``. Integers divide toward zero, and raise ZeroDivisionError for a divisor of 0."""
    return primitive(ops.DIV, a, divisor(b))


@builtin
def div(a: Scaled, b: Scalar) -> Scaled:
    return primitive(ops.DIV, a, divisor(b))


@builtin
def div(a: Scalar, b: Scaled) -> Scaled:
    return primitive(ops.DIV, a, divisor(b))


@builtin
def div_approx(a: Any, b: Any) -> Any:
    """Return ``a / b``. The name allows a less exact method, but none is used."""
    return div(a, b)


@helper
def divisor(b: Numbers) -> Numbers:
    """Return ``b``, having checked that it holds no integer zero."""
    if is_float(b):
        return b
    return type(b)(*[require(x != 0, x, ZeroDivisionError, "integer division by zero") for x in components(b)])


@builtin
def mod(a: Numbers, b: Numbers) -> Numbers:
    """Return ``a % b``, which has the sign of ``a``, as in C."""
    return primitive(ops.REM, a, divisor(b))


@builtin
def floordiv(a: Int, b: Int) -> Int:
    """Return ``a // b``: the quotient, rounded down."""
    rest = a % b
    return a / b - type(a)(primitive(ops.SELECT, b < 0, -rest, rest) < 0)


@builtin
def floordiv(a: Float, b: Float) -> Float:
    return primitive(ops.FLOOR, a / b)


@builtin
def bit_and(a: Numbers, b: Numbers) -> Numbers:
    """Return ``a & b``."""
    return primitive(ops.AND, a, b)


@builtin
def bit_or(a: Numbers, b: Numbers) -> Numbers:
    """Return ``a | b``."""
    return primitive(ops.OR, a, b)


@builtin
def bit_xor(a: Numbers, b: Numbers) -> Numbers:
    """Return ``a ^ b``."""
    return primitive(ops.XOR, a, b)


@builtin
def invert(a: Numbers) -> Numbers:
    """Return ``~a``."""
    return primitive(ops.NOT, a)


@builtin
def unot(a: Any) -> bool:
    """Return ``not a``."""
    return not a


@builtin
def bit_count(x: Int) -> int32:
    """Return the number of bits that are set. Those of a negative number are its two's complement."""
    word = uint64 if type(x).bits == 64 else uint32
    bits = word(UNSIGNED[type(x).bits](x))
    ones = ~word(0)
    # Add up neighbouring bits, then pairs, then nibbles; the product gathers the sum of the bytes in the top one.
    bits -= (bits >> 1) & (ones / 3)
    bits = (bits & (ones / 5)) + ((bits >> 2) & (ones / 5))
    bits = (bits + (bits >> 4)) & (ones / 17)
    return int32((bits * (ones / 255)) >> word(word.bits - 8))


@builtin
def lshift(a: Int, b: Int) -> Int:
    """Return ``a << b``. A count that is negative, or past the width of the type, gives 0."""
    bits = type(a)(type(a).bits)
    return primitive(ops.SELECT, b >= 0 and b < bits, primitive(ops.SHL, a, b & (bits - 1)), 0)


@builtin
def lshift(a: C, b: C) -> C:
    return type(a)([x << y for x, y in zip(components(a), components(b))])


@builtin
def rshift(a: Int, b: Int) -> Int:
    """Return ``a >> b``, keeping the sign. A count that is negative, or past the width, shifts every bit out."""
    last = type(a)(type(a).bits - 1)
    within = b >= 0 and b <= last
    return primitive(ops.SHR, primitive(ops.SHR, a, primitive(ops.SELECT, within, b, last)), type(a)(not within))


@builtin
def rshift(a: C, b: C) -> C:
    return type(a)([x >> y for x, y in zip(components(a), components(b))])
