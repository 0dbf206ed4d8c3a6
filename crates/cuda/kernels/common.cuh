// What every kernel uses. The argument types and constants come before this, from `abi.rs`.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(1, 1, CLUSTER)
#else
#define IN_CLUSTERS
#endif
#define KERNEL(Arguments, ...) \
  extern "C" __global__ void IN_CLUSTERS __launch_bounds__(__VA_ARGS__) ENTRY(const __grid_constant__ Arguments args)

constexpr u32 WARP = 0xffffffffu;
constexpr float LOG2_E = 1.44269504f;
// Stands for the maximum of no scores. It is finite, so that subtracting it makes no NaN.
constexpr float NO_SCORE = -1e30f;

INLINE float infinity() { return __int_as_float(0x7f800000); }

// A kernel may start while the ones before it still run. Until `await_inputs` it may read only
// weights and the step's description, and write nothing. Every block must get there.
INLINE void release_next() {
#if HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_inputs() {
#if HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Both arguments are multiples of 16. Only Hopper can do it in one instruction; others skip it.
INLINE void prefetch_range(const void* address, u32 bytes) {
#if HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

INLINE void copy_async(u32 shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 by 8, as tensor-core operands. Each lane gives the address of one row.
template <bool TRANSPOSED> INLINE void load_matrices(u32 (&words)[4], u32 row) {
  if (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row));
  }
}

INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

INLINE float from_f16(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// These keep NaN, unlike `fminf` and `fmaxf`.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float at_least(float x, float limit) { return x < limit ? limit : x; }

INLINE u16 saturate_f16(float x) { return (u16)pack_f16(at_most(at_least(x, -65504.f), 65504.f), 0.f); }

INLINE float exp2_fast(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Integers that order as the floats do.
INLINE u32 order_key(float x) {
  u32 bits = __float_as_uint(x);
  return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

INLINE float from_order_key(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu)); }

// Reduces over the lanes that differ in the bits from FIRST up to but not including END.
template <int FIRST = 1, int END = 32> INLINE float warp_sum(float x) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) x += __shfl_xor_sync(WARP, x, bit);
  return x;
}

template <int FIRST = 1, int END = 32> INLINE float warp_max(float x) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, bit));
  return x;
}

// Every thread of a one-dimensional block gets the result.
INLINE float block_sum(float x) {
  __shared__ float parts[32];
  x = warp_sum(x);
  if (blockDim.x == 32) return x;
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? parts[threadIdx.x % 32] : 0.f);
}

// `sums += a · b`, 16 by 16 times 16 by 8, in the fragments that the PTX manual gives for m16n8k16.
#define DEFINE_MMA(name, type)                                                                    \
  INLINE void name(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                            \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                  \
  }
DEFINE_MMA(mma_bf16, "bf16")
DEFINE_MMA(mma_f16, "f16")

INLINE u64 index_of(const Tensor& tensor, int row, int column) { return (u64)row * tensor.stride + column; }

INLINE float load(const Tensor& tensor, int row, int column) {
  u64 at = index_of(tensor, row, column);
  return tensor.is_bf16 ? low_bf16(((u16*)tensor.data)[at]) : ((float*)tensor.data)[at];
}

INLINE void store(const Tensor& tensor, int row, int column, float x) {
  u64 at = index_of(tensor, row, column);
  if (tensor.is_bf16) ((u16*)tensor.data)[at] = (u16)pack_bf16(x, 0.f);
  else ((float*)tensor.data)[at] = x;
}

// Four columns from a multiple of four.
INLINE void load4(const Tensor& tensor, int row, int column, float (&x)[4]) {
  u64 at = index_of(tensor, row, column) / 4;
  if (tensor.is_bf16) {
    uint2 pairs = ((uint2*)tensor.data)[at];
    x[0] = low_bf16(pairs.x), x[1] = high_bf16(pairs.x), x[2] = low_bf16(pairs.y), x[3] = high_bf16(pairs.y);
  } else {
    float4 four = ((float4*)tensor.data)[at];
    x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
  }
}

// Columns past the width get zeros, as the padding of a row must hold.
INLINE void store4(const Tensor& tensor, int row, int column, float (&x)[4]) {
  UNROLL for (int i = 0; i < 4; i++) if (column + i >= tensor.width) x[i] = 0.f;
  u64 at = index_of(tensor, row, column) / 4;
  if (tensor.is_bf16) ((uint2*)tensor.data)[at] = make_uint2(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]));
  else ((float4*)tensor.data)[at] = make_float4(x[0], x[1], x[2], x[3]);
}

INLINE float sigmoid(float x) { return __fdividef(1.f, 1.f + exp2_fast(at_most(-x * LOG2_E, 120.f))); }
INLINE float softplus(float x) { return at_least(x, 0.f) + log1pf(__expf(-fabsf(x))); }

// An activation is this with an `up` of one.
INLINE float gate(const Function& function, float x, float up) {
  switch (function.kind) {
    case SILU: return x * sigmoid(x) * up;
    case GELU_TANH: return x * sigmoid(1.5957692f * (x + 0.044715f * x * x * x)) * up;
    case RELU_SQUARED: return at_least(x, 0.f) * at_least(x, 0.f) * up;
    case SIGMOID: return sigmoid(x) * up;
    case SOFTPLUS: return softplus(x) * up;
    case SOFTCAP: return function.limit * tanhf(x / function.limit) * up;
    default:
      x = at_most(x, function.limit);
      return x * sigmoid(function.alpha * x) * (at_most(at_least(up, -function.limit), function.limit) + 1.f);
  }
}
