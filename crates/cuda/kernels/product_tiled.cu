// Products of TOKENS tokens at a time, unpacking weights in registers.
//
// A warp holds two tiles of rows: neighbours, or a gate and an up tile. A block is ROW_WARPS by
// DEPTH_WARPS warps, fed through STAGES stages of shared memory. The CLUSTER blocks of a cluster share
// out the columns. With WARPGROUPS, four warps multiply as one, in the background.

constexpr int THREADS = 32 * ROW_WARPS * DEPTH_WARPS;
constexpr int INPUT_BYTES = DEPTH_WARPS * TOKENS * 128;
constexpr int STAGE_BYTES = (INPUT_BYTES + ROW_WARPS * DEPTH_WARPS * 2 * BLOCK_BYTES + 1023) / 1024 * 1024;
// The stages on their way. Warpgroups still read the stage before the current one.
constexpr int AHEAD = STAGES - 1 - WARPGROUPS;
// The threads that copy inputs, a power of two, and the tokens that each of them copies for.
constexpr int COPIERS = THREADS >= 512 ? 512 : THREADS >= 256 ? 256 : THREADS >= 128 ? 128 : THREADS >= 64 ? 64 : 32;
constexpr int OWN_TOKENS = (TOKENS * 8 + COPIERS - 1) / COPIERS;
// A warp's results for one token, padded so that writing them meets in no bank.
constexpr int RESULT_PITCH = 36, DEPTH_RESULTS = ROW_WARPS * TOKENS * RESULT_PITCH;

using Sums = float[2][TOKENS / 8][4];
template <int N> struct Count { static constexpr int value = N; };

// Keeps a value in its register, where the compiler would work it out again in every round.
template <class T> INLINE void pin(T*& pointer) { asm volatile("" : "+l"(pointer)); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)); }

template <int USED> INLINE void pin(Sums& sums) {
  UNROLL for (int i = 0; i < USED; i++) asm volatile("" : "+f"(sums[i % 2][i / 8][i / 2 % 4]));
}

INLINE void next_stage(u32& offset) { offset = offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES; }

// Adds the product of two blocks and the first USED tokens at `inputs`, whose 16-byte pieces are
// swizzled by the token's number.
template <int USED> INLINE void multiply(Sums& sums, const char* blocks, u32 inputs) {
  const int lane = threadIdx.x % 32;
  u32 pairs[2][16];
#if WARPGROUPS
  UNROLL for (int half = 0; half < 2; half++) {
    const Block block = load_block<false>(blocks + half * BLOCK_BYTES, lane);
    // The other half runs while this one is unpacked.
    await_warpgroup<1>();
    unpack(block, pairs[half]);
    UNROLL for (int pair = 0; pair < 16; pair++) pin(pairs[half][pair]);
    start_warpgroup();
    UNROLL for (int step = 0; step < 4; step++) {
      UNROLL for (int token = 0; token < USED; token += 64) {
        warpgroup_mma<USED < 64 ? USED : 64>(sums[half] + token / 8, pairs[half] + 4 * step, inputs + 128 * token + 32 * step);
      }
    }
    commit_warpgroup();
  }
#else
  UNROLL for (int half = 0; half < 2; half++) unpack(load_block<false>(blocks + half * BLOCK_BYTES, lane), pairs[half]);
  // Each half of the columns in turn, which needs fewer registers.
  UNROLL for (int part = 0; part < 2; part++) {
    UNROLL for (int group = 0; group < USED / 8; group++) {
      u32 x[4];
      load_matrices<false>(x, inputs + (lane % 8 * 8 + ((4 * part + lane / 8) ^ lane % 8)) * 16 + group * 1024);
      UNROLL for (int i = 0; i < 4; i++) {
        const u32* a = pairs[i % 2] + 8 * part + i / 2 * 4;
        mma_bf16(sums[i % 2][group], a[0], a[1], a[2], a[3], x[i / 2 * 2], x[i / 2 * 2 + 1]);
      }
    }
  }
#endif
}

