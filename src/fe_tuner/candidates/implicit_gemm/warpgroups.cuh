// Products by four warps together, which read their right side from shared memory. Needs compute capability 9.0 exactly.
// The tests have their own of each, for the CPU.
#ifdef __CUDA_ARCH__
// A barrier for one of a block's teams, which have COUNT threads each.
template <int COUNT>
__device__ inline void await_team(unsigned team) { asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(COUNT) : "memory"); }

// Each thread calls this once its copies have landed, and before the barrier.
__device__ inline void show_copies_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void begin_batch_of_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_batch_of_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT>
__device__ inline void await_products_but() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory"); }

// Keeps the compiler from moving a use of the sums in among the products.
__device__ inline void pin(Sums& sums) {
#pragma unroll
    for (int i = 0; i < ROW_TILES * COLUMN_TILES * 4; i++) asm volatile("" : "+f"(sums[i / 4 / COLUMN_TILES][i / 4 % COLUMN_TILES][i % 4])::"memory");
}

// Starts sums (16 x 8 TILES) += a (16 x 16) times b. Each column of b is 32 bytes of a swizzled row of ROW_BYTES.
template <int ROW_BYTES, int TILES>
__device__ inline void start_product(float (&sums)[TILES][4], const unsigned (&a)[4], unsigned b) {
    constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3, EIGHT_ROWS = 8 * ROW_BYTES / 16;
    const u64 descriptor = SWIZZLE << 62 | EIGHT_ROWS << 32 | 1 << 16 | (shared_address(0) / 16 % 16384 + b / 16);
    asm volatile(WARPGROUP_PRODUCT : ALL_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));
}
#endif
