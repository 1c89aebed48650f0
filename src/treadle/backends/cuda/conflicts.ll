; The conflict table. Recording an access returns a `Verdict`: see conflicts.py.
;
; A hash table has an entry {i64 key, i32 first thread, i32 flags, i64 top priority} for each scalar that has been touched.
; The flags are the kinds of access so far, and 64 once a second thread has come. Loads commute with each other, and so
; do adds. The last thread to set a flag sees all of them, so whether a race is found does not depend on timing.
; Neighbouring keys stay neighbours in groups of 32, for the sake of the cache. A full table counts as a race, and
; with no table nothing is recorded.

define internal i32 @record_access(i64 %table, i64 %groups, i64 %key, i32 %thread, i32 %kind, i64 %priority) nounwind {
entry:
  %group = lshr i64 %key, 5
  %within = and i64 %key, 31
  %mask = sub i64 %groups, 1
  %has_no_table = icmp eq i64 %groups, 0
  br i1 %has_no_table, label %independent, label %probe
probe:
  %attempt = phi i32 [0, %entry], [%attempts, %taken]
  %state = phi i64 [%group, %entry], [%mixed, %taken]
  %product = mul i64 %state, -7046029254386353131
  %high = lshr i64 %product, 29
  %mixed = xor i64 %product, %high
  %chosen = and i64 %mixed, %mask
  %first = shl i64 %chosen, 5
  %slot = or i64 %first, %within
  %offset = mul i64 %slot, 24
  %address = add i64 %table, %offset
  %key_at = inttoptr i64 %address to ptr addrspace(1)
  %swap = cmpxchg ptr addrspace(1) %key_at, i64 0, i64 %key syncscope("device") monotonic monotonic, align 8
  %held = extractvalue {i64, i1} %swap, 0
  %was_free = icmp eq i64 %held, 0
  %is_own = icmp eq i64 %held, %key
  %is_found = or i1 %was_free, %is_own
  br i1 %is_found, label %found, label %taken
taken:
  %attempts = add i32 %attempt, 1
  %is_full = icmp eq i32 %attempts, 200
  br i1 %is_full, label %raced, label %probe
found:
  %thread_at = getelementptr i8, ptr addrspace(1) %key_at, i64 8
  %flags_at = getelementptr i8, ptr addrspace(1) %key_at, i64 12
  %visit = cmpxchg ptr addrspace(1) %thread_at, i32 0, i32 %thread syncscope("device") monotonic monotonic, align 4
  %earlier = extractvalue {i32, i1} %visit, 0
  %was_visited = icmp ne i32 %earlier, 0
  %is_other = icmp ne i32 %earlier, %thread
  %is_second = and i1 %was_visited, %is_other
  %second = select i1 %is_second, i32 64, i32 0
  %own = or i32 %kind, %second
  %others = atomicrmw or ptr addrspace(1) %flags_at, i32 %own syncscope("device") monotonic, align 4
  %flags = or i32 %others, %own
  %priority_at = getelementptr i8, ptr addrspace(1) %key_at, i64 16
  %best = atomicrmw umax ptr addrspace(1) %priority_at, i64 %priority syncscope("device") monotonic, align 8
  %is_alone = icmp ult i32 %flags, 64
  br i1 %is_alone, label %independent, label %shared
shared:
  switch i32 %flags, label %raced [
    i32 65, label %independent
    i32 66, label %independent
    i32 68, label %contested
    i32 72, label %contested
    i32 80, label %contested
  ]
contested:
  %is_superseded = icmp ugt i64 %best, %priority
  %verdict = select i1 %is_superseded, i32 6, i32 2
  ret i32 %verdict
raced:
  ret i32 1
independent:
  ret i32 0
}
