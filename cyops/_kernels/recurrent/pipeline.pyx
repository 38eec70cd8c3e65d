# Runs the layers of a one-way stack at the same time, each a little behind the one below it.
#
# A batch of a few sequences has otherwise only a layer's units to share, at the price of a meeting
# after every step. Here the steps are cut into stages, and a task runs one layer over one stage, on
# one thread. The state passes from stage to stage as it does between a stream's chunks.

cdef enum:
    WANTED_STAGES = 16
    FEWEST_STAGE_ROWS = 48  # for the input product to run at its full rate

cdef double MEETINGS_COST = 1.15  # the time of members who share units, against a perfect division

cdef struct Pipeline:
    const ForwardJob* jobs  # (layers,)
    Py_ssize_t layers
    int threads             # 1 where a pipeline does not pay
    Py_ssize_t stage_steps
    Py_ssize_t stages
    Barrier* progress       # (layers,): counts the finished stages
    Sequence* sequences     # (threads, batch.count): those of a stage
    char* workspaces        # (threads, workspace_size)
    size_t workspace_size


cdef Pipeline choose_pipeline(
    const ForwardJob* jobs, Py_ssize_t layers, int threads
) noexcept nogil:
    cdef Pipeline self = Pipeline(jobs, layers, 1, 0, 0, NULL, NULL, NULL, 0)
    if min(threads, layers) < 2 or jobs.direction_count > 1 or jobs.directions[0].cell.reverse:
        return self
    cdef const Batch* batch = jobs.batch
    cdef Py_ssize_t steps = batch.sequences[0].length
    cdef Py_ssize_t fewest = ceil_div(FEWEST_STAGE_ROWS * steps, batch.rows)
    self.stage_steps = max(fewest, min(steps // WANTED_STAGES, CHUNK_ROWS * steps // batch.rows))
    self.stages = ceil_div(steps, self.stage_steps)

    cdef double total = 0, heaviest = 0, divided = 0, work
    cdef const Cell* cell
    cdef Py_ssize_t layer
    for layer in range(layers):
        cell = jobs[layer].directions[0].cell
        work = layer_work(cell, batch)
        total += work
        heaviest = max(heaviest, work)
        # With very few rows, members make up for their meetings by holding the weights in cache.
        if batch.rows >= ROWS_PER_LOAD * steps:
            if assign(workload_of(cell, batch, 1), 0, jobs[layer].threads).members > 1:
                work *= MEETINGS_COST
        divided += work / jobs[layer].threads
        self.workspace_size = max(self.workspace_size, jobs[layer].workspace_size)
    threads = min(useful_threads(threads, total), layers)
    if max(total / threads, heaviest) + (total - heaviest) / self.stages < divided:
        self.threads = threads
    return self


cdef size_t place_pipeline(Pipeline* self, char* memory) noexcept nogil:
    """Lays out its memory and returns the end, which without `memory` is its size."""
    cdef Arena arena = Arena(<uintptr_t>memory)
    cdef size_t stage_bytes = self.jobs.batch.count * sizeof(Sequence)
    self.progress = <Barrier*>take_bytes(&arena, self.layers * sizeof(Barrier))
    self.sequences = <Sequence*>take_bytes(&arena, self.threads * stage_bytes)
    self.workspaces = <char*>take_bytes(&arena, self.threads * self.workspace_size)
    return arena.next


cdef void run_stage(void* given, Py_ssize_t index, int thread) noexcept nogil:
    """Runs one stage of one layer.

    Tasks are numbered along the diagonals, so each needs only some that were taken before it.
    """
    cdef const Pipeline* self = <Pipeline*>given
    cdef Py_ssize_t layer = index % self.layers
    cdef Py_ssize_t stage = index // self.layers - layer
    if not 0 <= stage < self.stages:
        return
    cdef ForwardJob job = self.jobs[layer]
    cdef Batch batch = some_steps(
        job.batch, stage * self.stage_steps, self.stage_steps,
        self.sequences + thread * job.batch.count,
    )
    job.batch = &batch
    job.workspaces = self.workspaces + thread * self.workspace_size
    wait_for_count(self.progress + layer, stage)
    if layer > 0:
        wait_for_count(self.progress + layer - 1, stage + 1)
    forward_thread(&job, 0, 1)
    advance(self.progress + layer)


cdef void run_pipeline(Pipeline* self, char* memory) noexcept nogil:
    cdef Py_ssize_t layer
    place_pipeline(self, memory)
    for layer in range(self.layers):
        open_barrier(self.progress + layer)
    run_tasks(run_stage, self, (self.stages + self.layers - 1) * self.layers, self.threads)
