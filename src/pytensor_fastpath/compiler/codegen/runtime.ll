; What every kernel may call. `threads.py` sets the two globals.
; $ulong stands for C's `unsigned long`, which has 32 bits on Windows.

@fastpath_main_thread = global $ulong 0
@fastpath_threads = global i64 1

declare ptr @malloc(i64)
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
declare ptr @PyGILState_GetThisThreadState()
declare i32 @PyGILState_Check()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare $ulong @PyThread_get_thread_ident()
declare $ulong @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare void @PyThread_free_lock(ptr)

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

; nutpie's threads are not Python's, and hold no GIL.
define void @fastpath_release_gil(ptr %owner) {
  %state = call ptr @PyGILState_GetThisThreadState()
  %is_foreign = icmp eq ptr %state, null
  br i1 %is_foreign, label %done, label %ask
ask:
  %answer = call i32 @PyGILState_Check()
  %holds = icmp ne i32 %answer, 0
  br i1 %holds, label %release, label %done
release:
  %saved = call ptr @PyEval_SaveThread()
  store ptr %saved, ptr %owner
  br label %done
done:
  ret void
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

; A parallel loop: its body, the body's frame, the number of steps, the next step, the threads
; at work, the lock that the last of them releases, and the status.
%Job = type {ptr, ptr, i64, i64, i64, ptr, i64}

define internal void @work(ptr %job) {
entry:
  %frame_place = getelementptr %Job, ptr %job, i32 0, i32 1
  %steps_place = getelementptr %Job, ptr %job, i32 0, i32 2
  %next = getelementptr %Job, ptr %job, i32 0, i32 3
  %working = getelementptr %Job, ptr %job, i32 0, i32 4
  %lock_place = getelementptr %Job, ptr %job, i32 0, i32 5
  %status_place = getelementptr %Job, ptr %job, i32 0, i32 6
  %body = load ptr, ptr %job
  %frame = load ptr, ptr %frame_place
  %steps = load i64, ptr %steps_place
  %lock = load ptr, ptr %lock_place
  br label %take
take:
  %step = atomicrmw add ptr %next, i64 1 seq_cst
  %is_left = icmp slt i64 %step, %steps
  br i1 %is_left, label %run, label %leave
run:
  %status = call i64 %body(ptr %frame, i64 %step, ptr %status_place)
  %failed = icmp ne i64 %status, 0
  br i1 %failed, label %stop, label %take
stop:
  ; The least wins, which is an interrupt if there is one.
  %other = atomicrmw min ptr %status_place, i64 %status seq_cst
  store atomic i64 %steps, ptr %next seq_cst, align 8
  br label %leave
leave:
  %others = atomicrmw sub ptr %working, i64 1 seq_cst
  %is_last = icmp eq i64 %others, 1
  %is_shared = icmp ne ptr %lock, null
  %wakes = and i1 %is_last, %is_shared
  br i1 %wakes, label %wake, label %done
wake:
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; Threads last for one loop, so a fork finds none. Only the main thread starts any: the others
; are a sampler's chains, which have the cores already.
define i64 @fastpath_in_parallel(ptr %body, ptr %frame, i64 %steps) {
entry:
  %job = alloca %Job
  %working = getelementptr %Job, ptr %job, i32 0, i32 4
  %lock_place = getelementptr %Job, ptr %job, i32 0, i32 5
  %status_place = getelementptr %Job, ptr %job, i32 0, i32 6
  %with_body = insertvalue %Job {ptr null, ptr null, i64 0, i64 0, i64 1, ptr null, i64 2147483647}, ptr %body, 0
  %with_frame = insertvalue %Job %with_body, ptr %frame, 1
  %whole = insertvalue %Job %with_frame, i64 %steps, 2
  store %Job %whole, ptr %job
  %allowed = load i64, ptr @fastpath_threads
  %threads = call i64 @llvm.smin.i64(i64 %allowed, i64 %steps)
  %are_several = icmp sgt i64 %threads, 1
  %is_main = call i1 @is_main_thread()
  %shares = and i1 %are_several, %is_main
  br i1 %shares, label %prepare, label %alone
prepare:
  %lock = call ptr @PyThread_allocate_lock()
  %has_lock = icmp ne ptr %lock, null
  br i1 %has_lock, label %take_lock, label %alone
take_lock:
  %taken = call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store ptr %lock, ptr %lock_place
  br label %start
start:
  %started = phi i64 [1, %take_lock], [%now, %start]
  %added = atomicrmw add ptr %working, i64 1 seq_cst
  %thread = call $ulong @PyThread_start_new_thread(ptr @work, ptr %job)
  %was_refused = icmp eq $ulong %thread, -1
  %refusals = zext i1 %was_refused to i64
  %corrected = atomicrmw sub ptr %working, i64 %refusals seq_cst
  %now = add i64 %started, 1
  %more = icmp slt i64 %now, %threads
  br i1 %more, label %start, label %together
together:
  call void @work(ptr %job)
  %woken = call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  call void @PyThread_free_lock(ptr %lock)
  br label %done
alone:
  call void @work(ptr %job)
  br label %done
done:
  %status = load i64, ptr %status_place
  %is_unset = icmp eq i64 %status, 2147483647
  %result = select i1 %is_unset, i64 0, i64 %status
  ret i64 %result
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
