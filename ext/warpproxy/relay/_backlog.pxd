from warpproxy.relay.model cimport Leg, Worker


cdef bint make_room(Worker *worker, Leg *source, Leg *sink) noexcept nogil
