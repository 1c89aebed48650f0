; The thread pool. pool.py compiles this file with marks.ll, pace.ll, stacks.ll and support.ll, and fills in their $$placeholders.
;
; The pool holds one job. Its chunks are dealt out evenly, so that a worker meets the same memory launch after launch;
; whoever runs out takes from the others. The caller works too, and waits only for workers that have joined the job, so
; one that is late or missing is harmless.

; What pool.py prepares for a launch: entry, units, units in a chunk, workers, phases, bytes of arguments,
; private buffers, their bytes in all, extents, a `%Pace` with padding, since the workers read its neighbours, the
; bytes of stack to check for, or 0, and the marks.
; The first field of a launch's arguments points to its plan.
%Plan = type { ptr, i64, i64, i64, i64, i64, i64, i64, [4 x i64], [3 x %Pace], i64, %Marks, [0 x %Private] }
; Where the pointer is among the arguments, the start and the length of its range, its place in a worker's buffer, and
; the function that adds that buffer to the range.
%Private = type { i64, i64, i64, i64, ptr }
; Entry, arguments, units, units in a chunk, workers, phase, phases, chunks in this phase, outcome, the caller's
; Python state if it has released the GIL, the first fault of outcomes 1 and 2, the launch's position in its list, a
; lock for the faults, and whether worker 0 is a delegate of the caller.
; Outcomes: 0 none, 1 a fault that lets the launch go on, 2 one that ends it, 3 no memory, 4 a Python exception.
%Job = type { ptr, ptr, i64, i64, i64, i64, i64, i64, i64, ptr, [2 x %Fault], i64, i64, i64 }
; Null, the address and the size of a number, the bits of it that count, and how far to go if those are all zero, or not.
%Jump = type { ptr, ptr, i64, i64, i64, i64 }
; Site, unit, lane, value, size, position, rank.
%Fault = type { i64, i64, i64, i64, i64, i64, i64 }
; One thread's part in a job: the job, the thread's number, work until it next polls, its list of scratch blocks,
; and whether it is the only one.
%Worker = type { ptr, i64, i64, ptr, i64 }
; One thread of the pool: its next chunk; on another cache line, whether it sleeps, the lock that it sleeps on, its
; private buffer and that buffer's size.
%Seat = type { i64, [15 x i64], i64, ptr, ptr, i64, [12 x i64] }

@seats = internal global [$max_workers x %Seat] zeroinitializer, align 128
@busy = internal global i64 0, align 128
@jobs_so_far = internal global i64 0
; The job's number, or 0; the job; the processor that its caller is on.
@open_job = internal global { i64, ptr, i32 } zeroinitializer, align 128
@joined = internal global i64 0, align 128

