// The PTX instructions that our kernels spell out, after NVIDIA's description of each.
namespace ptx {
using namespace emulator;

inline void mov_b32(unsigned &to, unsigned from) { to = from; }

inline void dp4a_u32_s32(int &sum, unsigned a, int b) {
    for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(a >> shift) * int8_t(b >> shift);
}

void cp_async_ca_shared_global(unsigned place, const void *from, size_t size, size_t read);
void cp_async_cg_shared_global(unsigned place, const void *from, size_t size, size_t read);
void cp_async_commit_group();
void cp_async_wait_group(size_t left);

// Runs `use` once the whole warp has offered its values, with a function from a lane to those.
template <class Use> void in_warp(std::initializer_list<uintptr_t> values, Use use) {
    memcpy(offered_by(own_lane()), values.begin(), values.size() * sizeof(uintptr_t));
    wait_in(AT_WARP_BARRIER);
    use(own_lane() / 4, own_lane() % 4, offered_by);
    wait_in(AT_WARP_BARRIER);
}

inline void load_matrices(std::initializer_list<unsigned *> results, unsigned row, bool is_transposed) {
    require(row % 16 == 0, "a matrix's row is misaligned");
    note(__start_shared_memory + row, 16);
    in_warp({row}, [&](int group, int member, auto of) {
        for (int matrix = 0; matrix < 4; matrix++)
            for (int i = 0; i < 2; i++) {
                int down = is_transposed ? 2 * member + i : group, along = is_transposed ? group : 2 * member + i;
                ((uint16_t *)results.begin()[matrix])[i] = ((uint16_t *)(__start_shared_memory + of(8 * matrix + down)[0]))[along];
            }
    });
}
inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned &a, unsigned &b, unsigned &c, unsigned &d, unsigned row) {
    load_matrices({&a, &b, &c, &d}, row, false);
}
inline void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(unsigned &a, unsigned &b, unsigned &c, unsigned &d, unsigned row) {
    load_matrices({&a, &b, &c, &d}, row, true);
}

// A register holds neighbouring terms: of row `group` (then 8 more) of A, or of column `group` of B. The four
// members of a group hold 16 bytes of terms, and later registers the next 16.
template <class A, class B, class Sum> void mma(std::initializer_list<Sum *> sums, std::initializer_list<uintptr_t> registers) {
    int halves = sums.size() / 2, steps = registers.size() / (halves + 1);
    in_warp(registers, [&](int group, int member, auto of) {
        for (int sum = 0; sum < 2 * halves; sum++)
            for (int step = 0; step < steps; step++)
                for (int other = 0; other < 4; other++) {
                    auto *a = (A *)&of(4 * group + other)[step * halves + sum / 2];
                    auto *b = (B *)&of(4 * (2 * member + sum % 2) + other)[steps * halves + step];
                    for (int i = 0; i < 4 / sizeof(A); i++) *sums.begin()[sum] += Sum(a[i]) * Sum(b[i]);
                }
    });
}
template <class... R> void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(float &a, float &b, float &c, float &d, R... r) {
    static_assert(sizeof...(r) == 6);
    mma<__half, __half>({&a, &b, &c, &d}, {r...});
}
struct UpperHalf {
    uint16_t bits;
    operator float() const { return __int_as_float(bits << 16); }
};
template <class... R> void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(float &a, float &b, float &c, float &d, R... r) {
    static_assert(sizeof...(r) == 6);
    mma<UpperHalf, UpperHalf>({&a, &b, &c, &d}, {r...});
}
template <class... R> void mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(float &a, float &b, float &c, float &d, R... r) {
    static_assert(sizeof...(r) == 3);
    mma<__half, __half>({&a, &b, &c, &d}, {r...});
}
template <class... R> void mma_sync_aligned_m16n8k32_row_col_s32_u8_s8_s32(int &a, int &b, int &c, int &d, R... r) {
    static_assert(sizeof...(r) == 6);
    mma<uint8_t, int8_t>({&a, &b, &c, &d}, {r...});
}
inline void mma_sync_aligned_m8n8k16_row_col_s32_u8_s8_s32(int &a, int &b, unsigned left, unsigned right) {
    mma<uint8_t, int8_t>({&a, &b}, {left, right});
}
}  // namespace ptx
