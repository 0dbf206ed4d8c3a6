// Products of one token with matrices of BLOCKS blocks a tile, bound by memory.
//
// A block of WARPS warps rounds the input once, then takes TILES tiles of each of HALVES matrices.
// Its warps take turns at *items*, runs of CHUNK blocks, and each keeps DEPTH of them on the way
// to shared memory, starting while the kernel before still runs. NORMALIZES, ROUTED and IS_BF16 (of the input) are flags.
//
// Codes are multiplied as they are and scaled afterwards. For that each column of the tensor-core
// product holds the input of one group of an item, and a lane keeps the two columns that it owns.

constexpr int THREADS = 32 * WARPS, SETS = 64 / GROUP;
constexpr int CHUNKS = (BLOCKS + CHUNK - 1) / CHUNK, ITEMS = TILES * HALVES * CHUNKS;
constexpr int ITEM_BYTES = CHUNK * BLOCK_BYTES;
// A piece is eight inputs.
constexpr int PIECES = CHUNKS * CHUNK * 8, ROUNDS = (PIECES + THREADS - 1) / THREADS;

struct Shared {
  uint4 weights[WARPS][DEPTH][ITEM_BYTES / 16], inputs[PIECES];
  u64 barriers[WARPS][DEPTH];
  float parts[ITEMS][16], group_sums[CHUNKS * CHUNK * SETS + 8], squares[WARPS];
};

// A warp's queue of items. `turn` counts the items that it has asked for, or has waited for.
#if HOPPER
INLINE void open_queue(Shared& shared, int warp) {
  if (threadIdx.x % 32 == 0) {
    UNROLL for (int place = 0; place < DEPTH; place++) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&shared.barriers[warp][place])) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncwarp();
}

INLINE void request(Shared& shared, int warp, u32 turn, const char* source, u32 bytes) {
  if (threadIdx.x % 32 != 0 || bytes == 0) return;
  const u32 barrier = shared_address(&shared.barriers[warp][turn % DEPTH]);
  // Weights are read once a step. They leave the cache first, so that code and activations stay.
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(shared.weights[warp][turn % DEPTH])), "l"(source), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

INLINE void await_item(Shared& shared, int warp, u32 turn) {
  for (u32 arrived = 0; !arrived;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(arrived) : "r"(shared_address(&shared.barriers[warp][turn % DEPTH])), "r"(turn / DEPTH % 2) : "memory");
  }
}
#else
INLINE void open_queue(Shared&, int) {}

INLINE void request(Shared& shared, int warp, u32 turn, const char* source, u32 bytes) {
  UNROLL for (int start = 0; start < ITEM_BYTES; start += 512) {
    const u32 at = start + threadIdx.x % 32 * 16;
    if (at < bytes) copy_async(shared_address(shared.weights[warp][turn % DEPTH]) + at, source + at);
  }
  commit_copies();
}

INLINE void await_item(Shared&, int, u32) {
  await_copies<DEPTH - 1>();
  __syncwarp();
}
#endif

INLINE void stage_inputs(const Product& args, const float4 (&weights)[ROUNDS][2], Shared& shared) {
  await_inputs();
  const uint4* row = (const uint4*)args.input.data + (ROUTED ? blockIdx.y / args.picks_a_row : 0) * BLOCKS * (IS_BF16 ? 8 : 16);
  float squares = 0.f;
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const int piece = threadIdx.x + round * THREADS;
    uint4 pairs = {};
    if (IS_BF16 && piece < BLOCKS * 8) pairs = row[piece];
    if (!IS_BF16 && piece < BLOCKS * 8) {
      UNROLL for (int half = 0; half < 2; half++) {
        const float4 x = ((const float4*)row)[2 * piece + half], weight = NORMALIZES ? weights[round][half] : make_float4(1.f, 1.f, 1.f, 1.f);
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
        (half ? pairs.z : pairs.x) = pack_bf16(x.x * weight.x, x.y * weight.y);
        (half ? pairs.w : pairs.y) = pack_bf16(x.z * weight.z, x.w * weight.w);
      }
    }
    auto both = [](u32 pair) { return low_bf16(pair) + high_bf16(pair); };
    const float sum = warp_sum<1, GROUP / 8>((both(pairs.x) + both(pairs.y)) + (both(pairs.z) + both(pairs.w)));
    if (piece < PIECES) shared.inputs[piece] = pairs;
    if (piece < PIECES && piece % (GROUP / 8) == 0) shared.group_sums[piece / (GROUP / 8)] = sum;
  }
  if (NORMALIZES) shared.squares[threadIdx.x / 32] = warp_sum(squares);
}