; For code that is rare, or waits for other cores anyway. Optimising it would only delay a program's first launch.
attributes #0 = { noinline optnone }

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @fflush(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memmove(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare i64 @llvm.cttz.i64(i64, i1)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyErr_NoMemory()
declare i32 @PyErr_CheckSignals()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare void @PyThread_free_lock(ptr)
$platform

; Python's entry: run the launch whose arguments are `bytes`. `none` is None, which is returned unless there is a fault.
define ptr @launch(ptr %none, ptr %bytes) {
  %result = call ptr @run_list(ptr %none, ptr %bytes, ptr null, i64 1, i1 true)
  ret ptr %result
}

; The same for a launch so brief that to release the GIL would add much to it.
define ptr @launch_briefly(ptr %none, ptr %bytes) {
  %result = call ptr @run_list(ptr %none, ptr %bytes, ptr null, i64 1, i1 false)
  ret ptr %result
}

; The same for several launches: `blocks` is a tuple of bytes.
define ptr @launch_all(ptr %none, ptr %blocks) {
  %count = call i64 @PyTuple_Size(ptr %blocks)
  %result = call ptr @run_list(ptr %none, ptr null, ptr %blocks, i64 %count, i1 true)
  ret ptr %result
}

; Run the `only` launch, or else those of a tuple. Among those, a block without a plan is a `%Jump`.
define internal ptr @run_list(ptr %none, ptr %only, ptr %blocks, i64 %count, i1 %releases_gil) {
entry:
  %job = alloca %Job
  store %Job zeroinitializer, ptr %job
  %polled = alloca i64
  store i64 0, ptr %polled
  %state_at = getelementptr %Job, ptr %job, i32 0, i32 9
  %outcome_at = getelementptr %Job, ptr %job, i32 0, i32 8
  %is_single = icmp ne ptr %only, null
  br i1 %releases_gil, label %release, label %next
release:
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %state_at
  br label %next
next:
  %position = phi i64 [0, %entry], [0, %release], [%following, %launch], [%destination, %jump]
  %outcome = load i64, ptr %outcome_at
  %is_last = icmp sge i64 %position, %count
  %has_ended = icmp ugt i64 %outcome, 1
  %stops = or i1 %is_last, %has_ended
  br i1 %stops, label %stopped, label %choose
choose:
  br i1 %is_single, label %run, label %fetch
fetch:
  %item = call ptr @PyTuple_GetItem(ptr %blocks, i64 %position)
  br label %run
run:
  %bytes = phi ptr [%only, %choose], [%item, %fetch]
  %position_at = getelementptr %Job, ptr %job, i32 0, i32 11
  store i64 %position, ptr %position_at
  %args = call ptr @PyBytes_AsString(ptr %bytes)
  %plan = load ptr, ptr %args
  %is_jump = icmp eq ptr %plan, null
  br i1 %is_jump, label %jump, label %launch
launch:
  call void @run_with_stack(ptr %job, ptr %args)
  %following = add i64 %position, 1
  br label %next
jump:
  %distance = call i64 @jump_distance(ptr %job, ptr %args, ptr %polled)
  %destination = add i64 %position, %distance
  br label %next
stopped:
  call void @flush_output()
  br i1 %releases_gil, label %acquire, label %done
acquire:
  %saved = load ptr, ptr %state_at
  call void @PyEval_RestoreThread(ptr %saved)
  br label %done
done:
  switch i64 %outcome, label %faulted [i64 0, label %fine  i64 3, label %exhausted  i64 4, label %raised]
fine:
  call void @Py_IncRef(ptr %none)
  ret ptr %none
faulted:
  %which = sub i64 %outcome, 1
  %fault = getelementptr %Job, ptr %job, i32 0, i32 10, i64 %which
  %report = call ptr @PyBytes_FromStringAndSize(ptr %fault, i64 48)
  ret ptr %report
exhausted:
  call ptr @PyErr_NoMemory()
  br label %raised
raised:
  ret ptr null
}

; `polled` holds the ticks at which a loop last looked for Ctrl-C, or 0 before its first jump.
define internal i64 @jump_distance(ptr %job, ptr %args, ptr %polled) #0 {
entry:
  %number = alloca i64
  %now = call i64 @ticks()
  %last = load i64, ptr %polled
  %elapsed = sub i64 %now, %last
  %is_due = icmp ugt i64 %elapsed, $ticks_of_a_long_launch
  br i1 %is_due, label %poll, label %decide
poll:
  store i64 %now, ptr %polled
  %has_waited = icmp ne i64 %last, 0
  call void @flush_output()
  call void @check_signals(ptr %job, i1 %has_waited)
  br label %decide
decide:
  %jump = load %Jump, ptr %args
  %address = extractvalue %Jump %jump, 1
  %size = extractvalue %Jump %jump, 2
  %mask = extractvalue %Jump %jump, 3
  %if_zero = extractvalue %Jump %jump, 4
  %otherwise = extractvalue %Jump %jump, 5
  store i64 0, ptr %number
  call ptr @memcpy(ptr %number, ptr %address, i64 %size)
  %bits = load i64, ptr %number
  %tested = and i64 %bits, %mask
  %is_zero = icmp eq i64 %tested, 0
  %distance = select i1 %is_zero, i64 %if_zero, i64 %otherwise
  ret i64 %distance
}

define internal void @run_plan(ptr %job, ptr %args) {
entry:
  %plan = load ptr, ptr %args
  %head = load { ptr, i64, i64, i64, i64, i64, i64, i64 }, ptr %plan
  %kernel = extractvalue { ptr, i64, i64, i64, i64, i64, i64, i64 } %head, 0
  %units = extractvalue { ptr, i64, i64, i64, i64, i64, i64, i64 } %head, 1
  %chunk = extractvalue { ptr, i64, i64, i64, i64, i64, i64, i64 } %head, 2
  %workers = extractvalue { ptr, i64, i64, i64, i64, i64, i64, i64 } %head, 3
  %phases = extractvalue { ptr, i64, i64, i64, i64, i64, i64, i64 } %head, 4
  %private = extractvalue { ptr, i64, i64, i64, i64, i64, i64, i64 } %head, 7
  %args_at = getelementptr %Job, ptr %job, i32 0, i32 1
  store ptr %args, ptr %args_at
  %is_small = icmp eq i64 %workers, 1
  br i1 %is_small, label %alone, label %claim
claim:
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %is_taken = icmp ne i64 %was_busy, 0
  br i1 %is_taken, label %alone, label %choose
choose:
  %pace = getelementptr %Plan, ptr %plan, i32 0, i32 9, i64 1
  %way = load i64, ptr %pace
  %start = call i64 @ticks()
  %is_faster_alone = icmp ne i64 %way, 0
  br i1 %is_faster_alone, label %unshared, label %prepare
unshared:
  call void @run_alone(ptr %job, ptr %kernel, ptr %args, i64 %units)
  br label %release
prepare:
  %ready = call i1 @prepare_seats(i64 %workers, i64 %private)
  br i1 %ready, label %inspect, label %unshared
inspect:
  %marks = getelementptr %Plan, ptr %plan, i32 0, i32 11
  %are_apart = call i1 @chunks_are_apart(ptr %job, ptr %marks, i64 %units, i64 %chunk, i64 %workers)
  br i1 %are_apart, label %phase, label %unshared
phase:
  %number = phi i64 [0, %inspect], [%next, %phase]
  call void @share(ptr %job, ptr %kernel, i64 %units, i64 %chunk, i64 %workers, i64 %number, i64 %phases)
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %phases
  br i1 %more, label %phase, label %after
after:
  %has_buffers = icmp ne i64 %private, 0
  br i1 %has_buffers, label %merge, label %release
merge:
  %is_large = icmp ugt i64 %private, $parallel_merge_bytes
  br i1 %is_large, label %merge_shared, label %merge_alone
merge_shared:
  call void @share(ptr %job, ptr @merge_parts, i64 %workers, i64 1, i64 %workers, i64 0, i64 1)
  br label %release
merge_alone:
  call void @merge_parts(ptr %args, ptr null, ptr null, i64 0, i64 %workers)
  br label %release
release:
  %end = call i64 @ticks()
  %elapsed = sub i64 %end, %start
  call void @keep_pace(ptr %pace, i64 %elapsed, i64 %workers)
  store atomic i64 0, ptr @busy release, align 8
  ret void
alone:
  call void @run_alone(ptr %job, ptr %kernel, ptr %args, i64 %units)
  ret void
}

define internal void @run_alone(ptr %job, ptr %kernel, ptr %args, i64 %units) {
  %worker = alloca %Worker
  store %Worker { ptr null, i64 0, i64 $fuel, ptr null, i64 1 }, ptr %worker
  store ptr %job, ptr %worker
  call void @run_chunk(ptr %kernel, ptr %args, ptr %args, ptr %worker, i64 0, i64 %units)
  ret void
}

; Start the threads that a job wants, and give each a private buffer of zeros. Seat 0 is the caller's: it has no
; thread and no buffer, and nobody releases its lock.
define internal i1 @prepare_seats(i64 %workers, i64 %bytes) #0 {
entry:
  br label %seat
seat:
  %number = phi i64 [0, %entry], [%next, %prepared]
  %is_helper = icmp ne i64 %number, 0
  %lock_at = getelementptr %Seat, ptr @seats, i64 %number, i32 3
  %lock = load ptr, ptr %lock_at
  %is_new = icmp eq ptr %lock, null
  br i1 %is_new, label %furnish, label %measure
furnish:
  %new_lock = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock(ptr %new_lock, i32 1)
  store ptr %new_lock, ptr %lock_at
  br i1 %is_helper, label %start, label %measure
start:
  %argument = inttoptr i64 %number to ptr
  call i1 @start_thread(ptr @serve, ptr %argument, i64 $worker_stack)
  br label %measure
measure:
  %size_at = getelementptr %Seat, ptr @seats, i64 %number, i32 5
  %size = load i64, ptr %size_at
  %is_short = icmp ult i64 %size, %bytes
  %needs_more = and i1 %is_short, %is_helper
  br i1 %needs_more, label %allocate, label %prepared
allocate:
  %buffer = call ptr @calloc(i64 %bytes, i64 1)
  %failed = icmp eq ptr %buffer, null
  br i1 %failed, label %no, label %replace
replace:
  %buffer_at = getelementptr %Seat, ptr @seats, i64 %number, i32 4
  %old = load ptr, ptr %buffer_at
  call void @free(ptr %old)
  store ptr %buffer, ptr %buffer_at
  store i64 %bytes, ptr %size_at
  br label %prepared
prepared:
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %workers
  br i1 %more, label %seat, label %yes
yes:
  ret i1 true
no:
  ret i1 false
}

