"""The libc declarations that Cython does not ship."""

from posix.time cimport timespec


cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN

    struct pollfd:
        int fd
        short events
        short revents

    int ppoll(pollfd *fds, unsigned long count, const timespec *timeout, const void *sigmask)


cdef extern from "<sys/prctl.h>" nogil:
    enum:
        PR_SET_TIMERSLACK

    int prctl(int option, unsigned long value)