// Four results, added up over the cluster's blocks, or else over the depths of this one.
INLINE void gather(const float* first, float (&sums)[4]) {
  UNROLL for (int part = 0; part < (CLUSTER > 1 ? CLUSTER : DEPTH_WARPS); part++) {
    const float4 x = load_from_cluster(CLUSTER > 1 ? first : first + part * DEPTH_RESULTS, part);
    sums[0] += x.x, sums[1] += x.y, sums[2] += x.z, sums[3] += x.w;
  }
}

// Reading another block's memory is slow, so each first adds up its own depths.
INLINE void join_depths(float4* results) {
  __syncthreads();
  for (int at = threadIdx.x; at < DEPTH_RESULTS / 4; at += THREADS) {
    float4 sum = results[at];
    UNROLL for (int depth = 1; depth < DEPTH_WARPS; depth++) {
      const float4 x = results[depth * DEPTH_RESULTS / 4 + at];
      sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w;
    }
    results[at] = sum;
  }
}

INLINE int row_of(const Product& args, const Share& share, int token) {
  token = share.start + min(token, share.count - 1);
  return ROUTED ? args.sorted[token] : token;
}

// A thread finishes four columns of some tokens. It loads for several before it stores for any.
INLINE void finish_share(const Product& args, const Segment& segment, const Share& share, int first_unit, const float* results) {
  constexpr int UNIT_COLUMNS = 32 / HALVES, ACROSS = ROW_WARPS * UNIT_COLUMNS / 4, STRIDE = CLUSTER * THREADS / ACROSS;
  constexpr int BATCH = TOKENS <= STRIDE ? 1 : TOKENS >= 8 * STRIDE ? 8 : TOKENS / STRIDE;
  const int place = threadIdx.x % ACROSS * 4, column = first_unit * UNIT_COLUMNS + place;
  if (column >= segment.output.width) return;
  for (int start = threadIdx.x / ACROSS * CLUSTER + blockIdx.z; start < share.count; start += BATCH * STRIDE) {
    int rows[BATCH];
    float others[BATCH][4];
    UNROLL for (int i = 0; i < BATCH; i++) rows[i] = row_of(args, share, start + i * STRIDE);
    UNROLL for (int i = 0; i < BATCH; i++) {
      UNROLL for (int j = 0; j < 4; j++) others[i][j] = no_other(segment);
      if (HALVES == 1 && segment.other.data) load4(segment.other, rows[i], column, others[i]);
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (start + i * STRIDE >= share.count) break;
      const float* own = results + (place / UNIT_COLUMNS * TOKENS + start + i * STRIDE) * RESULT_PITCH + place % UNIT_COLUMNS;
      float x[2][4] = {};
      UNROLL for (int half = 0; half < HALVES; half++) gather(own + 16 * half, x[half]);
      finish<HALVES>(segment, share.expert, column, x[0], x[1], others[i]);
      store4(segment.output, rows[i], column, x[0]);
    }
  }
}

