"""CLBlast's SGEMM through ctypes (Debian: libclblast1), given its temporary buffer ahead of time."""

import ctypes
from ctypes import byref, c_float, c_size_t, c_void_p

import numpy as np
import pyopencl as cl

ROW_MAJOR, NO_TRANSPOSE = 101, 111


def sgemm(device, a, b):
    """A function that queues a @ b on the device's current stream, and one that fetches the result."""
    library, queue = ctypes.CDLL("libclblast.so.1"), device.current_stream.handle
    (m, k), n = a.shape, b.shape[1]
    c = np.zeros((m, n), np.float32)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(queue.context, flags, hostbuf=array) for array in (a, b, c)]
    head, handle = [ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, *map(c_size_t, (m, n, k))], c_void_p(queue.int_ptr)

    needed = c_size_t()
    assert not library.CLBlastSGemmTempBufferSize(
        *head, *map(c_size_t, (0, k, 0, n, 0, n)), byref(handle), byref(needed)
    )
    buffers.append(cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(needed.value, 4)))

    def run():
        left, right, out = (
            (c_void_p(x.int_ptr), c_size_t(0), c_size_t(pitch)) for x, pitch in zip(buffers, (k, n, n), strict=False)
        )
        args = (*head, c_float(1), *left, *right, c_float(0), *out, byref(handle), None, c_void_p(buffers[3].int_ptr))
        assert not library.CLBlastSgemmWithTempBuffer(*args)

    def fetch():
        cl.enqueue_copy(queue, c, buffers[2])
        return c

    return run, fetch
