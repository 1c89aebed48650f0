; Whether the chunks of a launch touch different elements, where only its index arrays can tell.
;
; Before the launch, a marker runs over the same chunks. Each sets a bit for each of its elements, in a map of its own.

; The marker, which is a kernel, or null; the maps, end to end; the 64-bit words of one, which are a power of two; and by
; how many bits to shift an element's offset to get its bit.
%Marks = type { ptr, ptr, i64, i64 }

define internal i1 @chunks_are_apart(ptr %job, ptr %marks, i64 %units, i64 %chunk, i64 %workers) {
entry:
  %fields = load %Marks, ptr %marks
  %marker = extractvalue %Marks %fields, 0
  %maps = extractvalue %Marks %fields, 1
  %words = extractvalue %Marks %fields, 2
  %is_known = icmp eq ptr %marker, null
  br i1 %is_known, label %known, label %mark
known:
  ret i1 true
mark:
  call void @share(ptr %job, ptr %marker, i64 %units, i64 %chunk, i64 %workers, i64 0, i64 1)
  br label %word
word:
  %at = phi i64 [0, %mark], [%next_at, %compared]
  %earlier = phi <8 x i64> [zeroinitializer, %mark], [%twice, %compared]
  br label %map
map:
  %first = phi i64 [0, %word], [%next_first, %map]
  %position = phi i64 [%at, %word], [%next_position, %map]
  %seen = phi <8 x i64> [zeroinitializer, %word], [%now_seen, %map]
  %so_far = phi <8 x i64> [%earlier, %word], [%twice, %map]
  %bits_at = getelementptr i64, ptr %maps, i64 %position
  %bits = load <8 x i64>, ptr %bits_at, align 8
  %again = and <8 x i64> %seen, %bits
  %twice = or <8 x i64> %so_far, %again
  %now_seen = or <8 x i64> %seen, %bits
  %next_position = add i64 %position, %words
  %next_first = add i64 %first, %chunk
  %more_maps = icmp ult i64 %next_first, %units
  br i1 %more_maps, label %map, label %compared
compared:
  %next_at = add i64 %at, 8
  %more_words = icmp ult i64 %next_at, %words
  br i1 %more_words, label %word, label %done
done:
  %all = bitcast <8 x i64> %twice to i512
  %are_apart = icmp eq i512 %all, 0
  ret i1 %are_apart
}