KERNEL(Product, THREADS, 2) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *(Shared*)memory;
  release_next();
  // First, or these would wait behind all the matrix's bytes.
  float4 norm_weights[ROUNDS][2];
  UNROLL for (int round = 0; round < ROUNDS && NORMALIZES; round++) {
    const float4* at = (const float4*)args.norm_weight + 2 * min(threadIdx.x + round * THREADS, BLOCKS * 8 - 1);
    norm_weights[round][0] = at[0], norm_weights[round][1] = at[1];
  }
  const Segment& segment = own_segment(args);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), row = blockIdx.y;
  const int first_tile = (blockIdx.x - segment.first_block) * TILES;
  const int items = min(TILES, tiles_of(segment) - first_tile) * HALVES * CHUNKS;
  if (ROUTED) await_inputs();
  const int expert = ROUTED ? args.picks[row].expert : 0;
  const char *first_matrix = tile_address(args, segment, false, expert, first_tile), *second_matrix = tile_address(args, segment, true, expert, first_tile);
  auto start_of = [&](u32 item) {
    const u32 unit = item / CHUNKS;
    return (unit % HALVES ? second_matrix : first_matrix) + (unit / HALVES * BLOCKS + item % CHUNKS * CHUNK) * BLOCK_BYTES;
  };
  
  auto last_block = [&](u32 item) { return BLOCKS % CHUNK == 0 || item % CHUNKS < CHUNKS - 1 ? CHUNK - 1 : (BLOCKS - 1) % CHUNK; };
  auto ask_for = [&](u32 turn) {
    const u32 item = warp + turn * WARPS;
    request(shared, warp, turn, start_of(item), item < items ? (last_block(item) + 1) * BLOCK_BYTES : 0);
  };
  open_queue(shared, warp);
  UNROLL for (int turn = 0; turn < DEPTH; turn++) ask_for(turn);

  stage_inputs(args, norm_weights, shared);
  const int column = first_tile * 16 + threadIdx.x;
  const bool finishes = threadIdx.x < 16 * TILES && column < segment.output.width;
  const float other = HALVES == 1 && finishes ? other_of(segment, row, column) : 0.f;
  __syncthreads();

  const bool feeds = lane / 4 < CHUNK * SETS && lane % 4 * 16 / GROUP == lane / 4 % SETS;
  for (u32 item = warp, turn = 0; item < items; item += WARPS, turn++) {
    const int first = item % CHUNKS * CHUNK;
    await_item(shared, warp, turn);
    // Blocks past the end of a tile repeat its last, and meet inputs of zero.
    auto block = [&](int index) { return (const char*)shared.weights[warp][turn % DEPTH] + min(index, last_block(item)) * BLOCK_BYTES; };
    Block blocks[CHUNK];
    uint2 factors[2];
    UNROLL for (int i = 0; i < CHUNK; i++) load_codes<false>(blocks[i], block(i), lane);
    UNROLL for (int j = 0; j < 2; j++) factors[j] = load_factors(block((lane % 4 * 2 + j) / SETS), (lane % 4 * 2 + j) % SETS, lane / 4);
    

    u32 inputs[8] = {};
    const uint4* staged = shared.inputs + (first + lane / 4 / SETS) * 8 + lane % 4 * 2;
    if (feeds) split(staged[0], staged[1], inputs);
    float kept[4] = {};
    UNROLL for (int i = 0; i < CHUNK; i++) {
      u32 pairs[16];
      unpack_unscaled(blocks[i], pairs);
      float sums[4] = {};
      multiply(sums, pairs, inputs);
      UNROLL for (int j = 0; j < 2; j++) {
        if ((SETS > 1 || j == i % 2) && (lane % 4 * 2 + j) / SETS == i) kept[j] = sums[j], kept[2 + j] = sums[2 + j];
      }
    }
    float upper = 0.f, lower = 0.f;
    UNROLL for (int j = 0; j < 2; j++) {
      const float total = lane % 4 * 2 + j < CHUNK * SETS ? shared.group_sums[first * SETS + lane % 4 * 2 + j] : 0.f;
      upper += low_bf16(factors[j].x) * (kept[j] - EXCESS * total) + low_bf16(factors[j].y) * total;
      lower += high_bf16(factors[j].x) * (kept[2 + j] - EXCESS * total) + high_bf16(factors[j].y) * total;
    }
    // Even lanes end up with the upper row's sum, and odd ones with the lower's.
    float sum = (lane % 2 ? lower : upper) + __shfl_xor_sync(WARP, lane % 2 ? upper : lower, 1);
    if (CHUNK * SETS > 4) sum += __shfl_xor_sync(WARP, sum, 2);
    // Every lane has used the item by now, so its place is free.
    __syncwarp();
    if (ITEMS > DEPTH * WARPS || !HOPPER) ask_for(turn + DEPTH);
    if (lane % 4 < 2) shared.parts[item][lane % 2 * 8 + lane / 4] = sum;
  }
  __syncthreads();
  if (!finishes) return;
  float results[2] = {}, squares = 0.f;
  UNROLL for (int half = 0; half < HALVES; half++) {
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) results[half] += shared.parts[(threadIdx.x / 16 * HALVES + half) * CHUNKS + chunk][threadIdx.x % 16];
  }
  UNROLL for (int part = 0; part < WARPS && NORMALIZES; part++) squares += shared.squares[part];
  const float norm = NORMALIZES ? rsqrtf(squares / args.input.width + args.eps) : 1.f;
  finish(segment, expert, row, column, results[0] * norm, results[1] * norm, other);
}
