# Written by scripts/describe_builtins.py. Change the definitions, and run it again.

from treadle.types.composites import Matrix, Quaternion, Transform, Vector

__all__ = ['vec2h', 'vec3h', 'vec4h', 'vec2f', 'vec3f', 'vec4f', 'vec2d', 'vec3d', 'vec4d', 'vec2b', 'vec3b', 'vec4b', 'vec2ub', 'vec3ub', 'vec4ub', 'vec2s', 'vec3s', 'vec4s', 'vec2us', 'vec3us', 'vec4us', 'vec2i', 'vec3i', 'vec4i', 'vec2ui', 'vec3ui', 'vec4ui', 'vec2l', 'vec3l', 'vec4l', 'vec2ul', 'vec3ul', 'vec4ul', 'mat22h', 'mat33h', 'mat44h', 'mat22f', 'mat33f', 'mat44f', 'mat22d', 'mat33d', 'mat44d', 'quath', 'quatf', 'quatd', 'transformh', 'transformf', 'transformd', 'spatial_vectorh', 'spatial_vectorf', 'spatial_vectord', 'spatial_matrixh', 'spatial_matrixf', 'spatial_matrixd', 'vec2', 'vec3', 'vec4', 'mat22', 'mat33', 'mat44', 'quat', 'transform', 'spatial_vector', 'spatial_matrix']

class vec2h(Vector):
    """A vector of 2 float16 numbers."""

class vec3h(Vector):
    """A vector of 3 float16 numbers."""

class vec4h(Vector):
    """A vector of 4 float16 numbers."""

class vec2f(Vector):
    """A vector of 2 float32 numbers."""

class vec3f(Vector):
    """A vector of 3 float32 numbers."""

class vec4f(Vector):
    """A vector of 4 float32 numbers."""

class vec2d(Vector):
    """A vector of 2 float64 numbers."""

class vec3d(Vector):
    """A vector of 3 float64 numbers."""

class vec4d(Vector):
    """A vector of 4 float64 numbers."""

class vec2b(Vector):
    """A vector of 2 int8 numbers."""

class vec3b(Vector):
    """A vector of 3 int8 numbers."""

class vec4b(Vector):
    """A vector of 4 int8 numbers."""

class vec2ub(Vector):
    """A vector of 2 uint8 numbers."""

class vec3ub(Vector):
    """A vector of 3 uint8 numbers."""

class vec4ub(Vector):
    """A vector of 4 uint8 numbers."""

class vec2s(Vector):
    """A vector of 2 int16 numbers."""

class vec3s(Vector):
    """A vector of 3 int16 numbers."""

class vec4s(Vector):
    """A vector of 4 int16 numbers."""

class vec2us(Vector):
    """A vector of 2 uint16 numbers."""

class vec3us(Vector):
    """A vector of 3 uint16 numbers."""

class vec4us(Vector):
    """A vector of 4 uint16 numbers."""

class vec2i(Vector):
    """A vector of 2 int32 numbers."""

class vec3i(Vector):
    """A vector of 3 int32 numbers."""

class vec4i(Vector):
    """A vector of 4 int32 numbers."""

class vec2ui(Vector):
    """A vector of 2 uint32 numbers."""

class vec3ui(Vector):
    """A vector of 3 uint32 numbers."""

class vec4ui(Vector):
    """A vector of 4 uint32 numbers."""

class vec2l(Vector):
    """A vector of 2 int64 numbers."""

class vec3l(Vector):
    """A vector of 3 int64 numbers."""

class vec4l(Vector):
    """A vector of 4 int64 numbers."""

class vec2ul(Vector):
    """A vector of 2 uint64 numbers."""

class vec3ul(Vector):
    """A vector of 3 uint64 numbers."""

class vec4ul(Vector):
    """A vector of 4 uint64 numbers."""

class mat22h(Matrix):
    """A matrix of 2 by 2 float16 numbers."""

class mat33h(Matrix):
    """A matrix of 3 by 3 float16 numbers."""

class mat44h(Matrix):
    """A matrix of 4 by 4 float16 numbers."""

class mat22f(Matrix):
    """A matrix of 2 by 2 float32 numbers."""

class mat33f(Matrix):
    """A matrix of 3 by 3 float32 numbers."""

class mat44f(Matrix):
    """A matrix of 4 by 4 float32 numbers."""

class mat22d(Matrix):
    """A matrix of 2 by 2 float64 numbers."""

class mat33d(Matrix):
    """A matrix of 3 by 3 float64 numbers."""

class mat44d(Matrix):
    """A matrix of 4 by 4 float64 numbers."""

class quath(Quaternion):
    """A quaternion of 4 float16 numbers."""

class quatf(Quaternion):
    """A quaternion of 4 float32 numbers."""

class quatd(Quaternion):
    """A quaternion of 4 float64 numbers."""

class transformh(Transform):
    """A transform of 7 float16 numbers."""

class transformf(Transform):
    """A transform of 7 float32 numbers."""

class transformd(Transform):
    """A transform of 7 float64 numbers."""

class spatial_vectorh(Vector):
    """A vector of 6 float16 numbers."""

class spatial_vectorf(Vector):
    """A vector of 6 float32 numbers."""

class spatial_vectord(Vector):
    """A vector of 6 float64 numbers."""

class spatial_matrixh(Matrix):
    """A matrix of 6 by 6 float16 numbers."""

class spatial_matrixf(Matrix):
    """A matrix of 6 by 6 float32 numbers."""

class spatial_matrixd(Matrix):
    """A matrix of 6 by 6 float64 numbers."""

vec2 = vec2f
vec3 = vec3f
vec4 = vec4f
mat22 = mat22f
mat33 = mat33f
mat44 = mat44f
quat = quatf
transform = transformf
spatial_vector = spatial_vectorf
spatial_matrix = spatial_matrixf
