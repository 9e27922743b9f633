# The relay's state. A worker's lock guards the worker and all its flows.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cimport warpproxy.capture.splice as splice
from warpproxy.relay.linux cimport (
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, sockaddr_in6,
)


cdef enum:
    CLIENT = 0
    SERVER = 1
    MAX_LISTENERS = 2048
    MAX_IDLE_PIPES = 64
    COPY_BUFFER_BYTES = 262144
    ERRNO_COUNT = 256
    # Stands in for an errno when `max_flows` refuses a connection.
    FLOW_LIMIT_REACHED = 0
    # What a direction passes before anything is measured or sized.
    FIRST_ROOM_BYTES = 16384
    # A leg's TCP_NOTSENT_LOWAT until then.
    FIRST_UNSENT_BYTES = 32768
    MAX_BUFFER_BYTES = 268435456


# An epoll tag is a flow's generation << 32 | slot << 1 | side, or one of these plus an index.
cdef enum:
    LISTENER_TAG = 0x40000000
    WAKE_TAG = 0x20000000


# How far the stream that a leg sends us has got.
cdef enum Stream:
    FLOWING
    ENDED        # we have read up to its FIN
    END_PASSED   # and have sent a FIN on the other leg
    CUT          # we have read all that came before a reset or a timeout


# What we have done to a leg's receive window.
cdef enum Window:
    WINDOW_UNTOUCHED
    WINDOW_HELD      # we size its buffer
    WINDOW_FREE      # autotuning does


cdef enum Outcome:
    CLOSED
    RESET
    TIMED_OUT
    DIAL_FAILED
    HANDED_OVER
    LET_GO
    OUTCOME_COUNT


cdef struct Settings:
    long max_flows
    int64_t max_buffer_bytes
    # That we are allowed to set.
    int largest_send_buffer_bytes
    int largest_receive_buffer_bytes
    int max_pipes
    int pipe_bytes
    bint splice
    int batch_delay_us
    int connect_timeout_ms
    int64_t idle_timeout_us
    int64_t reset_timeout_us
    int keepalive_idle_s
    int keepalive_interval_s
    int keepalive_probes
    char congestion[16]


cdef struct Pipe:
    int read_fd
    int write_fd


# A spliced leg whose peer acknowledges nothing new. See `look_for_black_hole`.
cdef struct Stall:
    uint32_t acknowledged
    uint8_t heard_acks
    # Small and large ones take turns, and each went as it would behind a black hole.
    uint8_t probes
    uint8_t is_explained


# What the kernel's side of the splice shares with us.
cdef struct Splice:
    splice.flow *flows
    splice.settings *settings
    int slots_fd
    int packet_fd


# One socket, and the stream that we read from it and write to the other leg.
cdef struct Leg:
    int fd
    int error
    uint8_t stream
    uint8_t broken          # reset or timed out: what it had received can still be read
    uint8_t readable
    uint8_t writable
    uint8_t just_polled     # no read since epoll last described it
    uint32_t read_in_round
    uint8_t fin_waiting
    uint8_t urgent_waiting
    uint8_t bulk
    uint8_t window
    uint8_t clamp_is_lifted
    uint8_t waited          # for the other leg, since the last measurement
    # Read and not yet written: `held_bytes` in the pipe, or else in `copy` from `copy_offset`.
    uint8_t held_is_urgent
    uint32_t held_bytes
    uint32_t copy_offset
    char *copy
    Pipe pipe
    uint64_t bytes_read
    uint64_t bytes_passed
    # The other leg's TCP_NOTSENT_LOWAT, and the last measurement behind it.
    uint32_t unsent_limit_bytes
    uint32_t room_bytes     # what may be read before the next
    int64_t bytes_per_s
    uint64_t measured_sent_bytes
    int64_t measured_at_us
    int64_t reserved_bytes  # of `max_buffer_bytes`
    sockaddr_in6 peer
    # Only for a spliced leg.
    uint32_t handshake_rtt_us
    Stall stall
    uint8_t defers_fin      # see `defers_fin`


cdef struct Flow:
    uint64_t id             # 0 in a free slot
    uint32_t generation
    uint8_t mode
    uint8_t connecting
    uint8_t closing
    uint8_t young           # its server leg still lacks some options: see `mature`
    int64_t opened_at_us
    int64_t active_at_us
    # NULL for a forward. Then a count of its packets, and when that last changed.
    splice.flow *spliced
    uint8_t heard
    int64_t heard_at_us
    Flow *older
    Flow *newer             # in a free slot, the next free one
    # While closing: the flow waits for acknowledgements, which epoll does not report.
    Flow *previous_closing
    Flow *next_closing
    int64_t check_at_us
    int64_t progress_at_us
    uint64_t acknowledged_bytes
    uint64_t discarded_bytes
    Leg legs[2]


cdef struct Listener:
    int fd
    uint32_t dial_mark
    int segment_limit_bytes
    sockaddr_in6 target


cdef struct Counters:
    uint64_t opened
    uint64_t ended[<int>OUTCOME_COUNT]
    uint64_t bytes_from[2]
    uint64_t bytes_spliced
    uint64_t pipe_shortages
    uint64_t flows_moved
    uint64_t flows_cut
    uint64_t buffer_shortages
    int64_t reserved_bytes
    uint64_t failures[<int>ERRNO_COUNT]
    sockaddr_in6 failed_targets[<int>ERRNO_COUNT]


cdef struct Shared:
    long flows
    long reserved_bytes
    long last_flow_id
    int worker_count
    Worker *workers
    Splice splice


cdef struct Worker:
    pthread_mutex_t lock
    pthread_mutex_t gate
    Shared *shared
    Settings settings
    bint stopping
    int epoll_fd
    uint32_t round          # counts the calls of epoll_wait()
    int wake_fd
    int spare_fd
    int64_t now_us
    char *buffer

    Flow *slots
    long slot_count
    long slots_used
    long flow_count
    Flow *free
    Flow *oldest
    Flow *newest
    Flow *closing
    int64_t check_closing_at_us
    int64_t sweep_at_us
    int64_t mature_at_us
    uint64_t last_matured_id

    # See `is_chasing_a_stream`.
    uint64_t spliced_at_mark
    int64_t marked_at_us
    bint is_streaming

    # See `balance`. Other workers read these without the lock.
    long load_pct
    long load_at_us
    long was_streaming
    int64_t cpu_us

    int pipe_count
    int idle_pipe_count
    int64_t pipe_used_at_us
    int64_t pipe_retry_at_us
    Pipe idle_pipes[<int>MAX_IDLE_PIPES]

    int64_t resume_accepting_at_us
    Listener listeners[<int>MAX_LISTENERS]
    Counters counters


cdef inline int64_t clock_us(int clock) noexcept nogil:
    cdef timespec now
    clock_gettime(clock, &now)
    return <int64_t>now.tv_sec * 1000000 + now.tv_nsec // 1000


cdef inline int64_t monotonic_us() noexcept nogil:
    return clock_us(CLOCK_MONOTONIC)


cdef inline void lock_worker(Worker *worker) noexcept nogil:
    # Mutexes are not fair. Whoever waits holds the gate, so a busy worker cannot cut in again.
    pthread_mutex_lock(&worker.gate)
    pthread_mutex_lock(&worker.lock)
    pthread_mutex_unlock(&worker.gate)
    worker.now_us = monotonic_us()


cdef inline void unlock_worker(Worker *worker) noexcept nogil:
    pthread_mutex_unlock(&worker.lock)
