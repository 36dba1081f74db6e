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
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @Py_DecRef(ptr)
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

; The entries of an argument in C order: where they lie, or in a copy that the owner holds.
define ptr @fastpath_contiguous(ptr %words, i64 %axes, i64 %size, ptr %owner) {
entry:
  %data = load ptr, ptr %words
  %lengths = getelementptr i64, ptr %words, i64 1
  %strides = getelementptr i64, ptr %lengths, i64 %axes
  br label %loop
loop:
  %left = phi i64 [%axes, %entry], [%axis, %loop]
  %expected = phi i64 [%size, %entry], [%bytes, %loop]
  %so_far = phi i1 [true, %entry], [%is_contiguous, %loop]
  %axis = sub i64 %left, 1
  %length_place = getelementptr i64, ptr %lengths, i64 %axis
  %stride_place = getelementptr i64, ptr %strides, i64 %axis
  %length = load i64, ptr %length_place
  %stride = load i64, ptr %stride_place
  %is_single = icmp eq i64 %length, 1
  %is_expected = icmp eq i64 %stride, %expected
  %fits = or i1 %is_single, %is_expected
  %is_contiguous = and i1 %so_far, %fits
  %bytes = mul i64 %expected, %length
  %more = icmp sgt i64 %axis, 0
  br i1 %more, label %loop, label %judge
judge:
  %is_empty = icmp eq i64 %bytes, 0
  %place = select i1 %is_empty, ptr %words, ptr %data  ; never null
  %serves = or i1 %is_contiguous, %is_empty
  br i1 %serves, label %as_it_is, label %allocate
as_it_is:
  ret ptr %place
allocate:
  %memory = call ptr @fastpath_allocate(ptr %owner, i64 %bytes, i1 false)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %done, label %fill
fill:
  %end = call ptr @copy(ptr %memory, ptr %data, i64 %axes, ptr %lengths, ptr %strides, i64 %size)
  br label %done
done:
  ret ptr %memory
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

define i32 @fastpath_check_signals() {
  %is_main = call i1 @is_main_thread()
  br i1 %is_main, label %check, label %skip
check:
  %before = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %before)
  ret i32 %status
skip:
  ret i32 0
}

; A parallel loop: its body, the body's frame, the number of steps, the next step, the threads
; at work, the lock that the last of them releases, and the status.
%Job = type {ptr, ptr, i64, i64, i64, ptr, i32}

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
  %status = call i32 %body(ptr %frame, i64 %step, ptr %status_place)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %stop, label %take
stop:
  ; The least wins, which is an interrupt if there is one.
  %other = atomicrmw min ptr %status_place, i32 %status seq_cst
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
define i32 @fastpath_in_parallel(ptr %body, ptr %frame, i64 %steps) {
entry:
  %job = alloca %Job
  %working = getelementptr %Job, ptr %job, i32 0, i32 4
  %lock_place = getelementptr %Job, ptr %job, i32 0, i32 5
  %status_place = getelementptr %Job, ptr %job, i32 0, i32 6
  %with_body = insertvalue %Job {ptr null, ptr null, i64 0, i64 0, i64 1, ptr null, i32 2147483647}, ptr %body, 0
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
  %status = load i32, ptr %status_place
  %is_unset = icmp eq i32 %status, 2147483647
  %result = select i1 %is_unset, i32 0, i32 %status
  ret i32 %result
}

; Hands a call that a kernel has declined to another version of it. See `versions.py`.
define i32 @fastpath_dispatch(ptr %head, i32 %status, ptr %words) {
entry:
  %call = alloca {i64, ptr}
  %reason = sext i32 %status to i64
  br label %advance
advance:
  %link = phi ptr [%head, %entry], [%head, %compiled], [%node, %candidate], [%node, %compare]
  %node = load atomic ptr, ptr %link acquire, align 8
  %is_end = icmp eq ptr %node, null
  br i1 %is_end, label %miss, label %candidate
candidate:
  %reason_place = getelementptr i64, ptr %node, i64 1
  %entry_place = getelementptr i64, ptr %node, i64 2
  %count_place = getelementptr i64, ptr %node, i64 3
  %pairs = getelementptr i64, ptr %node, i64 4
  %own_reason = load i64, ptr %reason_place
  %count = load i64, ptr %count_place
  %answers = icmp eq i64 %own_reason, %reason
  br i1 %answers, label %next_pair, label %advance
next_pair:
  %n = phi i64 [0, %candidate], [%after, %compare]
  %is_done = icmp eq i64 %n, %count
  br i1 %is_done, label %run, label %compare
compare:
  %pair = getelementptr [2 x i64], ptr %pairs, i64 %n
  %required_place = getelementptr i64, ptr %pair, i64 1
  %place = load i64, ptr %pair
  %required = load i64, ptr %required_place
  %word_place = getelementptr i64, ptr %words, i64 %place
  %word = load i64, ptr %word_place
  %after = add i64 %n, 1
  %matches = icmp eq i64 %word, %required
  br i1 %matches, label %next_pair, label %advance
run:
  %version = load ptr, ptr %entry_place
  %result = call i32 %version(ptr %words)
  ret i32 %result
miss:
  %object_place = getelementptr i64, ptr %head, i64 1
  %object = load ptr, ptr %object_place
  %with_reason = insertvalue {i64, ptr} poison, i64 %reason, 0
  %described = insertvalue {i64, ptr} %with_reason, ptr %words, 1
  store {i64, ptr} %described, ptr %call
  %before = call i32 @PyGILState_Ensure()
  %address = call ptr @PyLong_FromVoidPtr(ptr %call)
  %no_memory = icmp eq ptr %address, null
  br i1 %no_memory, label %answered, label %ask
ask:
  %answer = call ptr @PyObject_CallOneArg(ptr %object, ptr %address)
  br label %answered
answered:
  %none = phi ptr [null, %miss], [%answer, %ask]
  call void @Py_DecRef(ptr %address)
  call void @Py_DecRef(ptr %none)
  call void @PyGILState_Release(i32 %before)
  %raised = icmp eq ptr %none, null
  br i1 %raised, label %interrupted, label %compiled
compiled:
  br label %advance
interrupted:
  ret i32 -1
}
