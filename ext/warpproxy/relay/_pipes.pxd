from warpproxy.relay.model cimport Pipe, Worker


cdef bint borrow_pipe(Worker *worker, Pipe *pipe) noexcept nogil
cdef void return_pipe(Worker *worker, Pipe *pipe, bint empty) noexcept nogil
cdef void close_idle_pipes(Worker *worker) noexcept nogil