; Run every `phases`th chunk, starting from chunk `phase`, on all the workers.
define internal void @share(ptr %job, ptr %kernel, i64 %units, i64 %chunk, i64 %workers, i64 %phase, i64 %phases) #0 {
entry:
  %last_unit = sub i64 %units, 1
  %last_chunk = udiv i64 %last_unit, %chunk
  %padded = add i64 %last_chunk, %phases
  %from_phase = sub i64 %padded, %phase
  %count = udiv i64 %from_phase, %phases
  store ptr %kernel, ptr %job
  %numbers_at = getelementptr %Job, ptr %job, i32 0, i32 2
  %numbers1 = insertvalue [6 x i64] poison, i64 %units, 0
  %numbers2 = insertvalue [6 x i64] %numbers1, i64 %chunk, 1
  %numbers3 = insertvalue [6 x i64] %numbers2, i64 %workers, 2
  %numbers4 = insertvalue [6 x i64] %numbers3, i64 %phase, 3
  %numbers5 = insertvalue [6 x i64] %numbers4, i64 %phases, 4
  %numbers = insertvalue [6 x i64] %numbers5, i64 %count, 5
  store [6 x i64] %numbers, ptr %numbers_at
  br label %deal
deal:
  %seat = phi i64 [0, %entry], [%next_seat, %deal]
  %scaled = mul i64 %seat, %count
  %first = udiv i64 %scaled, %workers
  %cursor = getelementptr %Seat, ptr @seats, i64 %seat, i32 0
  store i64 %first, ptr %cursor
  %next_seat = add i64 %seat, 1
  %more_seats = icmp ult i64 %next_seat, %workers
  br i1 %more_seats, label %deal, label %open
