// Copies between a buffer and shared virtual memory, for which OpenCL has no command.
__kernel void copy(__global uchar* target, ulong target_offset, __global const uchar* source, ulong source_offset) {
  target[target_offset + get_global_id(0)] = source[source_offset + get_global_id(0)];
}
