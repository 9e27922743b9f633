"""The socket options that make a socket a leg."""

#: The C functions of _legs.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]
