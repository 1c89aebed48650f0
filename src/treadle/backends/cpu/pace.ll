; Serial/parallel autotuning, and timing for the profiler.
;
; Whether a short launch is faster in parallel depends on how far apart the cores are and on what else they are
; doing, which no model knows and which changes while a program runs. So each plan is timed in both modes, in windows
; of a few launches. It keeps to the faster mode, and tries the other once the time since the last trial pays for one.

; Whether launches run serially now; of this window: the launches, their ticks, the slowest one's; the ticks since the
; last change; the ticks of one launch, parallel and serial, or 0 before that has been tried.
%Pace = type { i64, i64, i64, i64, i64, [2 x i64] }

define internal void @keep_pace(ptr %pace, i64 %ticks, i64 %workers) #0 {
entry:
  %head = load [5 x i64], ptr %pace
  %mode = extractvalue [5 x i64] %head, 0
  %earlier = extractvalue [5 x i64] %head, 1
  %earlier_ticks = extractvalue [5 x i64] %head, 2
  %earlier_slowest = extractvalue [5 x i64] %head, 3
  %earlier_credit = extractvalue [5 x i64] %head, 4
  %launches = add i64 %earlier, 1
  %total = add i64 %earlier_ticks, %ticks
  %slowest = call i64 @llvm.smax.i64(i64 %earlier_slowest, i64 %ticks)
  %credit = add i64 %earlier_credit, %ticks
  %head1 = insertvalue [5 x i64] %head, i64 %launches, 1
  %head2 = insertvalue [5 x i64] %head1, i64 %total, 2
  %head3 = insertvalue [5 x i64] %head2, i64 %slowest, 3
  %head4 = insertvalue [5 x i64] %head3, i64 %credit, 4
  store [5 x i64] %head4, ptr %pace
  %other_mode = xor i64 %mode, 1
  %other_at = getelementptr %Pace, ptr %pace, i32 0, i32 5, i64 %other_mode
  %other = load i64, ptr %other_at
  ; The slowest launch does not count: it woke the workers, moved the data or was interrupted.
  %trimmed = sub i64 %total, %slowest
  %is_known = icmp ne i64 %other, 0
  %other_window = mul i64 %other, $window
  %is_behind = icmp sgt i64 %trimmed, %other_window
  %has_lost = and i1 %is_known, %is_behind
  %is_full = icmp eq i64 %launches, $window
  %has_ended = or i1 %is_full, %has_lost
  br i1 %has_ended, label %judge, label %done
judge:
  %own = sdiv i64 %trimmed, %earlier
  %own_at = getelementptr %Pace, ptr %pace, i32 0, i32 5, i64 %mode
  store i64 %own, ptr %own_at
  %counts_at = getelementptr %Pace, ptr %pace, i32 0, i32 1
  store [3 x i64] zeroinitializer, ptr %counts_at
  %most = mul i64 %own, %workers
  %guess = sdiv i64 %most, 32
  %measured = sub i64 %other, %own
  %bounded = call i64 @llvm.smin.i64(i64 %measured, i64 %most)
  %loss = select i1 %is_known, i64 %bounded, i64 %guess
  %price = mul i64 %loss, $launches_to_pay_for_a_trial
  %can_afford = icmp sgt i64 %credit, %price
  %is_short = icmp slt i64 %most, $ticks_of_a_long_launch
  %is_serial = icmp ne i64 %mode, 0
  %may_change = or i1 %is_short, %is_serial
  %changes = and i1 %can_afford, %may_change
  br i1 %changes, label %change, label %done
change:
  %fresh = insertvalue [5 x i64] zeroinitializer, i64 %other_mode, 0
  store [5 x i64] %fresh, ptr %pace
  br label %done
done:
  ret void
}

; For a profile: the capacity, which is 0 unless one is being taken, the count, and the code and ticks of each launch.
@timings = global { i64, i64, ptr } zeroinitializer

define internal void @run_timed(ptr %job, ptr %args) {
entry:
  %capacity = load atomic i64, ptr @timings monotonic, align 8
  %is_wanted = icmp ne i64 %capacity, 0
  br i1 %is_wanted, label %timed, label %plain
plain:
  call void @run_plan(ptr %job, ptr %args)
  ret void
timed:
  %start = call i64 @ticks()
  call void @run_plan(ptr %job, ptr %args)
  %end = call i64 @ticks()
  %position = atomicrmw add ptr getelementptr (i64, ptr @timings, i64 1), i64 1 monotonic
  %fits = icmp ult i64 %position, %capacity
  br i1 %fits, label %note, label %done
note:
  %plan = load ptr, ptr %args
  %code = load i64, ptr %plan
  %elapsed = sub i64 %end, %start
  %half = insertvalue [2 x i64] poison, i64 %code, 0
  %whole = insertvalue [2 x i64] %half, i64 %elapsed, 1
  %entries = load ptr, ptr getelementptr (i64, ptr @timings, i64 2)
  %place = getelementptr [2 x i64], ptr %entries, i64 %position
  store [2 x i64] %whole, ptr %place
  br label %done
done:
  ret void
}
