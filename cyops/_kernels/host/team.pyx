# The only parallel region. Each thread works in the kernels' floating-point mode.
#
# A team is slower than one thread if busy processes hold up its members, or if they share a core.
# So each calling thread compares the time that a team took with the CPU time of the team's work,
# which is about what one thread would have needed. Once its teams have lost more than a few
# milliseconds in all, it works alone for a while, and for longer each time that they lose again.
# No result depends on who does the work.

from cython.parallel cimport prange
from libc.stdint cimport uint64_t

from cyops._kernels.base.system cimport *

cdef extern from "host.h" nogil:
    int omp_get_num_threads()

cdef extern from * nogil:
    """
    typedef struct { double waited, lost, backoff, alone_until; } ThreadTimes;
    static _Thread_local ThreadTimes this_thread;
    """
    ctypedef struct ThreadTimes:
        double waited   # CPU seconds that this thread has spent at barriers
        double lost     # seconds that its teams have lost, less what they have gained since
        double backoff  # seconds of working alone for each second lost beyond TOLERATED_LOSS
        double alone_until
    ThreadTimes this_thread

cdef double TOLERATED_LOSS = 0.005  # seconds, so that a hiccup changes nothing
cdef double MOST_BACKOFF = 16       # so that trying a team again adds a sixteenth, at most
cdef double LONGEST_ALONE = 5       # seconds

cdef bint is_insistent = False
cdef atomic_llong most_threads = 1


def largest_team():
    return atomic_exchange(&most_threads, 1)


def insist_on_threads(bint insist):
    global is_insistent
    is_insistent = insist


cdef inline bint works_alone(int threads) noexcept nogil:
    """Whether a call should run on the calling thread, without a parallel region.

    A region costs 2 microseconds even when it has one thread.
    """
    return threads == 1 or (wall_seconds() < this_thread.alone_until and not is_insistent)


cdef void judge_team(double start, double work_seconds) noexcept nogil:
    """Decides whether, and until when, the next calls work alone."""
    cdef double now = wall_seconds()
    this_thread.lost = max(0.0, this_thread.lost + now - start - work_seconds)
    cdef double excess = this_thread.lost - TOLERATED_LOSS
    if this_thread.lost == 0:
        this_thread.backoff = 0
    elif excess > 0:
        this_thread.backoff = min(max(0.25, 4 * this_thread.backoff), MOST_BACKOFF)
        this_thread.alone_until = now + min(this_thread.backoff * excess, LONGEST_ALONE)
        this_thread.lost = TOLERATED_LOSS


cdef void run_thread(TeamWork work, void* job, int thread, int threads) noexcept nogil:
    cdef uint64_t mode = get_float_mode()
    set_float_mode(KERNEL_FLOAT_MODE)
    work(job, thread, threads)
    set_float_mode(mode)


cdef void run_member(TeamWork work, void* job, int thread, atomic_llong* worked) noexcept nogil:
    """Adds the nanoseconds of its work to `worked`."""
    cdef int threads = omp_get_num_threads()
    if thread >= threads:  # a turn left over, as OpenMP has granted fewer threads
        return
    if thread == 0 and threads > atomic_load(&most_threads):
        atomic_store(&most_threads, threads)
    cdef double before = cpu_seconds() - this_thread.waited
    run_thread(work, job, thread, threads)
    atomic_fetch_add(worked, <long long>(1e9 * (cpu_seconds() - this_thread.waited - before)))


cdef void run_team(TeamWork work, void* job, int threads) noexcept nogil:
    """Runs `work` on threads that may wait for each other. There may be fewer than asked for."""
    if works_alone(threads):
        run_thread(work, job, 0, 1)
        return
    cdef atomic_llong worked = 0
    cdef double start = wall_seconds()
    cdef int thread
    # The turns are dealt out singly, in the order of the threads, so each gets its own number.
    for thread in prange(threads, num_threads=threads, schedule="static", chunksize=1):
        run_member(work, job, thread, &worked)
    judge_team(start, 1e-9 * atomic_load(&worked))


cdef struct TaskList:
    Task task
    void* job
    Py_ssize_t count
    atomic_llong taken


cdef void take_tasks(void* given, int thread, int _threads) noexcept nogil:
    cdef TaskList* tasks = <TaskList*>given
    cdef Py_ssize_t index = atomic_fetch_add(&tasks.taken, 1)
    while index < tasks.count:
        tasks.task(tasks.job, index, thread)
        index = atomic_fetch_add(&tasks.taken, 1)


cdef void run_tasks(Task task, void* job, Py_ssize_t count, int threads) noexcept nogil:
    """Runs `count` independent tasks. `thread` is below `threads` and may index a workspace.

    Each thread takes tasks until none is left. With a turn of the `prange` for each task, the wait
    at the loop's end could not be told from work.
    """
    cdef TaskList tasks = TaskList(task, job, count, 0)
    run_team(take_tasks, &tasks, max(1, min(threads, count)))
