; What every kernel may call. `threads.py` sets the global.
; $ulong stands for C's `unsigned long`, which has 32 bits on Windows.

@fastpath_main_thread = global $ulong 0

declare ptr @malloc(i64)
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare $ulong @PyThread_get_thread_ident()

; Memory that starts at a cache line, or null. It takes the place of what the owner held.
define ptr @fastpath_allocate(ptr %owner, i64 %bytes, i1 %is_zeroed) {
  %old = load ptr, ptr %owner
  call void @free(ptr %old)
  %padded = add i64 %bytes, 64
  br i1 %is_zeroed, label %zeroed, label %plain
zeroed:
  %zeros = call ptr @calloc(i64 %padded, i64 1)
  br label %done
plain:
  %memory = call ptr @malloc(i64 %padded)
  br label %done
done:
  %new = phi ptr [%zeros, %zeroed], [%memory, %plain]
  store ptr %new, ptr %owner
  %address = ptrtoint ptr %new to i64
  %beyond = add i64 %address, 63
  %line = and i64 %beyond, -64
  %aligned = inttoptr i64 %line to ptr
  ret ptr %aligned
}

; Copies `axes` axes in C order, and returns the end of what it wrote.
define internal ptr @copy(ptr %to, ptr %from, i64 %axes, ptr %lengths, ptr %strides, i64 %size) {
entry:
  %length = load i64, ptr %lengths
  %stride = load i64, ptr %strides
  %rest = sub i64 %axes, 1
  %later_lengths = getelementptr i64, ptr %lengths, i64 1
  %later_strides = getelementptr i64, ptr %strides, i64 1
  %is_last = icmp eq i64 %rest, 0
  %way = select i1 %is_last, i64 %size, i64 0
  br label %loop
loop:
  %n = phi i64 [0, %entry], [%next, %copied]
  %target = phi ptr [%to, %entry], [%end, %copied]
  %offset = mul i64 %n, %stride
  %source = getelementptr i8, ptr %from, i64 %offset
  %after = getelementptr i8, ptr %target, i64 %size
  switch i64 %way, label %bytes [i64 0, label %deeper  i64 8, label %word]
deeper:
  %written = call ptr @copy(ptr %target, ptr %source, i64 %rest, ptr %later_lengths, ptr %later_strides, i64 %size)
  br label %copied
word:
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 8, i1 false)
  br label %copied
bytes:
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %size, i1 false)
  br label %copied
copied:
  %end = phi ptr [%written, %deeper], [%after, %word], [%after, %bytes]
  %next = add i64 %n, 1
  %more = icmp slt i64 %next, %length
  br i1 %more, label %loop, label %done
done:
  ret ptr %end
}

; Copies an array that is not empty. The words are its address, lengths and strides in bytes.
define i64 @fastpath_copy(ptr %to, ptr %words, i64 %axes, i64 %size) {
  %data = load ptr, ptr %words
  %lengths = getelementptr i64, ptr %words, i64 1
  %strides = getelementptr i64, ptr %lengths, i64 %axes
  %end = call ptr @copy(ptr %to, ptr %data, i64 %axes, ptr %lengths, ptr %strides, i64 %size)
  ret i64 0
}

define void @fastpath_regain_gil(ptr %saved) {
  %was_kept = icmp eq ptr %saved, null
  br i1 %was_kept, label %done, label %regain
regain:
  call void @PyEval_RestoreThread(ptr %saved)
  br label %done
done:
  ret void
}

define internal i1 @is_main_thread() {
  %main = load $ulong, ptr @fastpath_main_thread
  %own = call $ulong @PyThread_get_thread_ident()
  %is_main = icmp eq $ulong %own, %main
  ret i1 %is_main
}

define i64 @fastpath_check_signals() {
  %is_main = call i1 @is_main_thread()
  br i1 %is_main, label %check, label %skip
check:
  %before = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %before)
  %wide = sext i32 %status to i64
  ret i64 %wide
skip:
  ret i64 0
}

; The place of an access, if that lies between the two addresses. Else harmless memory, and a note.
@spare = internal global [512 x i8] zeroinitializer
@has_strayed = internal global i64 0

define ptr @fastpath_checked(ptr %place, i64 %bytes, i64 %low, i64 %high) {
  %first = ptrtoint ptr %place to i64
  %end = add i64 %first, %bytes
  %is_below = icmp slt i64 %first, %low
  %is_above = icmp sgt i64 %end, %high
  %strays = or i1 %is_below, %is_above
  br i1 %strays, label %outside, label %inside
inside:
  ret ptr %place
outside:
  store atomic i64 1, ptr @has_strayed seq_cst, align 8
  ret ptr @spare
}

define i64 @fastpath_has_strayed() {
  %answer = atomicrmw xchg ptr @has_strayed, i64 0 seq_cst
  ret i64 %answer
}
