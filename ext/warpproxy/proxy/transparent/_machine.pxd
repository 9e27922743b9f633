cimport cython
from libc.stdint cimport uint32_t, uint64_t

from warpproxy.proxy.transparent._history cimport History
from warpproxy.proxy.transparent.headers cimport Ends, Segment
from warpproxy.proxy.transparent.netfilter cimport Logged
from warpproxy.proxy.transparent.pending cimport Handshake, Pending, State
from warpproxy.proxy.transparent.sending cimport Raw
from warpproxy.proxy.transparent.stand_in cimport Ports
from warpproxy.relay._engine cimport Engine


# In the order of outcomes.Outcome.
cdef enum Outcome:
    CAPTURED
    REFUSED
    UNREACHABLE
    NO_ANSWER
    ASYMMETRIC
    OTHER_ROUTE
    FIREWALLED
    UNHEARD
    BOUND_PORT
    NO_ROOM
    NOT_CAPTURING
    ABANDONED
    OUTCOMES


# In the order of bypass.Fault.
cdef enum Fault:
    SILENT_SERVER
    REPLY_AROUND
    SYN_ASTRAY
    ANSWER_ASTRAY
    SYN_DROPPED
    ANSWER_DROPPED
    ACK_DROPPED
    ANSWER_UNHEARD
    SILENT_CLIENT


# Those of marks.Kind that a handshake uses.
cdef struct Marks:
    uint32_t server_leg
    uint32_t client_leg
    uint32_t admitted_remote
    uint32_t admitted_local
    uint32_t releasing
    uint32_t evicting
    uint32_t asking_ecn
    uint32_t note_settled
    uint32_t note_avoid_port


# What is fixed for the process's life. A pair is by IP version, and a missing descriptor is -1.
cdef struct Wiring:
    Marks marks
    uint32_t mark_mask
    uint32_t signature
    int client_zone
    int inner_keepalive_s
    Ports stand_in_ports
    int listener_fds[2]
    int raw_fds[2]
    int log_fd
    int conntrack_fd
    int read_options_fd
    int receive_frame_fd


# What each renewal of the lease brings.
cdef struct Terms:
    double lease_until_s
    bint is_open
    int most_held
    double most_delay_s
    double dial_timeout_s
    int ephemeral_dials     # to one service in a minute, before the spare ports are used
    Ports spare_ports


cdef struct Capture:
    int direction
    int client_fd
    int server_fd
    Ends ends[2]
    double at_s


@cython.final
cdef class Machine:
    cdef Engine engine
    cdef History history
    cdef object listener
    cdef Wiring wiring
    cdef Terms terms
    cdef char lan[16]
    cdef Raw raws[2]
    cdef Pending *pending
    cdef int epoll_fd
    cdef long outcomes[<int>OUTCOMES]
    cdef int admitted_count
    cdef Ends last_admitted
    cdef double due_s
    cdef uint64_t chance
    cdef Capture *captures
    cdef long capture_count
    cdef long capture_room

    cdef void begin(self, const Logged *held) noexcept nogil
    cdef bint observe(self, const Logged *logged) noexcept nogil
    cdef void dialled(self, uint64_t tag) noexcept nogil
    cdef bint accept(self, int family) noexcept nogil
    cdef void run_timers(self, bint is_behind) noexcept nogil
    cdef void end_all(self, bint is_closing) noexcept nogil
    cdef void let_pass(self, const Logged *held, Outcome outcome) noexcept nogil
    cdef void settle(self, const Logged *held, Outcome outcome) noexcept nogil
    cdef bint has_lapsed(self) noexcept nogil

    cdef void rehearse(self, Handshake *handshake, State state) noexcept nogil
    cdef void heard_rehearsed_answer(self, Handshake *handshake) noexcept nogil
    cdef void rehearsed(self, Handshake *handshake) noexcept nogil
    cdef void dial(self, Handshake *handshake) noexcept nogil
    cdef int bind(self, Handshake *handshake) noexcept nogil
    cdef int connect(self, Handshake *handshake) noexcept nogil
    cdef int watch_dial(self, Handshake *handshake) noexcept nogil
    cdef void wait_for_server(self, Handshake *handshake) noexcept nogil
    cdef void dial_again(self, Handshake *handshake) noexcept nogil
    cdef void admit(self, Handshake *handshake) noexcept nogil
    cdef void answered(self, Handshake *handshake, const Logged *answer) noexcept nogil
    cdef void answer_again(self, Handshake *handshake) noexcept nogil
    cdef void heard_client(self, Handshake *handshake, const Logged *logged) noexcept nogil
    cdef void finish(self, Handshake *handshake, int client_fd) noexcept nogil
    cdef void record(self, Handshake *handshake, int client_fd) noexcept nogil
    cdef void timed_out(self, Handshake *handshake) noexcept nogil
    cdef void fail(self, Handshake *handshake, Fault fault) noexcept nogil
    cdef void give_up(self, Handshake *handshake, Outcome outcome, bint releasing) noexcept nogil
    cdef void drop(self, Handshake *handshake) noexcept nogil
    cdef void close_dial(self, Handshake *handshake) noexcept nogil
    cdef void forget_client_leg(self, Handshake *handshake) noexcept nogil
    cdef void enter(self, Handshake *handshake, State state, double timeout_s) noexcept nogil
    cdef void set_timer(self, Handshake *handshake, double after_s) noexcept nogil
    cdef void insist_on_algorithm(self, int fd) noexcept nogil
    cdef void count_failure(self, int error, const Ends *ends) noexcept nogil
    cdef void bypass(self, const Segment *syn, Fault fault, bint is_wide) noexcept nogil
    cdef Raw *raw(self, const Logged *held) noexcept nogil
    cdef uint32_t admitted_mark(self, const Logged *held) noexcept nogil
    cdef uint32_t foreign_mark(self, const Logged *held) noexcept nogil


cdef double clock_s() noexcept nogil