open:
  %previous = load i64, ptr @jobs_so_far
  %number = add i64 %previous, 1
  store i64 %number, ptr @jobs_so_far
  store ptr %job, ptr getelementptr (i8, ptr @open_job, i64 8)
  %processor = call i32 @own_processor()
  store atomic i32 %processor, ptr getelementptr (i8, ptr @open_job, i64 16) monotonic, align 4
  store atomic i64 %number, ptr @open_job seq_cst, align 8
  br label %look
look:
  %helper = phi i64 [1, %open], [%next_helper, %looked]
  %sleeps_at = getelementptr %Seat, ptr @seats, i64 %helper, i32 2
  %sleeps = load atomic i64, ptr %sleeps_at seq_cst, align 8
  %is_awake = icmp eq i64 %sleeps, 0
  br i1 %is_awake, label %looked, label %wake
wake:
  call void @wake(i64 %helper)
  br label %looked
looked:
  %next_helper = add i64 %helper, 1
  %more_helpers = icmp ult i64 %next_helper, %workers
  br i1 %more_helpers, label %look, label %work
work:
  call void @take_part(ptr %job, i64 0)
  store atomic i64 0, ptr @open_job seq_cst, align 8
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%next_spins, %spin], [%next_spins, %doze]
  %next_spins = add i64 %spins, 1
  %joined = load atomic i64, ptr @joined seq_cst, align 8
  %is_over = icmp eq i64 %joined, 0
  br i1 %is_over, label %done, label %spin
spin:
  call void @relax()
  %is_brief = icmp ult i64 %spins, $spins
  br i1 %is_brief, label %wait, label %doze
