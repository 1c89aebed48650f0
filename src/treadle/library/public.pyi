# Written by scripts/describe_builtins.py. Change the definitions, and run it again.

import builtins as _python
from typing import Any, TypeAlias, overload

import numpy as np

from treadle.types import named
from treadle.types.composites import Composite, Matrix, Quaternion, Transform, Vector
from treadle.types.scalars import ScalarValue

_Scalar: TypeAlias = float | ScalarValue | np.generic

from treadle.library.constructors import transform_expand as transform_expand
def abs(x: _Scalar | Composite) -> Any:
    """Return the magnitude of ``x``, or of each component. Its derivative at 0 is 1."""
def acos(x: _Scalar) -> Any:
    """Return the arccosine of ``x``, which is first clamped to [-1, 1]."""
def add(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return ``a + b``."""
def argmax(a: Vector) -> Any:
    """Return the first index of the greatest component. NaNs are passed over, and a vector of them gives 0."""
def argmin(a: Vector) -> Any:
    """Return the first index of the least component. NaNs are passed over, and a vector of them gives 0."""
def asin(x: _Scalar) -> Any:
    """Return the arcsine of ``x``, which is first clamped to [-1, 1]."""
def atan(x: _Scalar) -> Any:
    """Return the arctangent of ``x``."""
def atan2(y: _Scalar, x: _Scalar) -> Any:
    """Return the angle of the point ``(x, y)``, between -pi and pi."""
def atomic_add(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Add a value to an element: ``atomic_add(a, i, j, value)``."""
def atomic_and(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Clear in an element the bits that are clear in a value."""
def atomic_cas(arr: Any, *indices_compare_and_value: Any, **named: Any) -> Any:
    """Replace a scalar element by a value if it has the bits of another: ``atomic_cas(a, i, compare, value)``."""
def atomic_exch(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Replace an element by a value."""
def atomic_max(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Raise an element to a value. Of threads that tie, the first receives the gradient."""
def atomic_min(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Lower an element to a value. Of threads that tie, the first receives the gradient."""
def atomic_or(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Set in an element the bits that are set in a value."""
def atomic_sub(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Subtract a value from an element."""
def atomic_xor(arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Flip in an element the bits that are set in a value."""
def bit_and(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return ``a & b``."""
def bit_count(x: _Scalar) -> int:
    """Return the number of bits that are set. Those of a negative number are its two's complement."""
def bit_or(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return ``a | b``."""
def bit_xor(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return ``a ^ b``."""
def breakpoint() -> None:
    """Stop this thread in Python's debugger, as Python's own `breakpoint` does. It needs ``config.interpret``."""
def cast(a: Any, dtype: Any) -> Any:
    """Return the bytes of a value as a value of another type of the same size."""
def cbrt(x: _Scalar) -> Any:
    """Return the cube root of ``x``."""
def ceil(x: _Scalar) -> Any:
    """Return the least whole number that is not below ``x``."""
def clamp(x: _Scalar, low: _Scalar, high: _Scalar) -> Any:
    """Limit ``x`` to the range from ``low`` to ``high``. On a bound, the gradient goes to ``x``."""
def copysign(x: _Scalar, y: _Scalar) -> Any:
    """Return the magnitude of ``x`` with the sign of ``y``."""
def cos(x: _Scalar) -> Any:
    """Return the cosine of ``x``, in radians."""
def cosh(x: _Scalar) -> Any:
    """Return the hyperbolic cosine of ``x``."""
def cross(a: Vector, b: Vector) -> Any:
    """Return the cross product."""
@overload
def curlnoise(state: _Scalar, xy: Vector, octaves: _Scalar = 1, lacunarity: _Scalar = 2.0, gain: _Scalar = 0.5) -> named.vec2f:
    """Return a smooth random vector field without divergence. A fourth coordinate is time.

    Each of the ``octaves`` has ``lacunarity`` times the frequency of the one before, and ``gain`` times its amplitude."""
@overload
def curlnoise(state: _Scalar, xyz: Vector, octaves: _Scalar = 1, lacunarity: _Scalar = 2.0, gain: _Scalar = 0.5) -> named.vec3f: ...
@overload
def curlnoise(state: _Scalar, xyzt: Vector, octaves: _Scalar = 1, lacunarity: _Scalar = 2.0, gain: _Scalar = 0.5) -> named.vec3f: ...
def cw_div(a: Composite, b: Composite) -> Any:
    """Divide component by component."""
def cw_mul(a: Composite, b: Composite) -> Any:
    """Multiply component by component."""
def ddot(a: Matrix, b: Matrix) -> Any:
    """Return the sum of the products of two matrices' corresponding entries."""
def degrees(x: _Scalar) -> Any:
    """Convert radians to degrees."""
def determinant(a: Matrix) -> Any:
    """Return the determinant of a square matrix. One of integers may have up to four rows."""
def diag(vec: Vector) -> Any:
    """Return the matrix with ``vec`` on its diagonal and zeros elsewhere."""
@overload
def div(a: _Scalar, b: _Scalar) -> Any:
    """Return ``a / b``. Integers divide toward zero, and raise ZeroDivisionError for a divisor of 0."""
@overload
def div(a: Vector | Matrix | Quaternion | Transform, b: _Scalar) -> Any: ...
@overload
def div(a: _Scalar, b: Vector | Matrix | Quaternion | Transform) -> Any: ...
def div_approx(a: Any, b: Any) -> Any:
    """Return ``a / b``. The name allows a less exact method, but none is used."""
def dot(a: Vector | Quaternion, b: Vector | Quaternion) -> Any:
    """Return the inner product of two vectors or two quaternions."""
@overload
def eig3(A: Matrix) -> tuple[Any, Any]:
    """Return ``Q, d`` such that a symmetric ``A = Q * diag(d) * transpose(Q)``, or store them in those arguments.

    ``Q`` is a rotation, and the eigenvalues are in decreasing order. Of any other matrix the symmetric part is
    decomposed. Gradients at repeated values are as for `svd3`."""
@overload
def eig3(A: Matrix, Q: Matrix, d: Vector) -> None: ...
def erf(x: _Scalar) -> Any:
    """Return the error function of ``x``."""
def erfc(x: _Scalar) -> Any:
    """Return ``1 - erf(x)``, without its loss of digits."""
def erfcinv(x: _Scalar) -> Any:
    """Return the inverse of `erfc`: infinite at 0 and 2, and NaN beyond."""
def erfinv(x: _Scalar) -> Any:
    """Return the inverse of `erf`: infinite at -1 and 1, and NaN beyond."""
def exp(x: _Scalar) -> Any:
    """Return e to the power ``x``."""
def expect_eq(a: Any, b: Any) -> None:
    """Print an error unless two values are equal."""
def expect_near(a: Any, b: Any, tolerance: Any = 1e-06) -> None:
    """Print an error if any component of two values differs by more than `tolerance`, or is a NaN."""
def expect_neq(a: Any, b: Any) -> None:
    """Print an error if two values are equal."""
def floor(x: _Scalar) -> Any:
    """Return the greatest whole number that is not above ``x``."""
def floordiv(a: _Scalar, b: _Scalar) -> Any:
    """Return ``a // b``: the quotient, rounded down."""
def frac(x: _Scalar) -> Any:
    """Return the fraction of ``x``, which has its sign."""
def get_diag(mat: Matrix) -> Any:
    """Return the diagonal of a square matrix."""
def grad(function: Any) -> Any:
    """Return a function that gives the gradient of a scalar `function` with respect to each argument."""
def identity(n: Any, dtype: Any = ...) -> Any:
    """Return the identity matrix with ``n`` rows."""
def inverse(a: Matrix) -> Any:
    """Return the inverse of a square matrix, or zeros if that is exactly singular. Past four rows it pivots."""
def inverse_approx(a: Matrix) -> Any:
    """Return `inverse`. The name allows a less exact method, but none is used."""
def invert(a: _Scalar | Composite) -> Any:
    """Return ``~a``."""
def isfinite(a: _Scalar | Composite) -> _python.bool:
    """Whether ``a`` is neither NaN nor infinite, in any component."""
def isinf(a: _Scalar | Composite) -> _python.bool:
    """Whether ``a``, or any component of it, is infinite."""
def isnan(a: _Scalar | Composite) -> _python.bool:
    """Whether ``a``, or any component of it, is NaN."""
def len(a: Any) -> Any:
    """Return the number of components of a vector, of rows of a matrix or an array, or of items of a tuple."""
def length(a: Vector | Quaternion) -> Any:
    """Return the Euclidean length. Its gradient at zero is zero."""
def length_sq(a: Vector | Quaternion) -> Any:
    """Return the square of the Euclidean length."""
@overload
def lerp(a: _Scalar, b: _Scalar, t: _Scalar) -> Any:
    """Return ``a`` at ``t = 0``, ``b`` at ``t = 1``, and the line through them elsewhere."""
@overload
def lerp(a: Vector | Matrix | Quaternion | Transform, b: Vector | Matrix | Quaternion | Transform, t: _Scalar) -> Any: ...
def log(x: _Scalar) -> Any:
    """Return the natural logarithm of ``x``."""
def log10(x: _Scalar) -> Any:
    """Return the logarithm of ``x`` to base 10."""
def log2(x: _Scalar) -> Any:
    """Return the logarithm of ``x`` to base 2."""
@overload
def lower_bound(arr: Any, value: _Scalar) -> int:
    """Return the first index at which a sorted array is not below ``value``, or its last index if there is none.

    With ``arr_begin`` and ``arr_end``, only the indices from the one up to but not including the other are searched."""
@overload
def lower_bound(arr: Any, arr_begin: _Scalar, arr_end: _Scalar, value: _Scalar) -> int: ...
@overload
def lshift(a: _Scalar, b: _Scalar) -> Any:
    """Return ``a << b``. A count that is negative, or past the width of the type, gives 0."""
@overload
def lshift(a: Composite, b: Composite) -> Any: ...
def matrix(*args: Any, shape: Any = None, dtype: Any = None) -> Any:
    """Make a matrix from its entries, row by row, from one number for all of them, or of zeros."""
def matrix_from_cols(*columns: Any) -> Any:
    """Return the matrix with these vectors as its columns."""
def matrix_from_rows(*rows: Any) -> Any:
    """Return the matrix with these vectors as its rows."""
@overload
def max(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return the greater of two values, by component, or the greatest component of one. A tie goes to ``b``."""
@overload
def max(a: Vector) -> Any: ...
@overload
def min(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return the lesser of two values, by component, or the least component of one. A tie goes to ``b``."""
@overload
def min(a: Vector) -> Any: ...
def mod(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return ``a % b``, which has the sign of ``a``, as in C."""
@overload
def mul(a: _Scalar, b: _Scalar) -> Any:
    """Return ``a * b``: a scaling, or the product of matrices, quaternions or transforms."""
@overload
def mul(a: Vector | Matrix | Quaternion | Transform, b: _Scalar) -> Any: ...
@overload
def mul(a: _Scalar, b: Vector | Matrix | Quaternion | Transform) -> Any: ...
@overload
def mul(a: Matrix, b: Vector) -> Any: ...
@overload
def mul(a: Vector, b: Matrix) -> Any: ...
@overload
def mul(a: Matrix, b: Matrix) -> Any: ...
@overload
def mul(a: Quaternion, b: Quaternion) -> Any: ...
@overload
def mul(a: Transform, b: Transform) -> Any: ...
def neg(x: _Scalar | Composite) -> Any:
    """Return ``-x``."""
@overload
def noise(state: _Scalar, x: _Scalar) -> float:
    """Return smooth noise around 0, with features a unit wide. ``state`` picks the field, and is not advanced."""
@overload
def noise(state: _Scalar, xy: Vector) -> float: ...
@overload
def noise(state: _Scalar, xyz: Vector) -> float: ...
@overload
def noise(state: _Scalar, xyzt: Vector) -> float: ...
def nonzero(x: _Scalar) -> Any:
    """Return 0 if ``x`` is zero, and 1 otherwise."""
def norm_huber(v: Vector, delta: _Scalar = 1.0) -> Any:
    """Return half the squared length up to a length of ``delta``, and beyond it the line that continues smoothly."""
def norm_l1(v: Vector) -> Any:
    """Return the sum of the magnitudes of the components."""
def norm_l2(v: Vector) -> Any:
    """Return the Euclidean length, as `length` does."""
def norm_pseudo_huber(v: Vector, delta: _Scalar = 1.0) -> Any:
    """Return ``delta * sqrt(1 + length_sq(v) / delta ** 2)``, a length that is smooth at zero."""
@overload
def normalize(a: Vector) -> Any:
    """Scale to unit length. A zero vector gives zero, a zero quaternion the identity, each with a zero gradient."""
@overload
def normalize(a: Quaternion) -> Any: ...
def outer(a: Vector, b: Vector) -> Any:
    """Return the matrix whose entry ``[i, j]`` is ``a[i] * b[j]``."""
@overload
def pnoise(state: _Scalar, x: _Scalar, px: _Scalar) -> float:
    """Return `noise` that repeats along each axis, with periods that must be positive."""
@overload
def pnoise(state: _Scalar, xy: Vector, px: _Scalar, py: _Scalar) -> float: ...
@overload
def pnoise(state: _Scalar, xyz: Vector, px: _Scalar, py: _Scalar, pz: _Scalar) -> float: ...
@overload
def pnoise(state: _Scalar, xyzt: Vector, px: _Scalar, py: _Scalar, pz: _Scalar, pt: _Scalar) -> float: ...
def poisson(state: _Scalar, lam: _Scalar) -> Any:
    """Draw a count from the Poisson distribution with the mean ``lam``, which gives 0 if it is not positive."""
def pos(x: _Scalar | Composite) -> Any:
    """Return ``x``."""
def pow(x: _Scalar, y: _Scalar) -> Any:
    """Return ``x ** y``."""
def print(*values: Any) -> None:
    """Print values and strings, with spaces between them, and end the line."""
def printf(fmt: Any, *args: Any) -> None:
    """Print numbers and strings by a C format, which is checked against them when the kernel is compiled."""
@overload
def qr3(A: Matrix) -> tuple[Any, Any]:
    """Return a rotation ``Q`` and an upper triangular ``R`` such that ``A = Q * R``, or store them in those arguments.

    Only the last entry of the diagonal of ``R`` can be negative. The factors have a derivative wherever the first two
    columns of ``A`` are independent."""
@overload
def qr3(A: Matrix, Q: Matrix, R: Matrix) -> None: ...
def quat_between_vectors(a: Vector, b: Vector) -> Any:
    """Return the least rotation that turns the direction of ``a`` into that of ``b``.

    For opposite directions this is a half turn about some perpendicular axis."""
def quat_from_axis_angle(axis: Vector, angle: _Scalar) -> Any:
    """Return the rotation by ``angle`` radians about a unit ``axis``."""
def quat_from_euler(e: Vector, i: _Scalar, j: _Scalar, k: _Scalar) -> Any:
    """Return the rotation about the fixed axis ``i`` by ``e[i]``, then about ``j`` by ``e[j]``, then likewise ``k``."""
def quat_from_matrix(mat: Matrix) -> Any:
    """Return the unit quaternion of a rotation matrix, or of the upper left block of a 4x4 matrix."""
def quat_from_rotation_vector(vec: Vector) -> Any:
    """Return the rotation about ``vec`` by its length, in radians. It is smooth at zero."""
def quat_identity(dtype: Any = None) -> Any:
    """Return the quaternion that leaves every vector as it is, in float32 unless ``dtype`` is another float type."""
def quat_inverse(quat: Quaternion) -> Any:
    """Return the conjugate, which is the inverse of a unit quaternion."""
def quat_rotate(quat: Quaternion, vec: Vector) -> Any:
    """Rotate a vector by a unit quaternion."""
def quat_rotate_inv(quat: Quaternion, vec: Vector) -> Any:
    """Rotate a vector by the inverse of a unit quaternion."""
def quat_rpy(roll: _Scalar, pitch: _Scalar, yaw: _Scalar) -> Any:
    """Return the rotation about x by ``roll``, then about y by ``pitch``, then about z by ``yaw``."""
def quat_slerp(a: Quaternion, b: Quaternion, t: _Scalar) -> Any:
    """Turn from the unit quaternion ``a`` at ``t = 0`` to ``b`` at ``t = 1``, at constant speed and the shorter way."""
@overload
def quat_to_axis_angle(quat: Quaternion) -> tuple[Any, Any]:
    """Return a unit axis and an angle from 0 to pi, or store them in those arguments.

    No rotation at all has the axis zero. Neither result has a derivative there, and both gradients are zero."""
@overload
def quat_to_axis_angle(quat: Quaternion, axis: Vector, angle: _Scalar) -> None: ...
def quat_to_euler(q: Quaternion, i: _Scalar, j: _Scalar, k: _Scalar) -> Any:
    """Return the angles about the fixed axes ``i``, ``j`` and ``k``, each at the index of its axis.

    If ``k`` is ``i``, the last angle is at the index that remains. In gimbal lock the first angle is 0."""
def quat_to_matrix(quat: Quaternion) -> Any:
    """Return the matrix that rotates as a unit quaternion does."""
def quat_to_rotation_vector(quat: Quaternion) -> Any:
    """Return the axis of a rotation times its angle, from 0 to pi. It is smooth at no rotation."""
def quat_to_rpy(q: Quaternion) -> Any:
    """Return the roll, pitch and yaw of a unit quaternion. Near a pitch of a right angle, prefer `quat_to_euler`."""
def quat_twist(axis: Vector, q: Quaternion) -> Any:
    """Return the part of a rotation that turns about a unit ``axis``. What remains turns about a perpendicular one."""
def quat_twist_angle(axis: Vector, q: Quaternion) -> Any:
    """Return the size of the angle of `quat_twist`, from 0 to two pi."""
def quat_twist_angle_signed(axis: Vector, q: Quaternion) -> Any:
    """Return the angle of `quat_twist`, which is positive for a right-handed turn about ``axis``."""
def quaternion(*args: Any, dtype: Any = None, **parts: Any) -> Any:
    """Make a quaternion from `x, y, z, w`, from its parts `ijk, real`, from another `quat`, or of zeros."""
def radians(x: _Scalar) -> Any:
    """Convert degrees to radians."""
@overload
def rand_init(seed: _Scalar) -> Any:
    """Return the state of a random generator. Give each thread its own ``offset``, such as `tid()`.

    In a kernel each draw advances the variable that holds the state. A function that is passed the state advances its
    own copy, and a call from Python advances nothing."""
@overload
def rand_init(seed: _Scalar, offset: _Scalar) -> Any: ...
@overload
def randf(state: _Scalar) -> float:
    """Draw a float uniformly from [0, 1), or from ``low`` to ``high``. The bounds receive gradients."""
@overload
def randf(state: _Scalar, low: _Scalar, high: _Scalar) -> float: ...
@overload
def randi(state: _Scalar) -> int:
    """Draw any integer, or one from ``low`` up to but not including ``high``."""
@overload
def randi(state: _Scalar, low: _Scalar, high: _Scalar) -> int: ...
def randn(state: _Scalar) -> float:
    """Draw a float from the normal distribution with mean 0 and variance 1."""
@overload
def randu(state: _Scalar) -> Any:
    """Draw any unsigned integer, or one from ``low`` up to but not including ``high``."""
@overload
def randu(state: _Scalar, low: _Scalar, high: _Scalar) -> Any: ...
def rint(x: _Scalar) -> Any:
    """Return the whole number nearest to ``x``; halves go to the even one."""
def round(x: _Scalar) -> Any:
    """Return the whole number nearest to ``x``; halves go away from zero."""
@overload
def rshift(a: _Scalar, b: _Scalar) -> Any:
    """Return ``a >> b``, keeping the sign. A count that is negative, or past the width, shifts every bit out."""
@overload
def rshift(a: Composite, b: Composite) -> Any: ...
def sample_cdf(state: _Scalar, cdf: Any) -> int:
    """Draw an index, given the running sums of the indices' probabilities, which end at 1."""
def sample_triangle(state: _Scalar) -> named.vec2f:
    """Draw a point of a triangle uniformly, and return its first two barycentric coordinates."""
def sample_unit_cube(state: _Scalar) -> named.vec3f:
    """Draw a point uniformly, with each coordinate in [-0.5, 0.5)."""
def sample_unit_disk(state: _Scalar) -> named.vec2f:
    """Draw a point within the unit circle uniformly."""
def sample_unit_hemisphere(state: _Scalar) -> named.vec3f:
    """Draw a point within the half of the unit sphere with ``z >= 0`` uniformly."""
def sample_unit_hemisphere_surface(state: _Scalar) -> named.vec3f:
    """Draw a point on the half of the unit sphere with ``z >= 0`` uniformly."""
def sample_unit_ring(state: _Scalar) -> named.vec2f:
    """Draw a point on the unit circle uniformly."""
def sample_unit_sphere(state: _Scalar) -> named.vec3f:
    """Draw a point within the unit sphere uniformly."""
def sample_unit_sphere_surface(state: _Scalar) -> named.vec3f:
    """Draw a point on the unit sphere uniformly."""
def sample_unit_square(state: _Scalar) -> named.vec2f:
    """Draw a point uniformly, with each coordinate in [-0.5, 0.5)."""
def sign(x: _Scalar | Composite) -> Any:
    """Return -1 where ``x`` is negative, and 1 elsewhere."""
def sin(x: _Scalar) -> Any:
    """Return the sine of ``x``, in radians."""
def sinh(x: _Scalar) -> Any:
    """Return the hyperbolic sine of ``x``."""
def skew(vec: Vector) -> Any:
    """Return the matrix that maps ``v`` to ``cross(vec, v)``."""
def smooth_normalize(v: Vector, delta: _Scalar = 1.0) -> Any:
    """Divide by `norm_pseudo_huber`: a long vector comes close to unit length, and a short one stays short."""
def smoothstep(a: _Scalar, b: _Scalar, x: _Scalar) -> Any:
    """Rise smoothly from 0 at ``x = a`` to 1 at ``x = b``."""
def spatial_adjoint(r: Matrix, s: Matrix) -> Any:
    """Return the block matrix ``[[r, 0], [s, r]]``."""
def spatial_bottom(svec: Vector) -> Any:
    """Return the last three components: the linear part."""
def spatial_cross(a: Vector, b: Vector) -> Any:
    """Return the rate at which the twist ``b`` changes when it is carried along by the twist ``a``."""
def spatial_cross_dual(a: Vector, b: Vector) -> Any:
    """Return the rate at which the wrench ``b`` changes when it is carried along by the twist ``a``."""
def spatial_dot(a: Vector, b: Vector) -> Any:
    """Return the inner product, which for a twist and a wrench is their power."""
def spatial_top(svec: Vector) -> Any:
    """Return the first three components: the angular part."""
def sqrt(x: _Scalar) -> Any:
    """Return the square root of ``x``. Its derivative at 0 is infinite."""
def static(expression: Any) -> Any:
    """Evaluate a Python expression at compile time: where the kernel is defined, unless it needs a local variable."""
def step(x: _Scalar) -> Any:
    """Return 1 if ``x`` is negative, and 0 otherwise."""
def stop_gradient(x: Any) -> Any:
    """Return ``x`` as a constant, through which no derivative passes. In Python, an array gives a constant copy."""
def sub(a: _Scalar | Composite, b: _Scalar | Composite) -> Any:
    """Return ``a - b``."""
@overload
def svd2(A: Matrix) -> tuple[Any, Any, Any]:
    """Return ``U, sigma, V`` such that ``A = U * diag(sigma) * transpose(V)``, or store them in those arguments.

    ``U`` is orthogonal and ``V`` is a rotation. The singular values are in decreasing order, and none is negative.
    Gradients at repeated values are as for `svd3`."""
@overload
def svd2(A: Matrix, U: Matrix, sigma: Vector, V: Matrix) -> None: ...
@overload
def svd3(A: Matrix) -> tuple[Any, Any, Any]:
    """Return ``U, sigma, V`` such that ``A = U * diag(sigma) * transpose(V)``, or store them in those arguments.

    ``U`` and ``V`` are rotations. The singular values decrease in magnitude, and only the last can be negative: it has
    the sign of the determinant.

    A result that is a smooth function of ``A``, such as ``U * transpose(V)``, has its true first and second derivatives
    even where values are repeated or zero. Compute it in the same kernel: the vectors of such values have no derivative
    themselves, and one that reaches them through an array gives a `GradientWarning`."""
@overload
def svd3(A: Matrix, U: Matrix, sigma: Vector, V: Matrix) -> None: ...
def tan(x: _Scalar) -> Any:
    """Return the tangent of ``x``, in radians."""
def tanh(x: _Scalar) -> Any:
    """Return the hyperbolic tangent of ``x``."""
def tid() -> Any:
    """Return the index of this thread. It unpacks into one index for each dimension: ``i, j = tid()``."""
def trace(a: Matrix) -> Any:
    """Return the sum of the diagonal of a square matrix."""
def transform_compose(position: Vector, rotation: Quaternion, scale: Vector) -> Any:
    """Return the matrix that scales along each axis, then rotates, and then translates."""
def transform_decompose(m: Matrix) -> tuple[Any, Any, Any]:
    """Undo `transform_compose`: return the position, the rotation and the scale, which is taken to be positive."""
def transform_from_matrix(mat: Matrix) -> Any:
    """Return the transform of a matrix that only rotates and translates."""
def transform_get_rotation(xform: Transform) -> Any:
    """Return ``xform.q``."""
def transform_get_translation(xform: Transform) -> Any:
    """Return ``xform.p``."""
def transform_identity(dtype: Any = None) -> Any:
    """Return the transform that moves nothing, in float32 unless ``dtype`` is another float type."""
def transform_inverse(xform: Transform) -> Any:
    """Return the transform that undoes ``xform``."""
def transform_multiply(a: Transform, b: Transform) -> Any:
    """Return the transform that applies ``b`` and then ``a``."""
@overload
def transform_point(xform: Transform, point: Vector) -> Any:
    """Rotate a point, and then translate it. A matrix is applied without dividing by the fourth coordinate."""
@overload
def transform_point(mat: Matrix, point: Vector) -> Any: ...
def transform_set_rotation(xform: Transform, q: Quaternion) -> None:
    """Do ``xform.q = q``."""
def transform_set_translation(xform: Transform, p: Vector) -> None:
    """Do ``xform.p = p``."""
def transform_to_matrix(xform: Transform) -> Any:
    """Return the matrix that moves points as a transform does."""
def transform_twist(t: Transform, x: Vector) -> Any:
    """Express a twist in the frame to which ``t`` maps."""
@overload
def transform_vector(xform: Transform, vec: Vector) -> Any:
    """Rotate a direction, which no translation changes."""
@overload
def transform_vector(mat: Matrix, vec: Vector) -> Any: ...
def transform_wrench(t: Transform, x: Vector) -> Any:
    """Express a wrench in the frame to which ``t`` maps."""
def transformation(*args: Any, dtype: Any = None, **parts: Any) -> Any:
    """Make a transform from a translation `p` and a rotation `q`, or from seven numbers."""
def transpose(a: Matrix) -> Any:
    """Exchange rows and columns."""
def trunc(x: _Scalar) -> Any:
    """Return ``x`` without its fraction."""
def unot(a: Any) -> _python.bool:
    """Return ``not a``."""
def vector(*args: Any, length: Any = None, dtype: Any = None) -> Any:
    """Make a vector from its components, from one number for all of them, or of zeros."""
def velocity_at_point(qd: Vector, r: Vector) -> Any:
    """Return the velocity of the point at ``r`` of a body that moves with the twist ``qd``."""
def where(cond: Any, value_if_true: Any, value_if_false: Any) -> Any:
    """Choose between two values. What is computed for one side alone affects no thread that takes the other."""
