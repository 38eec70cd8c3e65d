# The entry of the forward pass: a job for each layer, and the memory for them all.


cdef void run_layers(ForwardJob* jobs, Py_ssize_t count, char* workspaces) noexcept nogil:
    cdef ForwardJob* job
    cdef Py_ssize_t layer, thread
    for layer in range(count):
        job = jobs + layer
        job.workspaces = workspaces
        for thread in range(job.threads if job.threads > 1 else 0):
            open_barrier(<Barrier*>(workspaces + thread * job.workspace_size))
        run_team(forward_thread, job, job.threads)


def run_forward(list layers, Schedule schedule, *, x, list outputs, h, c, trace, tape, int threads):
    cdef const Batch* batch = &schedule.batch
    if batch.rows == 0:
        return
    cdef Buffer job_memory = Buffer(len(layers) * sizeof(ForwardJob))
    cdef ForwardJob* jobs = <ForwardJob*>job_memory.data
    cdef ForwardJob* job
    cdef View all_h = view_of(h), all_c = view_of(c), all_traces = view_of(trace)
    cdef View records = view_of(tape)
    cdef Rows rows = rows_of(x)
    cdef const Cell* cell
    cdef Arena arena
    cdef size_t workspace_bytes = 0
    cdef Py_ssize_t layer, number = 0, count = len(layers)
    cdef int index
    for layer in range(count):
        cells = <tuple>layers[layer]
        cell = &(<PackedCell>cells[0]).cell
        job = jobs + layer
        job.batch = batch
        job.direction_count = len(cells)
        job.x = rows
        rows = rows_of(outputs[layer])
        for index in range(job.direction_count):
            job.directions[index] = Direction(
                &(<PackedCell>cells[index]).cell, columns_from(rows, index * cell.outputs),
                plane(all_h, number), plane(all_c, number), tape_rows(records, cell, batch, number),
                plane(all_traces, number),
            )
            number += 1
        job.threads = team_size(cell, batch, job.direction_count, 1, threads)
        arena.next = 0
        forward_space(&arena, cell, batch)
        job.workspace_size = arena.next
        workspace_bytes = max(workspace_bytes, job.threads * job.workspace_size)

    cdef Pipeline pipeline = choose_pipeline(jobs, count, threads)
    if pipeline.threads > 1:
        workspace_bytes = place_pipeline(&pipeline, NULL)
    cdef Buffer workspaces = Buffer(workspace_bytes)
    # Nothing can fail or be interrupted from here on, so all the states advance or none does.
    with nogil:
        if pipeline.threads > 1:
            run_pipeline(&pipeline, workspaces.data)
        else:
            run_layers(jobs, count, workspaces.data)
