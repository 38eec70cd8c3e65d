# The only parallel regions. Each thread works in the kernels' floating-point mode.
#
# A team is slower than one thread if busy processes hold up its members, or if they share a core.
# No result depends on who does the work, so each calling thread keeps an account: the CPU time of
# its teams' useful work, less the time that they took. In debt, it works alone for a while.

from cython.parallel cimport parallel, prange, threadid
from libc.stdint cimport uint64_t

from cyops._kernels.base.system cimport *

cdef extern from "host.h" nogil:
    int omp_get_num_threads()

cdef extern from * nogil:
    """
    typedef struct { double spun, drawn, pause, alone_until; } ThreadAccount;
    static _Thread_local ThreadAccount this_thread;
    """
    ctypedef struct ThreadAccount:
        double spun         # CPU seconds that this thread has spent on waiting
        double drawn        # seconds of CREDIT that its teams have lost
        double pause        # how many times its last debt it then worked alone
        double alone_until
    ThreadAccount this_thread

cdef double CREDIT = 0.005      # seconds that teams may lose, so that a hiccup changes nothing
cdef double LONGEST_PAUSE = 16  # so that trying again adds a sixteenth, at most
cdef double MOST_ALONE = 5      # seconds

cdef bint is_insistent = False
cdef atomic_llong most_threads = 1


def largest_team():
    return atomic_exchange(&most_threads, 1)


def insist_on_threads(bint insist):
    global is_insistent
    is_insistent = insist


cdef inline bint works_alone(int threads) noexcept nogil:
    """A region costs 2 microseconds even when serial, so one thread runs without it."""
    return threads == 1 or (wall_seconds() < this_thread.alone_until and not is_insistent)


cdef void settle(double start, double useful_seconds) noexcept nogil:
    cdef double now = wall_seconds()
    cdef double loss = now - start - useful_seconds
    this_thread.drawn = max(0.0, this_thread.drawn + loss)
    if this_thread.drawn == 0:
        this_thread.pause = 0
    elif this_thread.drawn > CREDIT:
        this_thread.pause = min(max(0.25, 4 * this_thread.pause), LONGEST_PAUSE)
        this_thread.alone_until = now + min(
            this_thread.pause * (this_thread.drawn - CREDIT), MOST_ALONE
        )
        this_thread.drawn = CREDIT


cdef void run_thread(TeamWork work, void* job, int thread, int threads) noexcept nogil:
    cdef uint64_t mode = get_float_mode()
    set_float_mode(KERNEL_FLOAT_MODE)
    work(job, thread, threads)
    set_float_mode(mode)


cdef void run_member(TeamWork work, void* job, int thread, atomic_llong* useful) noexcept nogil:
    """Adds the nanoseconds of its work to `useful`."""
    cdef int threads = omp_get_num_threads()
    if thread == 0 and threads > atomic_load(&most_threads):
        atomic_store(&most_threads, threads)
    cdef double before = cpu_seconds() - this_thread.spun
    run_thread(work, job, thread, threads)
    atomic_fetch_add(useful, <long long>(1e9 * (cpu_seconds() - this_thread.spun - before)))


cdef void run_team(TeamWork work, void* job, int threads) noexcept nogil:
    """Runs `work` on threads that may wait for each other. There may be fewer than asked for."""
    if works_alone(threads):
        run_thread(work, job, 0, 1)
        return
    cdef atomic_llong useful = 0
    cdef double start = wall_seconds()
    with parallel(num_threads=threads):
        run_member(work, job, threadid(), &useful)
    settle(start, 1e-9 * atomic_load(&useful))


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

    Each turn of the `prange` takes tasks until none is left. With a turn for each task, the wait
    at the loop's end could not be told from useful work.
    """
    cdef TaskList tasks = TaskList(task, job, count, 0)
    threads = max(1, min(threads, count))
    if works_alone(threads):
        run_thread(take_tasks, &tasks, 0, 1)
        return
    cdef atomic_llong useful = 0
    cdef double start = wall_seconds()
    cdef int turn
    for turn in prange(threads, num_threads=threads, schedule="static"):
        run_member(take_tasks, &tasks, turn, &useful)
    settle(start, 1e-9 * atomic_load(&useful))
