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
void convsmith_9d7b07d64b54684f_run_0(__global const void *restrict first_operand, __global const void *restrict second_operand, __global const void *restrict extra_operand, __global void *restrict out_operand) {
    __global const float *dy = (__global const float *)second_operand;
    __global const float *factors = (__global const float *)extra_operand;
    __global float *out = (__global float *)out_operand;
    float sums_local[1];
    float total_local[1];
    __global const float *x = (__global const float *)first_operand;
    const int item_x = get_local_id(0);
    total_local[0] = 0.0f;
    sums_local[0] = 0.0f;
    for (int i3 = 0; i3 < 4; i3++) {
        const int n0 = (int)((unsigned int)(item_x) / 3);
        const int n1 = n0 * -11 + item_x * 4 + i3 * 4;
        const float v2 = item_x < 12 ? x[n1] : (float)0;
        const int n3 = n0 + i3 * 4;
        const float v4 = item_x < 12 ? dy[n3] : (float)0;
        sums_local[0] = (sums_local[0] + (v2 * v4));
    }
    total_local[0] = (total_local[0] + sums_local[0]);
    if (item_x < 12) {
        const float v5 = factors[0];
        const float v6 = factors[1];
        const float v7 = out[item_x];
        out[item_x] = ((total_local[0] * v5) + ((v6 == 0.0f) ? 0.0f : (v7 * v6)));
    }
}

__kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void convsmith_9d7b07d64b54684f_bias_0(__global const void *restrict second_operand, __global const void *restrict extra_operand, __global void *restrict out_operand) {
    __global const float *dy = (__global const float *)second_operand;
    __global const float *factors = (__global const float *)extra_operand;
    __global float *out = (__global float *)out_operand;
    float sums_local[1];
    float total_local[1];
    const int item_x = get_local_id(0);
    total_local[0] = 0.0f;
    sums_local[0] = 0.0f;
    for (int i3 = 0; i3 < 4; i3++) {
        const int n0 = item_x + i3 * 4;
        const float v1 = item_x < 4 ? dy[n0] : (float)0;
        sums_local[0] = (sums_local[0] + v1);
    }
    total_local[0] = (total_local[0] + sums_local[0]);
    if (item_x < 4) {
        const float v2 = factors[0];
        const float v3 = factors[1];
        const float v4 = out[item_x];
        out[item_x] = ((total_local[0] * v2) + ((v3 == 0.0f) ? 0.0f : (v4 * v3)));
    }
}
