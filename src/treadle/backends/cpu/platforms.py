"""The functions of the thread pool that differ between processors and between operating systems."""

from treadle.backends.cpu.target import Target

_X86 = """
declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal void @relax() {
  call void @llvm.x86.sse2.pause()
  ret void
}
; Other libraries leave subnormals flushed in some threads, and every worker must round alike.
define internal i32 @use_ieee_floats() {
  %room = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %room)
  %mode = load i32, ptr %room
  %flushing = and i32 %mode, 32832
  call void @restore_floats(i32 %flushing)
  ret i32 %flushing
}
define internal void @restore_floats(i32 %flushing) {
  %room = alloca i32
  %is_ieee = icmp eq i32 %flushing, 0
  br i1 %is_ieee, label %done, label %toggle
toggle:
  call void @llvm.x86.sse.stmxcsr(ptr %room)
  %mode = load i32, ptr %room
  %toggled = xor i32 %mode, %flushing
  store i32 %toggled, ptr %room
  call void @llvm.x86.sse.ldmxcsr(ptr %room)
  br label %done
done:
  ret void
}
"""
_ARM = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define internal void @relax() { ret void }
; The bits that flush are FZ, FZ16 and FIZ.
define internal i32 @use_ieee_floats() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %low = trunc i64 %mode to i32
  %flushing = and i32 %low, u0x1080001
  call void @restore_floats(i32 %flushing)
  ret i32 %flushing
}
define internal void @restore_floats(i32 %flushing) {
  %is_ieee = icmp eq i32 %flushing, 0
  br i1 %is_ieee, label %done, label %toggle
toggle:
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %bits = zext i32 %flushing to i64
  %toggled = xor i64 %mode, %bits
  call void @llvm.aarch64.set.fpcr(i64 %toggled)
  br label %done
done:
  ret void
}
"""
_ANY_PROCESSOR = """
define internal void @relax() { ret void }
define internal i32 @use_ieee_floats() { ret i32 0 }
define internal void @restore_floats(i32 %mode) { ret void }
"""

# `ticks` counts about once a nanosecond.
_X86_CLOCK = """
declare i64 @llvm.readcyclecounter()
define i64 @ticks() {
  %now = call i64 @llvm.readcyclecounter()
  ret i64 %now
}
"""
_POSIX_CLOCK = """
declare i32 @clock_gettime(i32, ptr)
define i64 @ticks() {
  %room = alloca [2 x i64]
  call i32 @clock_gettime(i32 0, ptr %room)
  %time = load [2 x i64], ptr %room
  %seconds = extractvalue [2 x i64] %time, 0
  %fraction = extractvalue [2 x i64] %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}
"""
_WINDOWS_CLOCK = """
declare i32 @QueryPerformanceCounter(ptr)
define i64 @ticks() {
  %room = alloca i64
  call i32 @QueryPerformanceCounter(ptr %room)
  %count = load i64, ptr %room
  %now = mul i64 %count, 64  ; It counts at 10 to 24 MHz.
  ret i64 %now
}
"""

_LINUX = """
declare i32 @getpid()
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)
define internal i32 @own_processor() {
  %processor = call i32 @sched_getcpu()
  ret i32 %processor
}
; Linux may wake a worker on its waker's processor and leave it there, where it only takes turns with the caller.
define internal void @avoid_processor(i32 %processor, ptr %avoided) #0 {
  %allowed = alloca i1024
  %before = load i32, ptr %avoided
  %is_same = icmp eq i32 %before, %processor
  br i1 %is_same, label %done, label %ask
ask:
  store i32 %processor, ptr %avoided
  %process = call i32 @getpid()
  %status = call i32 @sched_getaffinity(i32 %process, i64 128, ptr %allowed)
  %is_known = icmp eq i32 %status, 0
  br i1 %is_known, label %move, label %done
move:
  %position = and i32 %processor, 1023
  %shift = zext i32 %position to i1024
  %bit = shl i1024 1, %shift
  %others = xor i1024 %bit, -1
  %all = load i1024, ptr %allowed
  %rest = and i1024 %all, %others
  store i1024 %rest, ptr %allowed
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %allowed)
  br label %done
