"""What a `dtype` or a `.type` holds, as annotations.

These are the concrete types. A generic annotation, such as `vector(3, Float)`, is a pattern: see `generics`.
"""

from typing import TypeVar

from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.composites import CompositeType
from treadle.types.layout import TransientType
from treadle.types.scalars import ScalarType
from treadle.types.structs import StructType

NumericType = ScalarType | CompositeType
"""A type whose scalars are all of one type."""
ElementType = NumericType | StructType
"""What an array or a tile can hold. These are classes, whose instances are values in Python."""
StoredType = ElementType | ArrayType | IndexedArrayType
"""A type with a layout in memory: that of a kernel's parameter, or of a struct's field."""
DataType = StoredType | TransientType
"""The type of any run-time value in a kernel."""

D = TypeVar("D", bound=DataType)
