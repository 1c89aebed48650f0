; Packing the arguments of a launch. packers.py compiles this file with forms.ll, and fills in their $$placeholders.
;
; They use only Python's stable C API, and the slots of objects whose class is known. What the user gives may be
; anything. The tuples that describe it come from packers.py and forms.py, and keep alive all that their bytes point to.

; One part of a block: which argument gives it, where it lies, its size, its kind, the class that needs no conversion,
; the function that converts anything else to a buffer or to bytes, and the least and the greatest integer.
; Kinds: 0 an array, 1 a float, 2 a double, 3 an integer, 4 bytes.
%Field = type { i64, i64, i64, i64, ptr, ptr, i64, i64 }

@none = external global i8
@buffer_class = external global i8

declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare i64 @PyBytes_Size(ptr)
declare i32 @PyErr_BadArgument()
declare void @PyErr_Clear()
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare ptr @PyTuple_Pack(i64, ...)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i64 @PyTuple_Size(ptr)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)

; `pack(packer, args)` returns the buffers and the packed arguments, or raises.
define ptr @pack(ptr %self, ptr %operands, i64 %count) {
entry:
  %packer = load ptr, ptr %operands
  %args = call ptr @slot(ptr %operands, i64 8)
  %made = call { ptr, ptr } @pack_fields(ptr %packer, ptr %args, i64 0)
  %buffers = extractvalue { ptr, ptr } %made, 0
  %packed = extractvalue { ptr, ptr } %made, 1
  %has_raised = icmp eq ptr %packed, null
  br i1 %has_raised, label %raised, label %done
done:
  %result = call ptr (i64, ...) @PyTuple_Pack(i64 2, ptr %buffers, ptr %packed)
  call void @Py_DecRef(ptr %buffers)
  call void @Py_DecRef(ptr %packed)
  ret ptr %result
raised:
  ret ptr null
}

; Return a tuple of the buffers and the packed arguments after some bytes of `room`, or else raise and return nulls.
define internal { ptr, ptr } @pack_fields(ptr %packer, ptr %args, i64 %room) {
entry:
  %table = call ptr @bytes_at(ptr %packer, i64 0)
  %counts = load [4 x i64], ptr %table
  %argument_count = extractvalue [4 x i64] %counts, 0
  %array_count = extractvalue [4 x i64] %counts, 1
  %field_count = extractvalue [4 x i64] %counts, 2
  %size = extractvalue [4 x i64] %counts, 3
  %fields = getelementptr [4 x i64], ptr %table, i64 1
  %buffers = call ptr @PyTuple_New(i64 %array_count)
  %whole_size = add i64 %room, %size
  %block = call ptr @PyBytes_FromStringAndSize(ptr null, i64 %whole_size)
  %has_buffers = icmp ne ptr %buffers, null
  %has_block = icmp ne ptr %block, null
  %has_memory = and i1 %has_buffers, %has_block
  br i1 %has_memory, label %begin, label %raised
begin:
  %start = call ptr @PyBytes_AsString(ptr %block)
  %bytes = getelementptr i8, ptr %start, i64 %room
  %given_count = call i64 @PyTuple_Size(ptr %args)
  %is_complete = icmp eq i64 %given_count, %argument_count
  br i1 %is_complete, label %next, label %refuse
next:
  %k = phi i64 [0, %begin], [%following, %stored]
  %is_over = icmp eq i64 %k, %field_count
  br i1 %is_over, label %done, label %fetch
fetch:
  %following = add i64 %k, 1
  %field_at = getelementptr %Field, ptr %fields, i64 %k
  %field = load %Field, ptr %field_at
  %argument = extractvalue %Field %field, 0
  %offset = extractvalue %Field %field, 1
  %length = extractvalue %Field %field, 2
  %kind = extractvalue %Field %field, 3
  %class = extractvalue %Field %field, 4
  %target = getelementptr i8, ptr %bytes, i64 %offset
  %given = call ptr @PyTuple_GetItem(ptr %args, i64 %argument)
  %is_plain = call i1 @is_instance(ptr %given, ptr %class)
  br i1 %is_plain, label %plain, label %convert
plain:
  switch i64 %kind, label %convert [i64 0, label %hold  i64 1, label %float  i64 2, label %double  i64 3, label %integer]
float:
  %wide = call double @PyFloat_AsDouble(ptr %given)
  %narrow = fptrunc double %wide to float
  store float %narrow, ptr %target, align 1
  br label %stored
double:
  %real = call double @PyFloat_AsDouble(ptr %given)
  store double %real, ptr %target, align 1
  br label %stored
integer:
  %is_stored = call i1 @store_integer(ptr %field_at, ptr %given, ptr %target)
  br i1 %is_stored, label %stored, label %convert
hold:
  call void @Py_IncRef(ptr %given)
  br label %array
convert:
  %converter = extractvalue %Field %field, 5
  %converted = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %converter, ptr %given, ptr null)
  %has_raised = icmp eq ptr %converted, null
  br i1 %has_raised, label %raised, label %sort