doze:
  %lock = load ptr, ptr getelementptr (%Seat, ptr @seats, i64 0, i32 3)
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 50, i32 0)
  %since_check = and i64 %spins, 255
  %is_due = icmp eq i64 %since_check, 255
  call void @poll_signals(ptr %job, i1 %is_due)
  br label %wait
done:
  ret void
}

; Whoever clears a sleeper's flag releases its lock, so each sleep ends exactly once.
define internal void @wake(i64 %number) #0 {
  %sleeps_at = getelementptr %Seat, ptr @seats, i64 %number, i32 2
  %slept = atomicrmw xchg ptr %sleeps_at, i64 0 seq_cst
  %is_mine = icmp ne i64 %slept, 0
  br i1 %is_mine, label %release, label %done
release:
  %lock_at = getelementptr %Seat, ptr @seats, i64 %number, i32 3
  %lock = load ptr, ptr %lock_at
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; The life of a thread of the pool.
define internal void @serve(ptr %argument) #0 {
entry:
  %number = ptrtoint ptr %argument to i64
  %avoided = alloca i32
  store i32 -1, ptr %avoided
  br label %watch
watch:
  %seen = phi i64 [0, %entry], [%open, %leave], [%seen, %idle], [%seen, %sleep]
  %spins = phi i64 [0, %entry], [%spins_after, %leave], [%next_spins, %idle], [0, %sleep]
  %open = load atomic i64, ptr @open_job seq_cst, align 8
  %callers = load atomic i32, ptr getelementptr (i8, ptr @open_job, i64 16) monotonic, align 4
  call void @avoid_processor(i32 %callers, ptr %avoided)
  %is_new = icmp ugt i64 %open, %seen
  br i1 %is_new, label %join, label %idle
join:
  atomicrmw add ptr @joined, i64 1 seq_cst
  %still = load atomic i64, ptr @open_job seq_cst, align 8
  %is_open = icmp eq i64 %still, %open
  br i1 %is_open, label %ask, label %leave
ask:
  %job = load ptr, ptr getelementptr (i8, ptr @open_job, i64 8)
  %workers_at = getelementptr %Job, ptr %job, i32 0, i32 4
  %workers = load i64, ptr %workers_at
  %is_wanted = icmp ult i64 %number, %workers
  br i1 %is_wanted, label %work, label %leave
work:
  call void @take_part(ptr %job, i64 %number)
  br label %leave
leave:
  %spins_after = phi i64 [%spins, %join], [%spins, %ask], [0, %work]
  atomicrmw sub ptr @joined, i64 1 seq_cst
  br label %watch
idle:
  call void @relax()
  %next_spins = add i64 %spins, 1
  %is_brief = icmp ult i64 %spins, $spins
  br i1 %is_brief, label %watch, label %announce
announce:
  %sleeps_at = getelementptr %Seat, ptr @seats, i64 %number, i32 2
  store atomic i64 1, ptr %sleeps_at seq_cst, align 8
  %latest = load atomic i64, ptr @open_job seq_cst, align 8
  %was_missed = icmp ugt i64 %latest, %seen
  br i1 %was_missed, label %rouse, label %sleep
rouse:
  call void @wake(i64 %number)
  br label %sleep
sleep:
  %lock_at = getelementptr %Seat, ptr @seats, i64 %number, i32 3
  %lock = load ptr, ptr %lock_at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %watch
}

