
; The pool of threads that parallel loops share. `threads.py` sets the limit, and empties the pool
; after a fork. A loop gets helpers only while fewer threads than the limit are in any such loop,
; so a sampler's chains take the cores that the other chains leave idle.

@fastpath_thread_limit = global i64 1
@busy = internal global i64 0

; A helper's state is 0 if it has no thread, 1 if it is awake, 2 if it sleeps on its lock, and else
; the address of the job that it has been offered.
%Helper = type {i64, ptr}
@helpers = internal global [31 x %Helper] zeroinitializer

; A parallel loop: its body, the body's frame, the number of steps, the next step, the threads
; that have it, the lock that the last helper releases, and the status.
%Job = type {ptr, ptr, i64, i64, i64, ptr, i64}

declare i64 @llvm.smin.i64(i64, i64)
declare $ulong @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare void @PyThread_free_lock(ptr)

define void @fastpath_empty_pool() {
  store i64 0, ptr @busy
  store [31 x %Helper] zeroinitializer, ptr @helpers
  ret void
}

; A lock that is already taken, or null.
define internal ptr @taken_lock() {
  %lock = call ptr @PyThread_allocate_lock()
  %is_null = icmp eq ptr %lock, null
  br i1 %is_null, label %done, label %take
take:
  %taken = call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done
done:
  ret ptr %lock
}

; Runs steps until none is left. A helper also leaves once another thread needs its core.
define internal void @work(ptr %job, i1 %is_helper) {
entry:
  %frame_place = getelementptr %Job, ptr %job, i32 0, i32 1
  %steps_place = getelementptr %Job, ptr %job, i32 0, i32 2
  %next = getelementptr %Job, ptr %job, i32 0, i32 3
  %status_place = getelementptr %Job, ptr %job, i32 0, i32 6
  %body = load ptr, ptr %job
  %frame = load ptr, ptr %frame_place
  %steps = load i64, ptr %steps_place
  br label %look
look:
  %busy = load atomic i64, ptr @busy monotonic, align 8
  %limit = load atomic i64, ptr @fastpath_thread_limit monotonic, align 8
  %is_crowded = icmp sgt i64 %busy, %limit
  %yields = and i1 %is_crowded, %is_helper
  br i1 %yields, label %done, label %take
take:
  %step = atomicrmw add ptr %next, i64 1 seq_cst
  %is_left = icmp slt i64 %step, %steps
  br i1 %is_left, label %run, label %done
run:
  %status = call i64 %body(ptr %frame, i64 %step, ptr %status_place)
  %failed = icmp ne i64 %status, 0
  br i1 %failed, label %stop, label %look
stop:
  ; The least wins, which is an interrupt if there is one.
  %other = atomicrmw min ptr %status_place, i64 %status seq_cst
  store atomic i64 %steps, ptr %next seq_cst, align 8
  br label %done
done:
  ret void
}

; Gives a job up, and returns whether no other thread has it.
define internal i1 @leave(ptr %job) {
  %holders = getelementptr %Job, ptr %job, i32 0, i32 4
  %busy = atomicrmw sub ptr @busy, i64 1 seq_cst
  %before = atomicrmw sub ptr %holders, i64 1 seq_cst
  %is_last = icmp eq i64 %before, 1
  ret i1 %is_last
}

; A helper's thread. It ends after a second without work.
define internal void @serve(ptr %helper) {
entry:
  %lock_place = getelementptr %Helper, ptr %helper, i32 0, i32 1
  %lock = load ptr, ptr %lock_place
  br label %claim
claim:
  %offer = atomicrmw xchg ptr %helper, i64 1 seq_cst
  %was_withdrawn = icmp eq i64 %offer, 1
  br i1 %was_withdrawn, label %idle, label %help
idle:
  store atomic i64 2, ptr %helper seq_cst, align 8
  br label %sleep
help:
  %job = inttoptr i64 %offer to ptr
  %end_place = getelementptr %Job, ptr %job, i32 0, i32 5
  %end = load ptr, ptr %end_place
  call void @work(ptr %job, i1 true)
  ; Before the job ends, so that the caller's next loop finds this helper free.
  store atomic i64 2, ptr %helper seq_cst, align 8
  %is_last = call i1 @leave(ptr %job)
  br i1 %is_last, label %wake_caller, label %sleep
wake_caller:
  call void @PyThread_release_lock(ptr %end)
  br label %sleep
sleep:
  %answer = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 1000000, i32 0)
  %was_woken = icmp eq i32 %answer, 1
  br i1 %was_woken, label %claim, label %retire
retire:
  %swap = cmpxchg ptr %helper, i64 2, i64 0 seq_cst seq_cst
  %has_retired = extractvalue {i64, i1} %swap, 1
  br i1 %has_retired, label %done, label %sleep
done:
  call void @PyThread_free_lock(ptr %lock)
  ret void
}

