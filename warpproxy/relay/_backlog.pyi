"""Bounds the bytes that we have acknowledged and not yet sent, by the rate at which they leave."""

#: The C functions of _backlog.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]