; Run this thread's own chunks, and then what is left of each other's.
define internal void @take_part(ptr %job, i64 %number) #0 {
entry:
  %head = load { ptr, ptr, [6 x i64] }, ptr %job
  %kernel = extractvalue { ptr, ptr, [6 x i64] } %head, 0
  %args = extractvalue { ptr, ptr, [6 x i64] } %head, 1
  %units = extractvalue { ptr, ptr, [6 x i64] } %head, 2, 0
  %chunk = extractvalue { ptr, ptr, [6 x i64] } %head, 2, 1
  %workers = extractvalue { ptr, ptr, [6 x i64] } %head, 2, 2
  %phase = extractvalue { ptr, ptr, [6 x i64] } %head, 2, 3
  %phases = extractvalue { ptr, ptr, [6 x i64] } %head, 2, 4
  %count = extractvalue { ptr, ptr, [6 x i64] } %head, 2, 5
  %outcome_at = getelementptr %Job, ptr %job, i32 0, i32 8
  %is_merge = icmp eq ptr %kernel, @merge_parts  ; A merge also clears the buffers, so it runs whatever has happened.
  %worker = alloca %Worker
  store %Worker { ptr null, i64 0, i64 $fuel, ptr null, i64 0 }, ptr %worker
  store ptr %job, ptr %worker
  %number_at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  store i64 %number, ptr %number_at
  %plan = load ptr, ptr %args
  %bytes_at = getelementptr %Plan, ptr %plan, i32 0, i32 5
  %bytes = load i64, ptr %bytes_at
  %room = alloca i8, i64 %bytes, align 8
  %sums = call ptr @redirect(ptr %args, ptr %room, i64 %bytes, i64 %number)
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%next, %exhausted]
  %around = add i64 %number, %visited
  %seat = urem i64 %around, %workers
  %cursor = getelementptr %Seat, ptr @seats, i64 %seat, i32 0
  %seats_so_far = add i64 %seat, 1
  %scaled = mul i64 %seats_so_far, %count
  %end = udiv i64 %scaled, %workers
  br label %peek
peek:
  %waiting = load atomic i64, ptr %cursor monotonic, align 8
  %any_left = icmp ult i64 %waiting, %end
  %outcome = load atomic i64, ptr %outcome_at monotonic, align 8
  %is_alive = icmp ult i64 %outcome, 2
  %goes_on = or i1 %is_alive, %is_merge
  %is_worth_it = and i1 %any_left, %goes_on
  br i1 %is_worth_it, label %claim, label %exhausted
claim:
  %claimed = atomicrmw add ptr %cursor, i64 1 monotonic
  %got_one = icmp ult i64 %claimed, %end
  br i1 %got_one, label %run, label %exhausted
run:
  %spread = mul i64 %claimed, %phases
  %index = add i64 %spread, %phase
  %first = mul i64 %index, %chunk
  %full = add i64 %first, %chunk
  %last = call i64 @llvm.umin.i64(i64 %full, i64 %units)
  call void @run_chunk(ptr %kernel, ptr %args, ptr %sums, ptr %worker, i64 %first, i64 %last)
  br label %peek
exhausted:
  %next = add i64 %visited, 1
  %more = icmp ult i64 %next, %workers
  br i1 %more, label %visit, label %done
done:
  ret void
}

define internal void @run_chunk(ptr %kernel, ptr %args, ptr %sums, ptr %worker, i64 %first, i64 %last) {
  %mode = call i32 @use_ieee_floats()
  call void %kernel(ptr %args, ptr %sums, ptr %worker, i64 %first, i64 %last)
  call void @restore_floats(i32 %mode)
  %blocks = getelementptr %Worker, ptr %worker, i32 0, i32 3
  call void @free_blocks(ptr %blocks)
  ret void
}

; The arguments as one worker uses them for adding: with the plan's private ranges moved into its own buffer.
define internal ptr @redirect(ptr %args, ptr %copy, i64 %bytes, i64 %number) #0 {
entry:
  %plan = load ptr, ptr %args
  %count_at = getelementptr %Plan, ptr %plan, i32 0, i32 6
  %count = load i64, ptr %count_at
  %product = mul i64 %count, %number
  %is_direct = icmp eq i64 %product, 0
  br i1 %is_direct, label %direct, label %duplicate
duplicate:
  call ptr @memcpy(ptr %copy, ptr %args, i64 %bytes)
  %buffer_at = getelementptr %Seat, ptr @seats, i64 %number, i32 4
  %buffer = load ptr, ptr %buffer_at
  br label %move
move:
  %k = phi i64 [0, %duplicate], [%next, %move]
  %private_at = getelementptr %Plan, ptr %plan, i32 0, i32 12, i64 %k
  %private = load %Private, ptr %private_at
  %argument = extractvalue %Private %private, 0
  %start = extractvalue %Private %private, 1
  %place = extractvalue %Private %private, 3
  %shift = sub i64 %place, %start
  %moved = getelementptr i8, ptr %buffer, i64 %shift
  %argument_at = getelementptr i8, ptr %copy, i64 %argument
  store ptr %moved, ptr %argument_at
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %move, label %done
done:
  ret ptr %copy