; Offers a job to a helper, whose thread is started if need be. Returns whether it was free.
define internal i1 @offer(ptr %helper, i64 %job) {
entry:
  %lock_place = getelementptr %Helper, ptr %helper, i32 0, i32 1
  %waking = cmpxchg ptr %helper, i64 2, i64 %job seq_cst seq_cst
  %slept = extractvalue {i64, i1} %waking, 1
  br i1 %slept, label %wake, label %reserve
wake:
  %its_lock = load ptr, ptr %lock_place
  call void @PyThread_release_lock(ptr %its_lock)
  ret i1 true
reserve:
  %starting = cmpxchg ptr %helper, i64 0, i64 %job seq_cst seq_cst
  %had_no_thread = extractvalue {i64, i1} %starting, 1
  br i1 %had_no_thread, label %prepare, label %refuse
prepare:
  %lock = call ptr @taken_lock()
  store ptr %lock, ptr %lock_place
  %has_no_lock = icmp eq ptr %lock, null
  br i1 %has_no_lock, label %undo, label %start
start:
  %thread = call $ulong @PyThread_start_new_thread(ptr @serve, ptr %helper)
  %was_refused = icmp eq $ulong %thread, -1
  br i1 %was_refused, label %free_lock, label %started
started:
  ret i1 true
free_lock:
  call void @PyThread_free_lock(ptr %lock)
  br label %undo
undo:
  store atomic i64 0, ptr %helper seq_cst, align 8
  br label %refuse
refuse:
  ret i1 false
}

; Offers a job to helpers among the first `count`, while cores are idle and steps are left over.
define internal void @recruit(ptr %job, i64 %count, i64 %limit) {
entry:
  %holders = getelementptr %Job, ptr %job, i32 0, i32 4
  %steps_place = getelementptr %Job, ptr %job, i32 0, i32 2
  %steps = load i64, ptr %steps_place
  %address = ptrtoint ptr %job to i64
  br label %reserve
reserve:
  %n = phi i64 [0, %entry], [%later, %go_on]
  %others = atomicrmw add ptr @busy, i64 1 seq_cst
  %held = atomicrmw add ptr %holders, i64 1 seq_cst
  %has_core = icmp slt i64 %others, %limit
  %has_step = icmp slt i64 %held, %steps
  %is_wanted = and i1 %has_core, %has_step
  br i1 %is_wanted, label %ask, label %undo
ask:
  %helper = getelementptr %Helper, ptr @helpers, i64 %n
  %was_free = call i1 @offer(ptr %helper, i64 %address)
  br i1 %was_free, label %go_on, label %undo
undo:
  %unused = call i1 @leave(ptr %job)
  br label %go_on
go_on:
  %later = add i64 %n, 1
  %are_more = icmp slt i64 %later, %count
  %continues = and i1 %are_more, %is_wanted
  br i1 %continues, label %reserve, label %done
done:
  ret void
}

; Takes back the offers that no helper has woken to, so that nobody waits for those.
define internal void @withdraw(ptr %job, i64 %count) {
entry:
  %address = ptrtoint ptr %job to i64
  br label %try
try:
  %n = phi i64 [0, %entry], [%later, %go_on]
  %helper = getelementptr %Helper, ptr @helpers, i64 %n
  %swap = cmpxchg ptr %helper, i64 %address, i64 1 seq_cst seq_cst
  %was_open = extractvalue {i64, i1} %swap, 1
  br i1 %was_open, label %undo, label %go_on
undo:
  %unused = call i1 @leave(ptr %job)
  br label %go_on
go_on:
  %later = add i64 %n, 1
  %are_more = icmp slt i64 %later, %count
  br i1 %are_more, label %try, label %done
done:
  ret void
}

define i64 @fastpath_in_parallel(ptr %body, ptr %frame, i64 %steps) {
entry:
  %job = alloca %Job
  %end_place = getelementptr %Job, ptr %job, i32 0, i32 5
  %status_place = getelementptr %Job, ptr %job, i32 0, i32 6
  %with_body = insertvalue %Job {ptr null, ptr null, i64 0, i64 0, i64 1, ptr null, i64 2147483647}, ptr %body, 0
  %with_frame = insertvalue %Job %with_body, ptr %frame, 1
  %whole = insertvalue %Job %with_frame, i64 %steps, 2
  store %Job %whole, ptr %job
  %limit = load atomic i64, ptr @fastpath_thread_limit monotonic, align 8
  %are_several = icmp sgt i64 %steps, 1
  %may_share = icmp sgt i64 %limit, 1
  %shares = and i1 %are_several, %may_share
  br i1 %shares, label %prepare, label %alone
prepare:
  %end = call ptr @taken_lock()
  store ptr %end, ptr %end_place
  %has_no_lock = icmp eq ptr %end, null
  br i1 %has_no_lock, label %alone, label %together
together:
  %others = atomicrmw add ptr @busy, i64 1 seq_cst
  %threads = call i64 @llvm.smin.i64(i64 %limit, i64 32)
  %count = sub i64 %threads, 1
  call void @recruit(ptr %job, i64 %count, i64 %limit)
  call void @work(ptr %job, i1 false)
  call void @withdraw(ptr %job, i64 %count)
  %is_last = call i1 @leave(ptr %job)
  br i1 %is_last, label %free_lock, label %wait
wait:
  %woken = call i32 @PyThread_acquire_lock(ptr %end, i32 1)
  br label %free_lock
free_lock:
  call void @PyThread_free_lock(ptr %end)
  br label %done
alone:
  call void @work(ptr %job, i1 false)
  br label %done
done:
  %status = load i64, ptr %status_place
  %is_unset = icmp eq i64 %status, 2147483647
  %result = select i1 %is_unset, i64 0, i64 %status
  ret i64 %result
}