KERNEL(Product, THREADS, TOKENS > 64 ? 1 : 512 / THREADS) {
  extern __shared__ __align__(1024) char memory[];
  release_next();
  const Segment& segment = own_segment(args);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), depth_warp = warp / ROW_WARPS;
  const int first_unit = (blockIdx.x - segment.first_block) * ROW_WARPS;
  const int own_count = args.blocks / CLUSTER, first_block = blockIdx.z * own_count;
  Share share = {0, (int)blockIdx.y * TOKENS, min(TOKENS, args.rows - (int)blockIdx.y * TOKENS)};
  if (ROUTED) {
    await_inputs();
    share = args.shares[blockIdx.y];
    if (share.count == 0) return;
  }

  const char* weights[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int unit = first_unit + warp % ROW_WARPS, tile = HALVES == 2 ? unit : 2 * unit + half;
    weights[half] = tile_address(args, segment, HALVES == 2 && half, share.expert, min(tile, tiles_of(segment) - 1));
    weights[half] += (first_block + depth_warp) * BLOCK_BYTES + lane * 16;
  }
  const int own_blocks = INPUT_BYTES + warp * 2 * BLOCK_BYTES;
  u32 weight_target = shared_address(memory) + own_blocks + lane * 16;
  pin(weight_target);
  // `left` counts the blocks from the stage's first to the last of this block's share.
  auto copy_weights = [&](u32 stage, int left) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int start = 0; start < BLOCK_BYTES; start += 512) {
        if (depth_warp < left && start + lane * 16 < BLOCK_BYTES) copy_async(weight_target + stage + half * BLOCK_BYTES + start, weights[half] + start);
      }
      weights[half] += DEPTH_WARPS * BLOCK_BYTES;
      pin(weights[half]);
    }
  };
  UNROLL for (int step = 0; step < AHEAD; step++) copy_weights(step * STAGE_BYTES, own_count - step * DEPTH_WARPS);

  // Places past the share's end repeat its last token, and their results are dropped.
  const int own_depth = threadIdx.x / (8 * TOKENS);
  const u16* sources[OWN_TOKENS];
  UNROLL for (int i = 0; i < OWN_TOKENS; i++) {
    const int row = row_of(args, share, (threadIdx.x + i * COPIERS) / 8 % TOKENS) / (ROUTED ? args.picks_a_row : 1);
    sources[i] = (const u16*)args.input.data + index_of(args.input, row, (first_block + own_depth) * 64 + threadIdx.x % 8 * 8);
  }
  u32 input_target = shared_address(memory) + (threadIdx.x ^ threadIdx.x / 8 % 8) * 16;
  pin(input_target);
  auto copy_inputs = [&](u32 stage, int left, int used) {
    UNROLL for (int i = 0; i * COPIERS * 16 < INPUT_BYTES; i++) {
      const int depth = i * COPIERS / (8 * TOKENS), token = i * COPIERS / 8 % TOKENS;
      if (token < used && threadIdx.x < COPIERS && own_depth + depth < min(left, DEPTH_WARPS)) {
        copy_async((input_target ^ token % 8 * 16) + stage + i * COPIERS * 16, sources[i % OWN_TOKENS] + depth * 64);
      }
    }
    UNROLL for (int i = 0; i < OWN_TOKENS; i++) sources[i] += DEPTH_WARPS * 64, pin(sources[i]);
    commit_copies();
  };
  await_inputs();

  auto run = [&](auto used) {
    constexpr int USED = decltype(used)::value;
    UNROLL for (int step = 0; step < AHEAD; step++) copy_inputs(step * STAGE_BYTES, own_count - step * DEPTH_WARPS, USED);
    Sums sums = {};
    // The assembler lets warpgroups run in the background only if nothing else sets their sums later.
    pin<USED>(sums);
    __builtin_assume(own_count > 0);
    u32 reading = 0, writing = AHEAD * STAGE_BYTES;
    for (int left = own_count; left > 0; left -= DEPTH_WARPS, next_stage(reading), next_stage(writing)) {
      await_copies<AHEAD - 1>();
      if (WARPGROUPS) show_to_copy_engine();
      __syncthreads();
      copy_weights(writing, left - AHEAD * DEPTH_WARPS);
      copy_inputs(writing, left - AHEAD * DEPTH_WARPS, USED);
      // Warpgroups always get whole stages.
      if (WARPGROUPS || DEPTH_WARPS == 1 || depth_warp < left) multiply<USED>(sums, memory + reading + own_blocks, shared_address(memory) + reading + depth_warp * TOKENS * 128);
    }
#if WARPGROUPS
    await_warpgroup<0>();
    pin<USED>(sums);
#endif
    // Through shared memory, to add up the depths and to write whole runs of a row.
    __syncthreads();
    float* results = (float*)memory + (warp * TOKENS + lane % 4 * 2) * RESULT_PITCH + lane / 4;
    UNROLL for (int group = 0; group < USED / 8; group++) {
      UNROLL for (int i = 0; i < 8; i++) results[(8 * group + i % 2) * RESULT_PITCH + i / 2 * 8] = sums[i / 4][group][i % 4];
    }
  };
  // The last share of an expert, or of a prompt, is often small.
  if (TOKENS > 64 && share.count <= 64) run(Count<TOKENS <= 64 ? TOKENS : 64>());
  else run(Count<TOKENS>());
  if (CLUSTER > 1 && DEPTH_WARPS > 1) join_depths((float4*)memory);
  await_cluster();
  finish_share(args, segment, share, first_unit, (const float*)memory);
  outlast_cluster();
}