sort:
  %is_array = icmp eq i64 %kind, 0
  br i1 %is_array, label %array, label %value
value:
  %copied = call i64 @copy_bytes(ptr %target, ptr %converted, i64 %length)
  call void @Py_DecRef(ptr %converted)
  %is_whole = icmp eq i64 %copied, %length
  br i1 %is_whole, label %stored, label %refuse
array:
  %buffer = phi ptr [%given, %hold], [%converted, %sort]
  call i32 @PyTuple_SetItem(ptr %buffers, i64 %k, ptr %buffer)  ; The arrays are the first fields.
  %descriptor = call ptr @slot_of_buffer(ptr %buffer, i64 $packed)
  ; A descriptor of another length is that of an array of another type, which has no form and gets no plan.
  %described = call i64 @copy_bytes(ptr %target, ptr %descriptor, i64 %length)
  %is_described = icmp sge i64 %described, 0
  br i1 %is_described, label %stored, label %refuse
stored:
  br label %next
done:
  %half = insertvalue { ptr, ptr } poison, ptr %buffers, 0
  %both = insertvalue { ptr, ptr } %half, ptr %block, 1
  ret { ptr, ptr } %both
refuse:
  call void @PyErr_Clear()
  call i32 @PyErr_BadArgument()
  br label %raised
raised:
  call void @Py_DecRef(ptr %buffers)
  call void @Py_DecRef(ptr %block)
  ret { ptr, ptr } zeroinitializer
}

define internal i1 @store_integer(ptr %field_at, ptr %given, ptr %target) {
  %overflow_at = alloca i32
  %number_at = alloca i64
  %field = load %Field, ptr %field_at
  %length = extractvalue %Field %field, 2
  %least = extractvalue %Field %field, 6
  %greatest = extractvalue %Field %field, 7
  %number = call i64 @PyLong_AsLongLongAndOverflow(ptr %given, ptr %overflow_at)
  store i64 %number, ptr %number_at
  call ptr @memcpy(ptr %target, ptr %number_at, i64 %length)
  %overflow = load i32, ptr %overflow_at
  %is_short = icmp eq i32 %overflow, 0
  %is_above = icmp sge i64 %number, %least
  %is_below = icmp sle i64 %number, %greatest
  %is_between = and i1 %is_above, %is_below
  %is_right = and i1 %is_short, %is_between
  ret i1 %is_right
}

; Return how many bytes were copied, or else raise and return -1.
define internal i64 @copy_bytes(ptr %target, ptr %source, i64 %most) {
entry:
  %size = call i64 @PyBytes_Size(ptr %source)
  %is_bytes = icmp sge i64 %size, 0
  br i1 %is_bytes, label %copy, label %raised
copy:
  %bytes = call ptr @PyBytes_AsString(ptr %source)
  %length = call i64 @llvm.umin.i64(i64 %size, i64 %most)
  call ptr @memcpy(ptr %target, ptr %bytes, i64 %length)
  ret i64 %length
raised:
  ret i64 -1
}

; What a slot holds, or None if it is empty or the object is not a buffer.
define internal ptr @slot_of_buffer(ptr %object, i64 %offset) {
entry:
  %is_buffer = call i1 @is_instance(ptr %object, ptr @buffer_class)
  br i1 %is_buffer, label %read, label %other
read:
  %held = call ptr @slot(ptr %object, i64 %offset)
  %is_empty = icmp eq ptr %held, null
  %found = select i1 %is_empty, ptr @none, ptr %held
  ret ptr %found
other:
  ret ptr @none
}

define internal ptr @slot(ptr %object, i64 %offset) {
  %at = getelementptr i8, ptr %object, i64 %offset
  %held = load ptr, ptr %at
  ret ptr %held
}

; Unlike `isinstance`, it does not believe `__class__`.
define internal i1 @is_instance(ptr %object, ptr %class) {
  %own = call ptr @slot(ptr %object, i64 $type)
  %answer = call i32 @PyType_IsSubtype(ptr %own, ptr %class)
  %is_instance = icmp ne i32 %answer, 0
  ret i1 %is_instance
}

; The content of the bytes in a tuple.
define internal ptr @bytes_at(ptr %tuple, i64 %index) {
  %item = call ptr @PyTuple_GetItem(ptr %tuple, i64 %index)
  %content = call ptr @PyBytes_AsString(ptr %item)
  ret ptr %content
}
