# What paired gateways exchange in UDP, once they have greeted (see greeting.py).
# Numbers are in network order.
#
#   0 kind   1 door (3)   4 session (4)   8 counter (4)   12 sent at, in us (4)   16 body   tag (16)
#
# The door is drawn by the receiving process, so that its rules can keep junk from it. The first
# 12 bytes are the nonce of ChaCha20-Poly1305, and the rest is encrypted.

cdef enum:
    # The high half of the kind is the format's version.
    STATUS = 0x21
    DIGESTS = 0x22
    ASK = 0x23
    REPAIR = 0x24

    SESSION_AT = 4
    COUNTER_AT = 8
    SENT_AT = 12
    BODY_AT = 16
    TAG_BYTES = 16
    # All but a repair fit into 576 bytes of IPv4, and so cross any path.
    MAX_BODY_BYTES = 516

    # STATUS: 0 flags, 1 the serial of the sender's site, 2 that of the receiver's as the sender
    # knows it, 3 the one-way delay from the receiver (4), 7 the site, until it is known.
    HEARS_PARTNER = 1
    WANTS_ORDER = 2
    HAS_SITE = 4
    LEAVING = 8
    OWN_SERIAL_AT = 1
    KNOWN_SERIAL_AT = 2
    DELAY_AT = 3
    SITE_AT = 7
    MAX_SITE_BYTES = MAX_BODY_BYTES - SITE_AT

    # DIGESTS: records, each for consecutive packets of one flow.
    #   0 flow (4)   4 the first packet's number (4)   8 count   9 flags   10 hint (4)   14 entries
    # The hint is a byte for each address and port as the packets left. An entry is
    #   0 the low half of the payload's hash (4)   4 its size (2)   6 its age, in ticks (2)
    FIRST_AT = 4
    COUNT_AT = 8
    FLAGS_AT = 9
    HINT_AT = 10
    RECORD_BYTES = 14
    SIZE_AT = 4
    AGE_AT = 6
    ENTRY_BYTES = 8
    TICK_US = 16
    # The flow's digests follow its packets closely, so a packet can wait for its own.
    PROMPT = 1
    # Digests go with the first packet after the least wait, or alone after the longest.
    PROMPT_LEAST_US = 1500
    PROMPT_LONGEST_US = 6000
    LAZY_LEAST_US = 15000
    LAZY_LONGEST_US = 25000

    # ASK: 0 flow (4), 4 the number of a packet that arrived (4), 8 the high half of its hash (4),
    # 12 the numbers that are missing (4 each). Only a gateway that sees the flow can know the hash.
    WITNESS_AT = 4
    PROOF_AT = 8
    NUMBERS_AT = 12

    # REPAIR: 0 flow (4), 4 number (4), 8 offset (2), 10 a piece of the payload.
    # A payload that would exceed MAX_BODY_BYTES goes in halves, which fit wherever it would have.
    NUMBER_AT = 4
    OFFSET_AT = 8
    PIECE_AT = 10

    MAX_PACKET_BYTES = 1500
    MAX_MESSAGE_BYTES = BODY_AT + PIECE_AT + (MAX_PACKET_BYTES >> 1) + TAG_BYTES
