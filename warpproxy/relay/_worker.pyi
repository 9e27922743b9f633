"""One relay thread: an epoll loop that holds its lock except while it waits."""

#: The C functions of _worker.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]
