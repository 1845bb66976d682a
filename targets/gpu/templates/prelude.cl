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

float from_bfloat(ushort bits) { return as_float((uint)bits << 16); }
ushort to_bfloat(float value) {
    uint word = as_uint(value);
    return value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
}
