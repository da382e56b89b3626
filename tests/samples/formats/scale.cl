// y = factor * x. FLAW=1 gives wrong values, and FLAW=2 does not compile.
#if FLAW == 2
#error flawed
#endif
__kernel void scale(__global float *y, __global const float *x, float factor, int n) {
    int i = get_global_id(0);
    if (i < n) y[i] = factor * x[i] + FLAW + OFFSET;
}
