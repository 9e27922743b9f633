# What a pair of gateways exchange, in UDP. Numbers are in network order.
#
#   0 kind   1 flags   2 counter (6)   8 number (4)   12 sent at, in us (4)   16 body   tag (16)
#
# The counter rises with each frame, and makes its nonce. `number` counts data frames: a resent one
# keeps its number, and other kinds carry the next one.

from libc.stdint cimport uint8_t, uint32_t


cdef enum:
    # The high half of the kind is the format's version.
    DATA = 0x11
    ASK = 0x12
    HELLO = 0x13

    # Of a data frame. One with no body is a probe.
    FIRST_HALF = 1
    SECOND_HALF = 2
    RESENT = 4
    # Of a hello.
    HEARS_PARTNER = 1
    WANTS_REPAIR = 2

    COUNTER_AT = 2
    NUMBER_AT = 8
    SENT_AT = 12
    BODY_AT = 16
    TAG_BYTES = 16

    # A hello's body: the sender's id and its partner's, a challenge and the response to the
    # partner's, its one-way delay from the partner, and the text that describes its site.
    SENDER_AT = 16
    PARTNER_AT = 24
    CHALLENGE_AT = 32
    RESPONSE_AT = 40
    DELAY_AT = 48
    SITE_AT = 52
    MAX_SITE_BYTES = 1100

    # With IPv6's header a frame has 1,280 bytes at most, and so fits any path.
    MAX_BODY_BYTES = 1200
    MAX_FRAME_BYTES = BODY_AT + MAX_BODY_BYTES + TAG_BYTES
    MAX_PACKET_BYTES = 1500
    # Each side keeps this many data frames.
    WINDOW_FRAMES = 8192


cdef struct Body:
    uint8_t flags
    uint8_t traffic_class
    uint32_t size_bytes
    uint8_t data[MAX_BODY_BYTES]
