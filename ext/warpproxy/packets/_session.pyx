"""Authenticates a pair's frames, and refuses those that have been seen before.

Each process draws an id. A frame's nonce is its sender's id, its receiver's and the counter, so it
is worthless to any other process and in the other direction. A hello names its sender, and has zero
for the receiver. A new id is believed only once a hello from it has echoed our current challenge.

The whole frame is the associated data of XChaCha20-Poly1305: nothing is encrypted.
"""

import secrets

cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from warpproxy.packets.frames cimport (
    BODY_AT, CHALLENGE_AT, COUNTER_AT, HELLO, MAX_FRAME_BYTES, PARTNER_AT, RESPONSE_AT, SENDER_AT,
    SITE_AT, TAG_BYTES,
)
from warpproxy.packets.wire cimport load16, load32, load64, store16, store32, store64


cdef void make_nonce(
    uint8_t *nonce, uint64_t sender, uint64_t receiver, uint64_t counter
) noexcept nogil:
    store64(nonce, sender)
    store64(nonce + 8, receiver)
    store64(nonce + 16, counter)


@cython.final
cdef class Session:
    def __cinit__(self, bytes key not None, uintptr_t seal, uintptr_t verify):
        """`seal` and `verify` are the addresses of libsodium's functions."""
        if len(key) != KEY_BYTES:
            raise ValueError("a key has 32 bytes")
        memcpy(self._key, <const char *>key, KEY_BYTES)
        self._seal, self._verify = <Seal>seal, <Verify>verify
        self._own_id = secrets.randbits(64) | 1
        self._challenge = secrets.randbits(64)

    cdef uint32_t seal(self, uint8_t *frame, uint32_t size_bytes) noexcept nogil:
        cdef uint8_t nonce[24]
        cdef bint is_hello = frame[0] == HELLO
        self._counter += 1
        store16(frame + COUNTER_AT, <uint32_t>(self._counter >> 32))
        store32(frame + COUNTER_AT + 2, <uint32_t>self._counter)
        if is_hello:
            store64(frame + SENDER_AT, self._own_id)
            store64(frame + PARTNER_AT, self._partner_id)
            store64(frame + CHALLENGE_AT, self._challenge)
            store64(frame + RESPONSE_AT, self._response)
        make_nonce(nonce, self._own_id, 0 if is_hello else self._partner_id, self._counter)
        self._seal(
            frame, frame + size_bytes, NULL, frame, 0, frame, size_bytes, NULL, nonce, self._key
        )
        return size_bytes + TAG_BYTES

    cdef Opening open(self, const uint8_t *frame, uint32_t size_bytes) noexcept nogil:
        if not BODY_AT + TAG_BYTES <= size_bytes <= MAX_FRAME_BYTES:
            return FORGED
        size_bytes -= TAG_BYTES
        cdef bint is_hello = frame[0] == HELLO
        if is_hello and size_bytes < SITE_AT:
            return FORGED
        cdef uint64_t sender = load64(frame + SENDER_AT) if is_hello else self._partner_id
        cdef uint64_t counter = (
            <uint64_t>load16(frame + COUNTER_AT) << 32 | load32(frame + COUNTER_AT + 2)
        )
        cdef uint8_t nonce[24]
        make_nonce(nonce, sender, 0 if is_hello else self._own_id, counter)
        if self._verify(
            NULL, NULL, frame, 0, frame + size_bytes, frame, size_bytes, nonce, self._key
        ):
            return FORGED
        if sender == self._own_id or (sender == self._partner_id and not self._is_new(counter)):
            return REPLAYED
        if is_hello:
            self._response = load64(frame + CHALLENGE_AT)
        if sender == self._partner_id:
            return FRESH
        if load64(frame + RESPONSE_AT) != self._challenge:
            return UNPROVEN
        self._challenge += 1
        self._partner_id = sender
        self._floor = self._highest = counter
        memset(self._seen, 0, sizeof(self._seen))
        return ADOPTED

    cdef bint is_for_us(self, const uint8_t *hello) noexcept nogil:
        return load64(hello + PARTNER_AT) == self._own_id

    cdef bint _is_new(self, uint64_t counter) noexcept nogil:
        if counter <= self._floor or counter + REPLAY_WINDOW <= self._highest:
            return False
        if self._seen[counter % REPLAY_WINDOW] == counter:
            return False
        self._seen[counter % REPLAY_WINDOW] = counter
        self._highest = max(self._highest, counter)
        return True
