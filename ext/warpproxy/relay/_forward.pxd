from warpproxy.relay.model cimport Worker


cdef int watch_listener(Worker *worker, int index) noexcept nogil
cdef void accept_clients(Worker *worker, int index, int most) noexcept nogil
cdef void resume_accepting(Worker *worker) noexcept nogil
