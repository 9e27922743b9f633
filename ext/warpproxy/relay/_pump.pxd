from warpproxy.relay.model cimport Flow, Leg, Worker


cdef bint pump(Worker *worker, Flow *flow, int side) noexcept nogil
cdef void drop_held(Worker *worker, Leg *leg) noexcept nogil
cdef void break_leg(Leg *leg, int error) noexcept nogil
cdef void discard(Worker *worker, Flow *flow, Leg *source) noexcept nogil
