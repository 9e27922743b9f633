from libc.stdint cimport uint8_t, uint32_t, uint64_t


cdef enum:
    REPLAY_WINDOW = 16384
    KEY_BYTES = 32


cdef enum Opening:
    FORGED
    REPLAYED
    # An authentic hello from a process that has yet to answer our challenge.
    UNPROVEN
    # The hello that has answered it: the partner is now this process.
    ADOPTED
    FRESH


# libsodium's crypto_aead_xchacha20poly1305_ietf_encrypt_detached and _decrypt_detached.
ctypedef int (*Seal)(
    uint8_t *ciphertext, uint8_t *tag, unsigned long long *tag_bytes, const uint8_t *message,
    unsigned long long message_bytes, const uint8_t *data, unsigned long long data_bytes,
    const uint8_t *unused, const uint8_t *nonce, const uint8_t *key,
) noexcept nogil
ctypedef int (*Verify)(
    uint8_t *message, uint8_t *unused, const uint8_t *ciphertext,
    unsigned long long ciphertext_bytes, const uint8_t *tag, const uint8_t *data,
    unsigned long long data_bytes, const uint8_t *nonce, const uint8_t *key,
) noexcept nogil


cdef class Session:
    cdef Seal _seal
    cdef Verify _verify
    cdef uint8_t _key[KEY_BYTES]
    cdef uint64_t _own_id, _partner_id, _challenge, _response, _counter, _highest, _floor
    cdef uint64_t _seen[REPLAY_WINDOW]

    # Fills in the counter, a hello's ids and challenges, and the tag. Returns the new size.
    cdef uint32_t seal(self, uint8_t *frame, uint32_t size_bytes) noexcept nogil
    cdef Opening open(self, const uint8_t *frame, uint32_t size_bytes) noexcept nogil
    # Whether the sender of an opened hello has adopted this process.
    cdef bint is_for_us(self, const uint8_t *hello) noexcept nogil
    cdef bint _is_new(self, uint64_t counter) noexcept nogil
