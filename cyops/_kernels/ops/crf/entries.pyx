# The entries of the linear-chain CRF: a batch falls into groups, and those are dealt out to tasks.

cdef enum:
    CRF_MOST_TASKS = 32  # with gradients, as each has its own (tags, tags)


cdef double crf_result(const CrfJob* job, const Sequence* sequence, double log_z) noexcept nogil:
    if job.path == NULL or isnan(log_z):
        return log_z
    if log_z == -INFINITY:
        return -INFINITY if job.best else INFINITY
    cdef double score = crf_path_score(job, sequence)
    return score if job.best else max(log_z - score, 0.0)


cdef void crf_task(void* given, Py_ssize_t task, int thread) noexcept nogil:
    cdef const CrfJob* job = <CrfJob*>given
    cdef Py_ssize_t tags = job.scores.tags, number
    cdef Arena arena = Arena(<uintptr_t>job.workspaces + thread * job.workspace_size)
    cdef CrfGroup group
    crf_place_group(&group, job, &arena)
    group.gradients = NULL
    if job.gradients != NULL:
        group.gradients = job.partial_sums + task * (tags + 2) * tags
        memset(group.gradients, 0, (tags + 2) * tags * sizeof(double))
    cdef Range members
    cdef real result
    cdef int n
    for number from task <= number < ceil_div(job.batch.count, job.group_size) by job.tasks:
        members = piece(job.batch.count, job.group_size, number)
        group.sequences = job.batch.sequences + members.start
        group.count = members.stop - members.start
        group.rows = 0
        for n in range(group.count):
            group.rows += group.sequences[n].length
        if job.best:
            crf_best_paths(job, &group)
        else:
            crf_forward(job, &job.scores, &group, False)
        for n in range(group.count):
            result = crf_result(job, group.sequences + n, group.log_z[n])
            job.results[group.sequences[n].slot] = result
            if result == INFINITY and job.gradients != NULL:  # forbidden tags have no gradient
                group.log_z[n] = -INFINITY
        if job.marginals.data != NULL:
            crf_backward(job, &group)


cdef void crf_prepare(void* given, Py_ssize_t _task, int _thread) noexcept nogil:
    """Fills the job's scores. It is a task so that it runs in the kernels' floating-point mode."""
    crf_fill_scores(&(<CrfJob*>given).scores, (<CrfJob*>given).best)


cdef void crf_add_tasks(void* given, Py_ssize_t _task, int _thread) noexcept nogil:
    cdef const CrfJob* job = <CrfJob*>given
    cdef Py_ssize_t size = (job.scores.tags + 2) * job.scores.tags, task, i
    for task in range(1, job.tasks):
        for i in range(size):
            job.partial_sums[i] += job.partial_sums[task * size + i]
    for i in range(size):
        job.gradients[i] = job.partial_sums[i]


cdef int crf_divide(CrfJob* job, int threads) noexcept:
    """Sets the groups and tasks from the batch alone, and returns the threads that pay."""
    cdef const Batch* batch = job.batch
    cdef Py_ssize_t tags = job.scores.tags, n
    job.group_size = min(ceil_div(batch.count, 2), <Py_ssize_t>CRF_GROUP)
    job.group_rows = 0
    for n in range(job.group_size):
        job.group_rows += batch.sequences[n].length
    job.tasks = ceil_div(batch.count, job.group_size)
    if job.gradients != NULL:  # whose partial sums may take about as much memory as the emissions
        job.tasks = min(job.tasks, 2 + batch.rows // tags, <Py_ssize_t>CRF_MOST_TASKS)
    cdef int products = 1 + (job.marginals.data != NULL) + (job.gradients != NULL)
    cdef double work = <double>products * batch.rows * ceil_div(tags, LANES) * (tags + 80)
    return min(useful_threads(threads, work), job.tasks)


cdef void crf_place_job(CrfJob* job, Arena* arena, int threads) noexcept:
    cdef Py_ssize_t tags = job.scores.tags
    cdef Py_ssize_t sums = 0 if job.gradients == NULL else job.tasks * (tags + 2) * tags
    cdef Arena workspace = Arena(0)
    cdef CrfGroup group
    crf_place_group(&group, job, &workspace)
    crf_place_scores(&job.scores, arena)
    job.partial_sums = <double*>take_bytes(arena, sums * sizeof(double))
    job.workspace_size = workspace.next
    job.workspaces = <char*>take_bytes(arena, threads * job.workspace_size)


cdef CrfJob crf_job(Schedule schedule, scores, results) except *:
    """A job that only finds log Z. Each entry adds what its own pass reads and writes."""
    cdef CrfJob job
    memset(&job, 0, sizeof(job))
    emissions, transitions, start, end = scores
    job.batch = &schedule.batch
    job.emissions = rows_of(emissions)
    job.scores.tags = job.emissions.stride
    job.scores.transitions = rows_of(transitions).data
    job.scores.start = rows_of(start).data
    job.scores.end = rows_of(end).data
    job.results = rows_of(results).data
    return job


cdef crf_run(CrfJob* job, int threads):
    if job.batch.rows == 0:
        return
    threads = crf_divide(job, threads)
    cdef Arena arena = Arena(0)
    crf_place_job(job, &arena, threads)
    cdef Buffer memory = Buffer(arena.next)
    arena.next = <uintptr_t>memory.data
    crf_place_job(job, &arena, threads)
    with nogil:
        run_tasks(crf_prepare, job, 1, 1)
        run_tasks(crf_task, job, job.tasks, threads)
        run_tasks(crf_add_tasks, job, job.gradients != NULL, 1)


def crf_loss(Schedule schedule, scores, path, *, loss, int threads):
    cdef CrfJob job = crf_job(schedule, scores, loss)
    job.path = <int64_t*>view_of(path).data
    crf_run(&job, threads)


def crf_loss_and_grad(
    Schedule schedule, scores, path, scales, *, loss, grad_emissions, grad_shared, int threads
):
    cdef CrfJob job = crf_job(schedule, scores, loss)
    job.path = <int64_t*>view_of(path).data
    job.scales = rows_of(scales).data
    job.marginals = rows_of(grad_emissions)
    job.gradients = rows_of(grad_shared).data
    crf_run(&job, threads)


def crf_marginals(Schedule schedule, scores, *, marginals, log_z, int threads):
    cdef CrfJob job = crf_job(schedule, scores, log_z)
    job.marginals = rows_of(marginals)
    crf_run(&job, threads)


def crf_decode(Schedule schedule, scores, *, path, score, int threads):
    cdef CrfJob job = crf_job(schedule, scores, score)
    job.best = True
    job.path = <int64_t*>view_of(path).data
    crf_run(&job, threads)