direct:
  ret ptr %args
}

; Cut each private range into as many parts as there are workers, and merge parts `first` to `last` of every buffer.
define internal void @merge_parts(ptr %args, ptr %sums, ptr %worker, i64 %first, i64 %last) #0 {
entry:
  %plan = load ptr, ptr %args
  %workers_at = getelementptr %Plan, ptr %plan, i32 0, i32 3
  %workers = load i64, ptr %workers_at
  %count_at = getelementptr %Plan, ptr %plan, i32 0, i32 6
  %count = load i64, ptr %count_at
  br label %range
range:
  %k = phi i64 [0, %entry], [%next, %merged]
  %private_at = getelementptr %Plan, ptr %plan, i32 0, i32 12, i64 %k
  %private = load %Private, ptr %private_at
  %argument = extractvalue %Private %private, 0
  %start = extractvalue %Private %private, 1
  %bytes = extractvalue %Private %private, 2
  %place = extractvalue %Private %private, 3
  %merge = extractvalue %Private %private, 4
  %share = udiv i64 %bytes, %workers
  %rounded = or i64 %share, 63
  %part = add i64 %rounded, 1
  %from = mul i64 %first, %part
  %full = mul i64 %last, %part
  %to = call i64 @llvm.umin.i64(i64 %full, i64 %bytes)
  %argument_at = getelementptr i8, ptr %args, i64 %argument
  %array = load ptr, ptr %argument_at
  %target = getelementptr i8, ptr %array, i64 %start
  %is_empty = icmp uge i64 %from, %to
  br i1 %is_empty, label %merged, label %seat
seat:
  %number = phi i64 [1, %range], [%next_number, %seat]
  %buffer_at = getelementptr %Seat, ptr @seats, i64 %number, i32 4
  %buffer = load ptr, ptr %buffer_at
  %source = getelementptr i8, ptr %buffer, i64 %place
  call void %merge(ptr %target, ptr %source, i64 %from, i64 %to)
  %next_number = add i64 %number, 1
  %more_seats = icmp ult i64 %next_number, %workers
  br i1 %more_seats, label %seat, label %merged
merged:
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %range, label %done
done:
  ret void
}
$merges

; In the child of a fork, the pool's threads are gone.
define void @forget_threads() #0 {
  call ptr @memset(ptr @seats, i32 0, i64 ptrtoint (ptr getelementptr (%Seat, ptr null, i64 $max_workers) to i64))
  store i64 0, ptr @busy
  store i64 0, ptr @open_job
  store i64 0, ptr @joined
  ret void
}

; Only the caller has Python's state. While a delegate works in its place, the caller checks for itself.
define internal void @poll_signals(ptr %job, i1 %is_wanted) #0 {
  %delegated_at = getelementptr %Job, ptr %job, i32 0, i32 13
  %delegated = load i64, ptr %delegated_at
  %is_caller = icmp eq i64 %delegated, 0
  %goes_ahead = and i1 %is_wanted, %is_caller
  call void @check_signals(ptr %job, i1 %goes_ahead)
  ret void
}

define internal void @check_signals(ptr %job, i1 %is_wanted) #0 {
entry:
  %outcome_at = getelementptr %Job, ptr %job, i32 0, i32 8
  %outcome = load atomic i64, ptr %outcome_at monotonic, align 8
  %is_calm = icmp ult i64 %outcome, 4
  %state_at = getelementptr %Job, ptr %job, i32 0, i32 9
  %state = load ptr, ptr %state_at
  %has_released = icmp ne ptr %state, null
  %is_possible = and i1 %is_calm, %has_released
  %goes_ahead = and i1 %is_wanted, %is_possible
  br i1 %goes_ahead, label %check, label %done
check:
  call void @PyEval_RestoreThread(ptr %state)
  %status = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %has_raised = icmp ne i32 %status, 0
  %raised = select i1 %has_raised, i64 4, i64 0
  atomicrmw umax ptr %outcome_at, i64 %raised monotonic
  br label %done
done:
  ret void
}
