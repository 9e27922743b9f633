"""Each worker's pool of pipes. A flow borrows one only while it holds bytes."""

#: The C functions of _pipes.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]
