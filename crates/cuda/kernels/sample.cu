// Draws a token from the summaries of its runs. A filter reopens only the runs that reach its floor.

INLINE u64 block_best(u64 candidate) {
  __shared__ u64 parts[32];
  candidate = warp_best(candidate);
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = candidate;
  __syncthreads();
  return warp_best(parts[threadIdx.x % 32]);
}

// The `k`th highest of `count` values in shared memory, or LOWEST if there are fewer.
INLINE float kth_highest(const float* values, int count, int k) {
  u64 best = candidate(LOWEST, 0);
  for (int first = 0; first < count; first += 256) {
    const float own = values[min(first + threadIdx.x / 4, count - 1)];
    float reaching = 0.f;
    _Pragma("unroll 8") for (int other = threadIdx.x % 4; other < count; other += 4) reaching += values[other] >= own;
    if (warp_sum<1, 4>(reaching) >= k) best = max(best, candidate(own, 0));
  }
  return score_of(block_best(best));
}

KERNEL(Sample, 1024) {
  constexpr int GROUPS = 256, MOST_CONTENDERS = 512;
  __shared__ float group_maxima[GROUPS], contenders[MOST_CONTENDERS];
  __shared__ int contender_count;
  release_next();
  const Draw draw = args.draws[blockIdx.x];
  await_inputs();
  const Summary* summaries = args.summaries + blockIdx.x * args.runs;
  // Neighbouring runs go to different warps, since likely tokens cluster.
  const int own_run = threadIdx.x % 32 * 32 + threadIdx.x / 32;
  auto each_summary = [&](auto visit) { for (int run = threadIdx.x; run < args.runs; run += 1024) visit(summaries[run]); };
  auto each_run = [&](float floor, auto visit) {
    for (int first = 0; first < args.runs; first += 1024) {
      const bool reaches = first + own_run < args.runs && summaries[first + own_run].highest >= floor;
      for (u32 lanes = __ballot_sync(WARP, reaches); lanes; lanes &= lanes - 1) {
        const int run = first + (__ffs(lanes) - 1) * 32 + threadIdx.x / 32;
        float x[4];
        load_run(args.logits, draw.row, run, x);
        visit(run, x);
      }
    }
  };
  auto finish = [&](u32 token) {
    if (threadIdx.x == 0) *draw.result = token;
    if (threadIdx.x == 0 && draw.next) *draw.next = token;
  };

  u64 best = 0;
  each_summary([&](Summary run) { best = max(best, candidate(run.highest, 0)); });
  const float group_maximum = warp_max<1, 1024 / GROUPS>(best ? score_of(best) : -infinity());
  if (threadIdx.x % (1024 / GROUPS) == 0) group_maxima[threadIdx.x / (1024 / GROUPS)] = group_maximum;
  if (threadIdx.x == 0) contender_count = 0;
  const float highest = score_of(block_best(best));
  if (!(fabsf(highest) < infinity())) return finish(NO_TOKEN);
  best = 0;
  float total = 0.f;
  each_summary([&](Summary run) {
    if (!run.best) return;
    const float lag = (run.highest - highest) * (draw.sharpness > 0.f ? draw.sharpness : 1.f);
    best = max(best, candidate(score_of(run.best) + lag, token_of(run.best)));
    total += run.mass * __expf(lag);
  });
  u32 token = token_of(block_best(best));
  if (!(draw.sharpness > 0.f)) return finish(token);

  float top_k_floor = LOWEST;
  if (draw.top_k > 0 && draw.top_k < args.logits.width) {
    // At least k logits reach the kth highest of some groups' maxima, and seldom many more.
    const float bound = kth_highest(group_maxima, GROUPS, draw.top_k);
    each_run(bound, [&](int, float(&x)[4]) {
      UNROLL for (int i = 0; i < 4; i++) {
        const int place = x[i] >= bound ? atomicAdd(&contender_count, 1) : MOST_CONTENDERS;
        if (place < MOST_CONTENDERS) contenders[place] = x[i];
      }
    });
    __syncthreads();
    u32 low = order_key(bound), high = order_key(highest);
    if (contender_count <= MOST_CONTENDERS) low = high = order_key(kth_highest(contenders, contender_count, draw.top_k));
    // Otherwise this halves the range of floors until one keeps exactly k tokens, or only ties are left.
    while (low < high) {
      const u32 middle = low + (high - low + 1) / 2;
      const float floor = from_order_key(middle);
      float count = 0.f;
      each_summary([&](Summary run) { count += run.highest >= floor; });
      count = block_sum(count);
      if (count <= draw.top_k) {
        count = 0.f;
        each_run(floor, [&](int, float(&x)[4]) { UNROLL for (int i = 0; i < 4; i++) count += x[i] >= floor; });
        count = block_sum(count);
      }
      if (count >= draw.top_k) low = middle;
      if (count <= draw.top_k) high = count == draw.top_k ? middle : middle - 1;
    }
    top_k_floor = from_order_key(low);
  }
  auto mass = [&](float floor) {
    float sum = 0.f;
    each_run(floor, [&](int, float(&x)[4]) { sum += mass_in_lane(draw, x, floor, highest); });
    return block_sum(sum);
  };
  const float nucleus = draw.top_p < 1.f ? draw.top_p * (top_k_floor > LOWEST ? mass(top_k_floor) : block_sum(total)) : 0.f;
  // The winner of a wider set also wins every subset that holds it, so a loser only raises the floor.
  float floor = fmaxf(top_k_floor, highest + draw.min_p_gap);
  while (true) {
    float logit = load(args.logits, draw.row, token);
    if (logit < floor) {
      best = 0;
      each_run(floor, [&](int run, float(&x)[4]) { best = max(best, best_in_lane(draw, run, x, floor, highest)); });
      token = token_of(block_best(best));
      logit = load(args.logits, draw.row, token);
    }
    if (draw.top_p >= 1.f || logit == highest) return finish(token);
    floor = nextafterf(logit, infinity());
    if (mass(floor) < nucleus) return finish(token);
  }
}
