// y += a * x. Each work-item handles ITEMS elements, a block's width apart.
__kernel void saxpy(__global float *y, __global const float *x, float a, int n) {
    int first = get_group_id(0) * get_local_size(0) * ITEMS + get_local_id(0);
    for (int item = 0; item < ITEMS; item++) {
        int i = first + item * get_local_size(0);
        if (i < n) y[i] += a * x[i];
    }
}
