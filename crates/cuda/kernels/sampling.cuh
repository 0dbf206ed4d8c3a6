// The draw that `Sampling::sample` defines, with the same noise.

constexpr u32 NO_TOKEN = 0xffffffffu;

INLINE u64 split_mix(u64 x) {
  x += 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

INLINE u64 noise_of(const Draw& draw) { return split_mix(split_mix(draw.seed) ^ draw.position); }

INLINE float gumbel(u64 noise, u32 token) {
  u32 x = token * 0x9e3779b9u + (u32)noise;
  x = (x ^ x >> 16) * 0x21f0aaadu ^ (u32)(noise >> 32);
  x = (x ^ x >> 15) * 0x735a2d97u;
  return -logf(-log1pf(-fminf(((float)(x ^ x >> 15) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f)));
}

// Candidates order by score, then by the lower token. Zero is none.
INLINE u64 candidate(float score, u32 token) { return (u64)order_key(score + 0.f) << 32 | ~token; }
INLINE u32 token_of(u64 candidate) { return ~(u32)candidate; }
INLINE float score_of(u64 candidate) { return from_order_key(candidate >> 32); }

INLINE u64 warp_best(u64 candidate) {
  const u32 key = __reduce_max_sync(WARP, (u32)(candidate >> 32));
  return (u64)key << 32 | __reduce_max_sync(WARP, candidate >> 32 == key ? (u32)candidate : 0);
}

// A lane's four logits of a run. Those past the end are impossible.
INLINE void load_run(const Tensor& logits, int row, int run, float (&x)[4]) {
  const int first = run * SAMPLE_RUN + threadIdx.x % 32 * 4;
  if (first < logits.width) load4(logits, row, first, x);
  UNROLL for (int i = 0; i < 4; i++) if (first + i >= logits.width) x[i] = -infinity();
}

// A lane's best candidate among its logits that reach `floor`, scored relative to `highest`.
INLINE u64 best_in_lane(const Draw& draw, int run, const float (&x)[4], float floor, float highest) {
  u64 best = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 token = run * SAMPLE_RUN + threadIdx.x % 32 * 4 + i;
    if (!(x[i] >= floor)) continue;
    best = max(best, candidate(draw.sharpness > 0.f ? (x[i] - highest) * draw.sharpness + gumbel(noise_of(draw), token) : x[i] - highest, token));
  }
  return best;
}

INLINE float mass_in_lane(const Draw& draw, const float (&x)[4], float floor, float highest) {
  float mass = 0.f;
  UNROLL for (int i = 0; i < 4; i++) if (x[i] >= floor) mass += __expf((x[i] - highest) * draw.sharpness);
  return mass;
}

constexpr float LOWEST = -3.40282347e38f;