done:
  ret void
}
"""
_ANY_SYSTEM = """
define internal i32 @own_processor() { ret i32 0 }
define internal void @avoid_processor(i32 %processor, ptr %avoided) #0 { ret void }
"""

# `start_thread` starts a detached thread with a stack of a given size, whatever `threading.stack_size` says.
_POSIX_THREADS = """
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare ptr @pthread_self()
define internal i1 @start_thread(ptr %function, ptr %argument, i64 %stack_size) #0 {
entry:
  %attributes = alloca [32 x i64]
  %thread_at = alloca ptr
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 %stack_size)
  %status = call i32 @pthread_create(ptr %thread_at, ptr %attributes, ptr %function, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %detach, label %done
detach:
  %thread = load ptr, ptr %thread_at
  call i32 @pthread_detach(ptr %thread)
  br label %done
done:
  ret i1 %started
}
"""
# `stack_end` returns the lowest address of this thread's stack, or null if that cannot be found.
_GNU_STACK = """
declare i32 @pthread_getattr_np(ptr, ptr)
declare i32 @pthread_attr_getstack(ptr, ptr, ptr)
define internal ptr @stack_end() #0 {
entry:
  %attributes = alloca [32 x i64]
  %end_at = alloca ptr
  %size_at = alloca i64
  store ptr null, ptr %end_at
  %thread = call ptr @pthread_self()
  %status = call i32 @pthread_getattr_np(ptr %thread, ptr %attributes)
  %is_known = icmp eq i32 %status, 0
  br i1 %is_known, label %read, label %done
read:
  call i32 @pthread_attr_getstack(ptr %attributes, ptr %end_at, ptr %size_at)
  call i32 @pthread_attr_destroy(ptr %attributes)
  br label %done
done:
  %end = load ptr, ptr %end_at
  ret ptr %end
}
"""
_APPLE_STACK = """
declare ptr @pthread_get_stackaddr_np(ptr)
declare i64 @pthread_get_stacksize_np(ptr)
define internal ptr @stack_end() #0 {
  %thread = call ptr @pthread_self()
  %top = call ptr @pthread_get_stackaddr_np(ptr %thread)
  %size = call i64 @pthread_get_stacksize_np(ptr %thread)
  %down = sub i64 0, %size
  %end = getelementptr i8, ptr %top, i64 %down
  ret ptr %end
}
"""
_UNKNOWN_STACK = """
define internal ptr @stack_end() #0 { ret ptr null }
"""
_WINDOWS_THREADS_AND_STACK = """
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @CloseHandle(ptr)
declare void @GetCurrentThreadStackLimits(ptr, ptr)
define internal i1 @start_thread(ptr %function, ptr %argument, i64 %stack_size) #0 {
entry:
  ; The flag is STACK_SIZE_PARAM_IS_A_RESERVATION.
  %thread = call ptr @CreateThread(ptr null, i64 %stack_size, ptr %function, ptr %argument, i32 65536, ptr null)
  %started = icmp ne ptr %thread, null
  br i1 %started, label %detach, label %done
detach:
  call i32 @CloseHandle(ptr %thread)
  br label %done
done:
  ret i1 %started
}
define internal ptr @stack_end() #0 {
  %end_at = alloca ptr
  %top_at = alloca ptr
  call void @GetCurrentThreadStackLimits(ptr %end_at, ptr %top_at)
  %end = load ptr, ptr %end_at
  ret ptr %end
}
"""
# Python's C library exports no `printf`. A search by name finds msvcrt.dll's, with other files and formats.
_WINDOWS_PRINTF = """
declare ptr @__acrt_iob_func(i32)
declare i32 @__stdio_common_vfprintf(i64, ptr, ptr, ptr, ptr)
declare void @llvm.va_start.p0(ptr)
define i32 @printf(ptr %format, ...) #0 {
  %values_at = alloca ptr
  call void @llvm.va_start.p0(ptr %values_at)
  %values = load ptr, ptr %values_at
  %stdout = call ptr @__acrt_iob_func(i32 1)
  ; The option is _CRT_INTERNAL_PRINTF_STANDARD_ROUNDING.
  %count = call i32 @__stdio_common_vfprintf(i64 32, ptr %stdout, ptr %format, ptr null, ptr %values)
  ret i32 %count
}
"""


def platform_text(target: Target) -> str:
    processor = _X86 if target.is_x86 else _ARM if target.is_arm else _ANY_PROCESSOR
    clock = _X86_CLOCK if target.is_x86 else _WINDOWS_CLOCK if "windows" in target.triple else _POSIX_CLOCK
    if "linux" in target.triple:
        system = _LINUX + _POSIX_THREADS + _GNU_STACK
    elif "windows" in target.triple:
        system = _ANY_SYSTEM + _WINDOWS_THREADS_AND_STACK + _WINDOWS_PRINTF
    else:
        system = _ANY_SYSTEM + _POSIX_THREADS + (_APPLE_STACK if "apple" in target.triple else _UNKNOWN_STACK)
    return processor + clock + system
