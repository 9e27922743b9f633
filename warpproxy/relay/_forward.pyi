"""Accepts and dials for a forward whose target is an address, without the GIL."""

#: The C functions of _forward.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]
