"""Device buffers and their views, safe to share between streams."""

from spoc.memory.buffer import Buffer, empty, to_device, zeros
from spoc.memory.pool import release_cached_memory

__all__ = ["Buffer", "empty", "release_cached_memory", "to_device", "zeros"]
