from warpproxy.relay.linux cimport sockaddr_in6
from warpproxy.relay.model cimport Settings, Shared, Worker


cdef class Engine:
    cdef Shared shared
    cdef Settings settings

    cdef Worker *worker(self, int index) except NULL
    cdef Worker *lock_idlest(self) noexcept nogil
    cdef bint has_room(self, long dials_under_way) noexcept nogil
    cdef void count_refusal(self, int error, const sockaddr_in6 *target) noexcept nogil
    cdef int take_pair(
        self, int client_fd, int server_fd, int mode, const sockaddr_in6 *client,
        const sockaddr_in6 *server,
    ) noexcept nogil
