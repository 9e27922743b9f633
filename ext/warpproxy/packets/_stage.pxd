from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass

    int pthread_mutex_init(pthread_mutex_t *mutex, const void *attributes)
    int pthread_mutex_lock(pthread_mutex_t *mutex)
    int pthread_mutex_unlock(pthread_mutex_t *mutex)


cpdef enum Source:
    # The kernel keeps the packet until it gets exactly one verdict.
    QUEUE
    # A copy of a packet that has gone on.
    SAMPLE


cpdef enum:
    MAX_COPY_BYTES = 9216


cdef struct Ticket:
    uint32_t id
    uint16_t queue


cdef struct Arrival:
    Source source
    Ticket ticket
    const uint8_t *data
    uint32_t copied_bytes
    # The index of the interface by which it came in, or 0.
    uint32_t interface


cdef struct Destination:
    int socket
    uint8_t version
    uint16_t port
    uint8_t address[16]


cdef class Output:
    cdef readonly list events

    cdef void accept(self, Ticket ticket) noexcept nogil
    cdef void drop(self, Ticket ticket) noexcept nogil
    # The queued packet goes on with other contents.
    cdef void replace(self, Ticket ticket, const uint8_t *data, uint32_t size_bytes) noexcept nogil
    # From one of this host's addresses. With NULL, the routes choose.
    cdef void send(
        self, const uint8_t *source, const Destination *destination, const uint8_t *data,
        uint32_t size_bytes,
    ) noexcept nogil
    # Asks the event loop to look at the stages now.
    cdef void notify(self) noexcept nogil


cdef class Stage:
    cdef Output output
    # Queued packets that the kernel dropped before their verdict. It drops all of them whenever a
    # netfilter hook is removed, as in a firewall's reload.
    cdef readonly uint64_t flushed_packets
    # A fraction of a millisecond is nothing to its packets, so a busy loop may let them gather.
    cdef bint is_patient
    cdef pthread_mutex_t _mutex

    # Whoever calls the others, or reads a field, holds the lock, and runs no Python code meanwhile.
    cdef void lock(self) noexcept nogil
    cdef void unlock(self) noexcept nogil
    cdef void on_packet(self, int64_t now_ns, const Arrival *arrival) noexcept nogil
    # Does what is due, and returns when more will be.
    cdef int64_t on_time(self, int64_t now_ns) noexcept nogil
    # The loop is ending: lets go of every packet.
    cdef void on_stop(self, int64_t now_ns) noexcept nogil
    cdef void count_flushed(self) noexcept nogil
    cdef void pass_untouched(self, const Arrival *arrival) noexcept nogil
