"""What earlier handshakes say of the next: what to try first, how long to wait, what to bypass.

It is a cache of fixed size. A record that another displaces costs a rehearsal or a default.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from warpproxy.proxy.transparent.headers cimport Ends, are_same, hash_of


cdef enum:
    # One client's use of a service, a client, and a server.
    USE = 0
    CLIENT = 1
    SERVER = 2
    SUBJECTS = 3
    RECORDS_EACH = 16384
    # For how long after a success the same use needs no rehearsal.
    PROOF_S = 60
    # What TIME_WAIT lasts, and so how long a dial may keep an ephemeral port from an application.
    PORT_WINDOW_S = 60
    RTTS_PER_DIAL = 3
    RTTS_PER_ANSWER = 6

cdef double LEAST_PATIENCE_S = 0.3
cdef double MOST_PATIENCE_S = 2.5
cdef double MOST_DIAL_S = 3

#: Under the time for which the rules hold a SYN.
LONGEST_DIAL_S = MOST_DIAL_S


@cython.final
cdef class History:
    def __cinit__(self, uint64_t secret):
        self.secret = secret
        self.records = <Record *>calloc(SUBJECTS * RECORDS_EACH, sizeof(Record))
        if self.records == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.records)

    cdef Record *record(self, int subject, Ends ends) noexcept nogil:
        ends.source_port = 0
        if subject != USE:
            ends.destination_port = 0
            memset(&ends.source[0] if subject == SERVER else &ends.destination[0], 0, 16)
        cdef int place = hash_of(&ends, self.secret) & (RECORDS_EACH - 1)
        cdef Record *record = &self.records[subject * RECORDS_EACH + place]
        if not are_same(&record.key, &ends):
            memset(record, 0, sizeof(Record))
            record.key = ends
        return record

    cpdef bint is_proven(self, Ends ends, double now_s) noexcept nogil:
        return now_s < self.record(USE, ends).proven_until_s

    cpdef void doubt(self, Ends ends) noexcept nogil:
        self.record(USE, ends).proven_until_s = 0

    cpdef void rehearsed(self, Ends ends, double now_s) noexcept nogil:
        self.record(USE, ends).proven_until_s = now_s + PROOF_S

    cpdef double dial_timeout_s(self, Ends ends, double least_s) noexcept nogil:
        return max(least_s, min(RTTS_PER_DIAL * self.record(SERVER, ends).rtt_s, MOST_DIAL_S))

    cpdef void connected(self, Ends ends, double rtt_s) noexcept nogil:
        """`rtt_s` is from our first SYN, and so too long if that was lost."""
        cdef Record *server = self.record(SERVER, ends)
        server.rtt_s = min(rtt_s, 2 * server.rtt_s) if server.rtt_s else rtt_s

    cpdef double patience_s(self, Ends ends, bint is_near) noexcept nogil:
        """A client that repeats its SYN this long after our answer does not hear it.

        Any sooner the answer may only be slow, and the client would be left connected to nobody.
        """
        cdef double rtt_s = self.record(CLIENT, ends).rtt_s
        if not rtt_s and not is_near:
            return MOST_PATIENCE_S
        return min(max(RTTS_PER_ANSWER * rtt_s, LEAST_PATIENCE_S), MOST_PATIENCE_S)

    cpdef void captured(self, Ends ends, double rtt_s) noexcept nogil:
        """`rtt_s` is the client's. A long one is slow to be forgotten."""
        cdef Record *client = self.record(CLIENT, ends)
        client.strikes = 0
        client.rtt_s = max(rtt_s, client.rtt_s * 7 / 8)

    cpdef bint failed(self, Ends ends) noexcept nogil:
        """Returns whether the fault seems to lie with the source, whatever the server."""
        cdef Record *client = self.record(CLIENT, ends)
        cdef uint32_t server = hash_of(&self.record(SERVER, ends).key, self.secret)
        cdef bint is_new = True
        cdef int index
        for index in range(client.strikes):
            is_new &= client.failed_with[index] != server
        if is_new and client.strikes < STRIKES:
            client.failed_with[client.strikes] = server
            client.strikes += 1
        return client.strikes == STRIKES

    cpdef int count_dial(self, Ends ends, double now_s) noexcept nogil:
        """How many dials to this service there have lately been."""
        cdef Record *use = self.record(USE, ends)
        if not use.dials or now_s - use.window_began_s > PORT_WINDOW_S:
            use.window_began_s, use.dials = now_s, 0
        use.dials += 1
        return use.dials
