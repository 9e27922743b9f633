"""Each worker's pool of pipes. A flow borrows one only while it holds bytes."""

from warpproxy.relay.linux cimport F_SETPIPE_SZ, O_CLOEXEC, O_NONBLOCK, close, fcntl, pipe2
from warpproxy.relay.model cimport MAX_IDLE_PIPES, Pipe, Worker


cdef enum:
    DEFAULT_PIPE_BYTES = 65536
    RETRY_AFTER_US = 1000000


cdef bint borrow_pipe(Worker *worker, Pipe *pipe) noexcept nogil:
    """False if none is to be had: the caller copies instead."""
    worker.pipe_used_at_us = worker.now_us
    if worker.idle_pipe_count:
        worker.idle_pipe_count -= 1
        pipe[0] = worker.idle_pipes[worker.idle_pipe_count]
        return True
    if worker.pipe_count < worker.settings.max_pipes and worker.now_us >= worker.pipe_retry_at_us:
        if open_pipe(pipe, worker.settings.pipe_bytes):
            worker.pipe_count += 1
            return True
        worker.pipe_retry_at_us = worker.now_us + RETRY_AFTER_US
    worker.counters.pipe_shortages += 1
    return False


cdef void return_pipe(Worker *worker, Pipe *pipe, bint empty) noexcept nogil:
    """A pipe that still holds one flow's bytes is closed, so that no other can be sent them."""
    cdef bint wanted = worker.pipe_count <= worker.settings.max_pipes
    if empty and wanted and worker.idle_pipe_count < MAX_IDLE_PIPES:
        worker.idle_pipes[worker.idle_pipe_count] = pipe[0]
        worker.idle_pipe_count += 1
    else:
        close_pipe(pipe)
        worker.pipe_count -= 1
    pipe.read_fd = pipe.write_fd = -1


cdef void close_idle_pipes(Worker *worker) noexcept nogil:
    while worker.idle_pipe_count:
        worker.idle_pipe_count -= 1
        worker.pipe_count -= 1
        close_pipe(&worker.idle_pipes[worker.idle_pipe_count])


cdef bint open_pipe(Pipe *pipe, int size_bytes) noexcept nogil:
    cdef int[2] ends
    if pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0:
        return False
    # Past fs.pipe-user-pages-soft a new pipe has two pages and cannot grow. Copying beats that.
    if fcntl(ends[1], F_SETPIPE_SZ, size_bytes) < 0:
        if fcntl(ends[1], F_SETPIPE_SZ, DEFAULT_PIPE_BYTES) < 0:
            close(ends[0])
            close(ends[1])
            return False
    pipe.read_fd = ends[0]
    pipe.write_fd = ends[1]
    return True


cdef void close_pipe(Pipe *pipe) noexcept nogil:
    close(pipe.read_fd)
    close(pipe.write_fd)
