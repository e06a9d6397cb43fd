// What a warp does together: copies to shared memory, and products on the tensor cores. Needs compute capability 8.0.
// The tests have their own of each, for the CPU.
#ifdef __CUDA_ARCH__
extern __shared__ __align__(1024) char shared_memory[];

// Addresses count from the start of shared memory, in bytes.
__device__ inline unsigned shared_address(unsigned at) { return (unsigned)__cvta_generic_to_shared(shared_memory) + at; }

// Starts to copy 16 bytes, or to write zeros unless `real`.
__device__ inline void start_copy(unsigned to, const void* from, bool real) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0) : "memory");
}
__device__ inline void end_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT>
__device__ inline void await_batches_but() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }

// Four 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8, and gets two elements of row i / 4 of each.
__device__ inline void load_matrices(unsigned (&to)[4], unsigned row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}

// The same, but a lane gets two elements of column i / 4.
__device__ inline void load_transposed(unsigned (&to)[4], unsigned row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}

__device__ inline unsigned round_to_tf32(unsigned bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

#if DTYPE == FLOAT32
#define PRODUCT_TYPES ".row.col.f32.tf32.tf32.f32 "
#define PRODUCT_SHAPE ".m16n8k8"
#elif DTYPE == BFLOAT16
#define PRODUCT_TYPES ".row.col.f32.bf16.bf16.f32 "
#define PRODUCT_SHAPE ".m16n8k16"
#else
#define PRODUCT_TYPES ".row.col.f32.f16.f16.f32 "
#define PRODUCT_SHAPE ".m16n8k16"
#endif

// sums (16 x 8) += a (16 x 16) times b (16 x 8). In float32, the sum has 8 terms.
__device__ inline void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned" PRODUCT_SHAPE PRODUCT_TYPES "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with only the first 8 columns of a, in 16 bits.
__device__ inline void multiply_half(float (&sums)[4], const unsigned (&a)[4], unsigned b) {
    asm("mma.sync.aligned.m16n8k8" PRODUCT_TYPES "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}
#endif
