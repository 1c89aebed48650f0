; What kernels call at run time, and the kernel that moves bytes. The types are those of pool.ll.

; How often kernels have printed, and how often they had when the C library's buffers were last flushed.
@prints = internal global i64 0, align 128
@flushed = internal global i64 0

; A flush for each line would take longer than most kernels. One comes when launches end, and at each poll.
define void @treadle_printed() #0 {
  atomicrmw add ptr @prints, i64 1 release
  ret void
}

define internal void @flush_output() {
entry:
  %prints = load atomic i64, ptr @prints acquire, align 8
  %flushed = load atomic i64, ptr @flushed acquire, align 8
  %is_empty = icmp eq i64 %prints, %flushed
  br i1 %is_empty, label %done, label %flush
flush:
  call i32 @fflush(ptr null)
  store atomic i64 %prints, ptr @flushed release, align 8
  br label %done
done:
  ret void
}

; Return how much more work to do before the next poll, or 0 if the launch has ended.
define i64 @treadle_poll(ptr %worker) #0 {
  %job = load ptr, ptr %worker
  %number_at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %number = load i64, ptr %number_at
  %is_caller = icmp eq i64 %number, 0
  call void @flush_output()
  call void @poll_signals(ptr %job, i1 %is_caller)
  %outcome_at = getelementptr %Job, ptr %job, i32 0, i32 8
  %outcome = load atomic i64, ptr %outcome_at monotonic, align 8
  %is_alive = icmp ult i64 %outcome, 2
  %fuel = select i1 %is_alive, i64 $fuel, i64 0
  ret i64 %fuel
}

; Record a failed check. The lowest bit of `site` says whether it ends the launch, and `lanes` has a bit for each lane.
; Of the faults of one launch, that of least `rank` is kept, which one worker alone would have met first.
define void @treadle_fail(ptr %worker, i64 %site, i64 %unit, i64 %rank, i64 %lanes, ptr %values, ptr %sizes) #0 {
entry:
  %job = load ptr, ptr %worker
  %stops = and i64 %site, 1
  %outcome = add i64 %stops, 1
  %outcome_at = getelementptr %Job, ptr %job, i32 0, i32 8
  %lock = getelementptr %Job, ptr %job, i32 0, i32 12
  br label %wait
wait:
  %was_locked = atomicrmw xchg ptr %lock, i64 1 acquire
  %is_mine = icmp eq i64 %was_locked, 0
  br i1 %is_mine, label %compare, label %wait
compare:
  %before = atomicrmw umax ptr %outcome_at, i64 %outcome monotonic
  %is_first = icmp ult i64 %before, %outcome
  %position_at = getelementptr %Job, ptr %job, i32 0, i32 11
  %position = load i64, ptr %position_at
  %fault_at = getelementptr %Job, ptr %job, i32 0, i32 10, i64 %stops
  %other = load %Fault, ptr %fault_at
  %other_position = extractvalue %Fault %other, 5
  %other_rank = extractvalue %Fault %other, 6
  %is_same_launch = icmp eq i64 %position, %other_position
  %is_less = icmp slt i64 %rank, %other_rank
  %is_earlier = and i1 %is_same_launch, %is_less
  %is_kept = or i1 %is_first, %is_earlier
  br i1 %is_kept, label %record, label %done
record:
  %lane = call i64 @llvm.cttz.i64(i64 %lanes, i1 true)
  %value_at = getelementptr i64, ptr %values, i64 %lane
  %value = load i64, ptr %value_at
  %size_at = getelementptr i64, ptr %sizes, i64 %lane
  %size = load i64, ptr %size_at
  %number = lshr i64 %site, 1
  %fault1 = insertvalue %Fault poison, i64 %number, 0
  %fault2 = insertvalue %Fault %fault1, i64 %unit, 1
  %fault3 = insertvalue %Fault %fault2, i64 %lane, 2
  %fault4 = insertvalue %Fault %fault3, i64 %value, 3
  %fault5 = insertvalue %Fault %fault4, i64 %size, 4
  %fault6 = insertvalue %Fault %fault5, i64 %position, 5
  %fault = insertvalue %Fault %fault6, i64 %rank, 6
  store %Fault %fault, ptr %fault_at
  br label %done
done:
  store atomic i64 0, ptr %lock release, align 8
  ret void
}

; Make the table in `cell` hold frame `index`, in a new block that joins the list at `owner`. Return 0 for no memory.
define i64 @treadle_grow(ptr %worker, ptr %owner, ptr %cell, i64 %index, i64 %frame_size) #0 {
entry:
  %doubled = shl i64 %index, 1
  %capacity = add i64 %doubled, 8
  %frames_size = mul i64 %capacity, %frame_size
  %bytes = add i64 %frames_size, 128
  %block = call ptr @calloc(i64 %bytes, i64 1)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %exhausted, label %move
move:
  %others = atomicrmw xchg ptr %owner, ptr %block monotonic
  store ptr %others, ptr %block
  %address = ptrtoint ptr %block to i64
  %past = add i64 %address, 127
  %aligned = and i64 %past, -64
  %frames = inttoptr i64 %aligned to ptr
  %capacity_at = getelementptr i64, ptr %cell, i64 1
  %old_frames = load ptr, ptr %cell, align 1
  %old_capacity = load i64, ptr %capacity_at, align 1
  %old_size = mul i64 %old_capacity, %frame_size
  call ptr @memcpy(ptr %frames, ptr %old_frames, i64 %old_size)
  store ptr %frames, ptr %cell, align 1
  store i64 %capacity, ptr %capacity_at, align 1
  ret i64 1
exhausted:
  %job = load ptr, ptr %worker
  %outcome_at = getelementptr %Job, ptr %job, i32 0, i32 8
  atomicrmw umax ptr %outcome_at, i64 3 monotonic
  ret i64 0
}

define void @free_blocks(ptr %owner) {
entry:
  br label %test
test:
  %block = load ptr, ptr %owner
  %is_end = icmp eq ptr %block, null
  br i1 %is_end, label %done, label %release
release:
  %rest = load ptr, ptr %block
  store ptr %rest, ptr %owner
  call void @free(ptr %block)
  br label %test
done:
  ret void
}

; A kernel that moves bytes. After the usual two, its arguments are a target, a source and a size for each unit.
; A null source stands for zeros.
define void @move(ptr %args, ptr %sums, ptr %worker, i64 %first, i64 %last) {
entry:
  %pieces = getelementptr ptr, ptr %args, i64 2
  br label %range
range:
  %k = phi i64 [%first, %entry], [%next, %moved]
  %piece_at = getelementptr { ptr, ptr, i64 }, ptr %pieces, i64 %k
  %piece = load { ptr, ptr, i64 }, ptr %piece_at
  %target = extractvalue { ptr, ptr, i64 } %piece, 0
  %source = extractvalue { ptr, ptr, i64 } %piece, 1
  %bytes = extractvalue { ptr, ptr, i64 } %piece, 2
  %is_zeros = icmp eq ptr %source, null
  br i1 %is_zeros, label %clear, label %copy
clear:
  call ptr @memset(ptr %target, i32 0, i64 %bytes)
  br label %moved
copy:
  call ptr @memmove(ptr %target, ptr %source, i64 %bytes)
  br label %moved
moved:
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %last
  br i1 %more, label %range, label %done
done:
  ret void
}
