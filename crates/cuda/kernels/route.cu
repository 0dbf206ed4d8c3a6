// Picks each token's experts, of EXPERTS. A warp takes a token; expert `e` is in lane `e % 32`.

constexpr int OWN = (EXPERTS + 31) / 32;
// Ranks are order keys. Experts that may not be picked rank under all others, and picked ones lowest.
constexpr u32 PICKED = 0, BARRED = 1;

// The index of the highest rank, the lowest of equals.
INLINE int best_of(const u32 (&ranks)[OWN]) {
  u32 best = 0, index = 0xffffffffu;
  UNROLL for (int i = 0; i < OWN; i++) best = max(best, ranks[i]);
  best = __reduce_max_sync(WARP, best);
  UNROLL for (int i = OWN - 1; i >= 0; i--) if (ranks[i] == best) index = 32 * i + threadIdx.x;
  return __reduce_min_sync(WARP, index);
}

INLINE void bar_groups(const Route& args, u32 (&ranks)[OWN]) {
  __shared__ float biased[32 * OWN], merits[EXPERTS / 2 + 1];
  const int size = EXPERTS / args.groups;
  UNROLL for (int i = 0; i < OWN; i++) biased[32 * i + threadIdx.x] = from_order_key(ranks[i]);
  __syncwarp();
  for (int group = threadIdx.x; group < args.groups; group += 32) {
    float best = -infinity(), next = -infinity();
    for (int i = 0; i < size; i++) next = fmaxf(next, fminf(best, biased[group * size + i])), best = fmaxf(best, biased[group * size + i]);
    merits[group] = best + next;
  }
  __syncwarp();
  UNROLL for (int i = 0; i < OWN; i++) {
    const int own = (32 * i + threadIdx.x) / size;
    if (own >= args.groups) continue;
    int better = 0;
    for (int group = 0; group < args.groups; group++) better += merits[group] > merits[own] || (merits[group] == merits[own] && group < own);
    if (better >= args.kept_groups) ranks[i] = BARRED;
  }
}

KERNEL(Route, 32) {
  release_next();
  await_inputs();
  const int row = blockIdx.x, lane = threadIdx.x;
  float scores[OWN], highest = NO_SCORE, total = 0.f;
  UNROLL for (int i = 0; i < OWN; i++) {
    scores[i] = 32 * i + lane < EXPERTS ? load(args.logits, row, 32 * i + lane) : -infinity();
    highest = fmaxf(highest, scores[i]);
  }
  highest = warp_max(highest);
  UNROLL for (int i = 0; i < OWN; i++) scores[i] = args.softmax ? __expf(scores[i] - highest) : sigmoid(scores[i]), total += scores[i];
  total = args.softmax ? warp_sum(total) : 1.f;
  u32 ranks[OWN];
  UNROLL for (int i = 0; i < OWN; i++) {
    const int expert = 32 * i + lane;
    scores[i] /= total;
    ranks[i] = expert < EXPERTS ? max(BARRED + 1, order_key(scores[i] + (args.choice_bias ? args.choice_bias[expert] : 0.f))) : PICKED;
  }
  if (args.groups) bar_groups(args, ranks);

  int places[OWN];
  float chosen = 0.f;
  UNROLL for (int i = 0; i < OWN; i++) places[i] = -1;
  for (int place = 0; place < args.top_k; place++) {
    const int expert = best_of(ranks);
    UNROLL for (int i = 0; i < OWN; i++) if (32 * i + lane == expert) ranks[i] = PICKED, places[i] = place, chosen += scores[i];
  }
  chosen = args.normalize ? warp_sum(chosen) + 1e-20f : 1.f;
  UNROLL for (int i = 0; i < OWN; i++) {
    const int expert = 32 * i + lane;
    if (places[i] >= 0) args.picks[row * args.top_k + places[i]] = {expert, scores[i] / chosen * (args.factors ? args.factors[expert] : 1.f)};
  }
}
