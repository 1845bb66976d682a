#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define LOAD_HALVES(n, p) convert_float##n(*(__global const half##n *)(p))
#define STORE_HALVES(n, value, p) (*(__global half##n *)(p) = convert_half##n##_rte(value))
#define READ_HALF_PIXEL(image, i) convert_float4(read_imageh(image, i))
#else
#define LOAD_HALVES(n, p) vloada_half##n(0, p)
#define STORE_HALVES(n, value, p) vstorea_half##n##_rte(value, 0, p)
#define READ_HALF_PIXEL(image, i) read_imagef(image, i)
#endif

void add_atomically(volatile __global float *sum, float term) {
    volatile __global uint *bits = (volatile __global uint *)sum;
    uint expected, seen = 0;
    do {
        expected = seen;
        seen = atomic_cmpxchg(bits, expected, as_uint(as_float(expected) + term));
    } while (seen != expected);
}

__kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void convsmith_13391193e67db42f_run_0(__global const void *restrict first_operand, __global const void *restrict second_operand, __global void *restrict out_operand) {
    __global const float *bias = (__global const float *)second_operand;
    float sums_local[1];
    float total_local[1];
    __global const float *weights = (__global const float *)second_operand;
    __global const float *x = (__global const float *)first_operand;
    __global float *y = (__global float *)out_operand;
    const int item_x = get_local_id(0);
    total_local[0] = 0.0f;
    sums_local[0] = 0.0f;
    for (int i3 = 0; i3 < 3; i3++) {
        const int n0 = (int)((unsigned int)(item_x) / 4);
        const int n1 = (int)((unsigned int)(item_x) / 16);
        const int n2 = n0 + n1 * -4 + i3;
        const int n3 = n1 * 8 + item_x + i3 * 4;
        const float v4 = item_x < 16 && n2 >= 0 && n2 < 6 ? x[n3] : (float)0;
        const int n5 = n0 * -4 + item_x + i3 * 4;
        const float v6 = (weights + n5)[16];
        sums_local[0] = (sums_local[0] + (v4 * v6));
    }
    total_local[0] = (total_local[0] + sums_local[0]);
    if (item_x < 16) {
        const int n7 = (int)((unsigned int)(item_x) / 4);
        const int n8 = n7 * -4 + item_x;
        const float v9 = bias[n8];
        y[item_x] = (total_local[0] + v9);
    }
}

__kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void convsmith_13391193e67db42f_pack_0(__global const void *restrict second_operand, __global void *restrict out_operand) {
    __global float *bias = (__global float *)out_operand;
    __global const float *given_bias = (__global const float *)second_operand;
    const int item_x = get_local_id(0);
    if (item_x < 4) {
        const float v0 = given_bias[item_x];
        bias[item_x] = v0;
    }
}

__kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void convsmith_13391193e67db42f_pack_1(__global const void *restrict first_operand, __global void *restrict out_operand) {
    __global const float *w = (__global const float *)first_operand;
    __global float *weights = (__global float *)out_operand;
    const int item_x = get_local_id(0);
    if (item_x < 12) {
        const int n0 = (int)((unsigned int)(item_x) / 4);
        const int n1 = n0 * -11 + item_x * 3;
        const float v2 = w[n1];
        (weights + item_x)[16] = v2;
    }
}
