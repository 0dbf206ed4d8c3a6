// Hopper's clusters and warpgroups.

// Must come between writing shared memory and the copy engine's or a warpgroup's use of it.
INLINE void show_to_copy_engine() {
#if HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Makes what each block of the cluster has written to its shared memory visible to all. A block that
// is launched without a cluster is a cluster of one.
INLINE void await_cluster() {
#if CLUSTER > 1
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// Keeps a block's shared memory there while the others still read it.
INLINE void outlast_cluster() {
#if CLUSTER > 1
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// What the cluster's block number `rank` has at this address of shared memory.
INLINE float4 load_from_cluster(const float* own, int rank) {
#if CLUSTER > 1
  float4 x;
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(shared_address(own)), "r"(rank));
  return x;
#else
  return *(const float4*)own;
#endif
}

#if WARPGROUPS
INLINE void start_warpgroup() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_warpgroup() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void await_warpgroup() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define FOUR(sums) "+f"((sums)[0]), "+f"((sums)[1]), "+f"((sums)[2]), "+f"((sums)[3])
#define SIXTEEN(sums) FOUR((sums)[0]), FOUR((sums)[1]), FOUR((sums)[2]), FOUR((sums)[3])

// `mma_bf16` for COUNT tokens at once, which lie in shared memory as swizzled rows of 128 bytes.
template <int COUNT> INLINE void warpgroup_mma(float (*sums)[4], const u32* a, u32 tokens) {
  // The 128-byte swizzle, and 1,024 bytes from eight rows to the next eight.
  const u64 layout = 1ull << 62 | 64ull << 32 | 1 << 16 | (tokens >> 4 & 0x3fff);
  if constexpr (COUNT == 32) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                 : SIXTEEN(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(layout));
  } else {
    static_assert(COUNT == 64);
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : SIXTEEN(sums), SIXTEEN(sums + 4) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(layout));
  }
}
#endif
