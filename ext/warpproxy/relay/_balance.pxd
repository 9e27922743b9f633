from warpproxy.relay.model cimport Worker


cdef void balance(Worker *worker) noexcept nogil
cdef int move_busy_flows(Worker *worker, Worker *target, int one_in) noexcept nogil
