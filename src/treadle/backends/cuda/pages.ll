; A pool of pages that a kernel allots from: a hash table of keys, in which a key's slot is the number of its page.
;
; `find_page` returns twice that number, plus 1 if this thread has just claimed the page. It returns -1 if there is no
; room, or if the key is absent and may not be claimed. A key is never 0, which marks a free slot.

define internal i64 @find_page(i64 %keys, i64 %pages, i64 %key, i1 %may_claim) nounwind {
entry:
  br label %probe
probe:
  %attempt = phi i32 [0, %entry], [%attempts, %taken]
  %state = phi i64 [%key, %entry], [%mixed, %taken]
  %product = mul i64 %state, -7046029254386353131
  %high = lshr i64 %product, 32
  %mixed = xor i64 %product, %high
  %scaled = mul i64 %high, %pages
  %page = lshr i64 %scaled, 32
  %doubled = shl i64 %page, 1
  %offset = shl i64 %page, 3
  %address = add i64 %keys, %offset
  %slot = inttoptr i64 %address to ptr addrspace(1)
  %seen = load volatile i64, ptr addrspace(1) %slot, align 8
  %looks_free = icmp eq i64 %seen, 0
  br i1 %looks_free, label %free, label %compare
free:
  br i1 %may_claim, label %claim, label %none
claim:
  %swap = cmpxchg ptr addrspace(1) %slot, i64 0, i64 %key syncscope("device") monotonic monotonic, align 8
  %before = extractvalue {i64, i1} %swap, 0
  %has_won = icmp eq i64 %before, 0
  br i1 %has_won, label %claimed, label %compare
compare:
  %held = phi i64 [%seen, %probe], [%before, %claim]
  %is_own = icmp eq i64 %held, %key
  br i1 %is_own, label %found, label %taken
taken:
  %attempts = add i32 %attempt, 1
  %is_full = icmp eq i32 %attempts, 256
  br i1 %is_full, label %none, label %probe, !llvm.loop !2
claimed:
  %marked = or i64 %doubled, 1
  ret i64 %marked
found:
  ret i64 %doubled
none:
  ret i64 -1
}

; The assembler would unroll the probes a hundredfold.
!2 = distinct !{!2, !3}
!3 = !{!"llvm.loop.unroll.disable"}
