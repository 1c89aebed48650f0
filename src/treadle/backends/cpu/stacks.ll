; Stacks. A kernel's local arrays, tiles and large values lie on the stack of whichever thread runs it.
;
; The pool's threads have stacks of a known size, but the caller's may be tiny. If it is too small for a launch, a
; delegate thread takes the caller's part, and the caller waits. The types are those of pool.ll.

; The job, the launch's arguments, and the lock that the delegate releases when it has finished.
%Delegation = type { ptr, ptr, ptr }

define internal void @run_with_stack(ptr %job, ptr %args) {
entry:
  %plan = load ptr, ptr %args
  %needed_at = getelementptr %Plan, ptr %plan, i32 0, i32 10
  %needed = load i64, ptr %needed_at
  %needs_little = icmp eq i64 %needed, 0
  br i1 %needs_little, label %here, label %measure
measure:
  %left = call i64 @stack_left(ptr %job)
  %fits = icmp sge i64 %left, %needed
  br i1 %fits, label %here, label %elsewhere
here:
  call void @run_timed(ptr %job, ptr %args)
  ret void
elsewhere:
  call void @delegate(ptr %job, ptr %args, i64 %needed)
  ret void
}

define internal void @delegate(ptr %job, ptr %args, i64 %needed) #0 {
entry:
  %delegation = alloca %Delegation
  %lock = call ptr @PyThread_allocate_lock()
  %has_lock = icmp ne ptr %lock, null
  br i1 %has_lock, label %start, label %exhausted
start:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  %fields1 = insertvalue %Delegation poison, ptr %job, 0
  %fields2 = insertvalue %Delegation %fields1, ptr %args, 1
  %fields = insertvalue %Delegation %fields2, ptr %lock, 2
  store %Delegation %fields, ptr %delegation
  %delegated_at = getelementptr %Job, ptr %job, i32 0, i32 13
  store i64 1, ptr %delegated_at
  %padded = add i64 %needed, $stack_reserve
  %size = and i64 %padded, -65536
  %started = call i1 @start_thread(ptr @run_delegation, ptr %delegation, i64 %size)
  br i1 %started, label %wait, label %release
wait:
  %acquired = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 20000, i32 0)
  %is_running = icmp eq i32 %acquired, 0
  call void @check_signals(ptr %job, i1 %is_running)
  br i1 %is_running, label %wait, label %release
release:
  store i64 0, ptr %delegated_at
  call void @PyThread_release_lock(ptr %lock)
  call void @PyThread_free_lock(ptr %lock)
  br i1 %started, label %done, label %exhausted
exhausted:
  %outcome_at = getelementptr %Job, ptr %job, i32 0, i32 8
  atomicrmw umax ptr %outcome_at, i64 3 monotonic
  br label %done
done:
  ret void
}

define internal void @run_delegation(ptr %delegation) #0 {
  %fields = load %Delegation, ptr %delegation
  %job = extractvalue %Delegation %fields, 0
  %args = extractvalue %Delegation %fields, 1
  %lock = extractvalue %Delegation %fields, 2
  call void @run_timed(ptr %job, ptr %args)
  call void @PyThread_release_lock(ptr %lock)
  ret void
}

; The thread-specific key under which each thread keeps the lowest address of its stack. Asking the system is slow.
@stack_key = internal global ptr null

declare ptr @PyThread_tss_alloc()
declare i32 @PyThread_tss_create(ptr)
declare ptr @PyThread_tss_get(ptr)
declare i32 @PyThread_tss_set(ptr, ptr)

; Called once, when the pool is loaded. Returns 0, or -1 if there is no memory.
define i32 @create_stack_key() #0 {
entry:
  %key = call ptr @PyThread_tss_alloc()
  store ptr %key, ptr @stack_key
  %has_key = icmp ne ptr %key, null
  br i1 %has_key, label %create, label %exhausted
create:
  %status = call i32 @PyThread_tss_create(ptr %key)
  ret i32 %status
exhausted:
  ret i32 -1
}

; The bytes of this thread's stack below `top`. Negative if its extent is not known.
define internal i64 @stack_left(ptr %top) {
entry:
  %key = load ptr, ptr @stack_key
  %known = call ptr @PyThread_tss_get(ptr %key)
  %is_known = icmp ne ptr %known, null
  br i1 %is_known, label %subtract, label %ask
ask:
  %found = call ptr @stack_end()
  call i32 @PyThread_tss_set(ptr %key, ptr %found)
  br label %subtract
subtract:
  %end = phi ptr [%known, %entry], [%found, %ask]
  %top_address = ptrtoint ptr %top to i64
  %end_address = ptrtoint ptr %end to i64
  %left = sub i64 %top_address, %end_address
  %is_missing = icmp eq ptr %end, null
  %result = select i1 %is_missing, i64 -1, i64 %left
  ret i64 %result
}
