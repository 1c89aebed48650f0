"""The vector, matrix, quaternion and transform types that have names of their own."""

from treadle.types.composites import is_composite, matrix, quaternion, transformation, vector
from treadle.types.scalars import float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64

vec2h, vec3h, vec4h = vector(2, float16), vector(3, float16), vector(4, float16)
vec2f, vec3f, vec4f = vector(2, float32), vector(3, float32), vector(4, float32)
vec2d, vec3d, vec4d = vector(2, float64), vector(3, float64), vector(4, float64)
vec2b, vec3b, vec4b = vector(2, int8), vector(3, int8), vector(4, int8)
vec2ub, vec3ub, vec4ub = vector(2, uint8), vector(3, uint8), vector(4, uint8)
vec2s, vec3s, vec4s = vector(2, int16), vector(3, int16), vector(4, int16)
vec2us, vec3us, vec4us = vector(2, uint16), vector(3, uint16), vector(4, uint16)
vec2i, vec3i, vec4i = vector(2, int32), vector(3, int32), vector(4, int32)
vec2ui, vec3ui, vec4ui = vector(2, uint32), vector(3, uint32), vector(4, uint32)
vec2l, vec3l, vec4l = vector(2, int64), vector(3, int64), vector(4, int64)
vec2ul, vec3ul, vec4ul = vector(2, uint64), vector(3, uint64), vector(4, uint64)

mat22h, mat33h, mat44h = matrix((2, 2), float16), matrix((3, 3), float16), matrix((4, 4), float16)
mat22f, mat33f, mat44f = matrix((2, 2), float32), matrix((3, 3), float32), matrix((4, 4), float32)
mat22d, mat33d, mat44d = matrix((2, 2), float64), matrix((3, 3), float64), matrix((4, 4), float64)

quath = quaternion(float16)
quatf = quaternion(float32)
quatd = quaternion(float64)
transformh = transformation(float16)
transformf = transformation(float32)
transformd = transformation(float64)
spatial_vectorh = vector(6, float16)
spatial_vectorf = vector(6, float32)
spatial_vectord = vector(6, float64)
spatial_matrixh = matrix((6, 6), float16)
spatial_matrixf = matrix((6, 6), float32)
spatial_matrixd = matrix((6, 6), float64)

vec2, vec3, vec4 = vec2f, vec3f, vec4f
mat22, mat33, mat44 = mat22f, mat33f, mat44f
quat, transform = quatf, transformf
spatial_vector, spatial_matrix = spatial_vectorf, spatial_matrixf

__all__ = [name for name, value in dict(vars()).items() if is_composite(value)]
