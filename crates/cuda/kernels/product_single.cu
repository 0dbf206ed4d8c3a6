// Products of one token with matrices of BLOCKS blocks a tile, bound by memory.
//
// A block of WARPS warps rounds the input once, then takes TILES tiles of each of HALVES matrices.
// Its warps take turns at *items*, runs of CHUNK blocks, and each keeps DEPTH of them on the way
// to shared memory, starting while the kernel before still runs. NORMALIZES, ROUTED and IS_BF16 (of
// the input) are flags. If MIXED is not zero, the block adds up that many experts, each with an input
// of its own, and the kernel before must be a ROUTED one.
//
// Codes are multiplied as they are and scaled afterwards. For that each column of the tensor-core
// product holds the input of one group of an item, and a lane keeps the two columns that it owns.

constexpr int THREADS = 32 * WARPS, INPUTS = MIXED ? MIXED : 1, MATRICES = HALVES * INPUTS;
constexpr int CHUNKS = (BLOCKS + CHUNK - 1) / CHUNK, ITEMS = TILES * MATRICES * CHUNKS;
constexpr int ITEM_BYTES = CHUNK * BLOCK_BYTES;
// A piece is eight inputs.
constexpr int ROW_PIECES = CHUNKS * CHUNK * 8, PIECES = INPUTS * ROW_PIECES, ROUNDS = (PIECES + THREADS - 1) / THREADS;

struct Shared {
  uint4 weights[WARPS][DEPTH][ITEM_BYTES / 16], inputs[PIECES];
  u64 barriers[WARPS][DEPTH];
  float parts[ITEMS][16], group_sums[PIECES / 8 * SETS + 8], squares[WARPS];
  Pick picks[INPUTS];
};

// A warp's queue of items. `turn` counts the items that it has asked for, or has waited for.
#if HOPPER
INLINE void open_queue(Shared& shared, int warp) {
  if (threadIdx.x % 32 == 0) {
    UNROLL for (int place = 0; place < DEPTH; place++) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&shared.barriers[warp][place])) : "memory");
    }
    show_to_copy_engine();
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

// `meanwhile` runs while the input is on its way.
template <class Meanwhile> INLINE void stage_inputs(const Product& args, const float4 (&weights)[ROUNDS][2], Shared& shared, Meanwhile meanwhile) {
  await_inputs();
  const uint4* row = (const uint4*)args.input.data + (ROUTED ? blockIdx.y / args.picks_a_row : blockIdx.y * MIXED) * BLOCKS * (IS_BF16 ? 8 : 16);
  constexpr int LOADS = IS_BF16 ? 1 : 2;
  uint4 loaded[ROUNDS][LOADS] = {};
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const int piece = threadIdx.x + round * THREADS, stored = piece / ROW_PIECES * BLOCKS * 8 + piece % ROW_PIECES;
    UNROLL for (int half = 0; half < LOADS; half++) if (piece < PIECES && piece % ROW_PIECES < BLOCKS * 8) loaded[round][half] = row[LOADS * stored + half];
  }
  meanwhile();
  float squares = 0.f;
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const int piece = threadIdx.x + round * THREADS;
    uint4 pairs = loaded[round][0];
    UNROLL for (int half = 0; half < LOADS && !IS_BF16; half++) {
      const float4 x = (const float4&)loaded[round][half], weight = NORMALIZES ? weights[round][half] : make_float4(1.f, 1.f, 1.f, 1.f);
      squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
      (half ? pairs.z : pairs.x) = pack_bf16(x.x * weight.x, x.y * weight.y);
      (half ? pairs.w : pairs.y) = pack_bf16(x.z * weight.z, x.w * weight.w);
    }
    auto both = [](u32 pair) { return low_bf16(pair) + high_bf16(pair); };
    const float sum = warp_sum<1, GROUP / 8>((both(pairs.x) + both(pairs.y)) + (both(pairs.z) + both(pairs.w)));
    // Each lane's eight pairs of a block lie together.
    u32* staged = (u32*)shared.inputs + piece / 8 * 32 + piece % 8;
    if (piece < PIECES) staged[0] = pairs.x, staged[8] = pairs.y, staged[16] = pairs.z, staged[24] = pairs.w;
    if (piece < PIECES && piece % (GROUP / 8) == 0) shared.group_sums[piece / (GROUP / 8)] = sum;
  }
  if (NORMALIZES) shared.squares[threadIdx.x / 32] = warp_sum(squares);
}

// Brings evenly spread pieces of the next product's matrices into the cache.
INLINE void look_ahead(const Ahead& ahead) {
  const u32 own = threadIdx.x / 32 + WARPS * (threadIdx.x % 32);
  for (u32 piece = own * gridDim.x + blockIdx.x; piece < ahead.pieces; piece += THREADS * gridDim.x) {
    prefetch_range(ahead.weights + (u64)piece * ahead.stride, AHEAD_PIECE);
    if (ahead.second) prefetch_range(ahead.second + (u64)piece * ahead.stride, AHEAD_PIECE);
  }
}

KERNEL(Product, THREADS, 2) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *(Shared*)memory;
  if (!ROUTED) release_next();
  // First, or these would wait behind all the matrix's bytes.
  float4 norm_weights[ROUNDS][2];
  UNROLL for (int round = 0; round < ROUNDS && NORMALIZES; round++) {
    const float4* at = (const float4*)args.norm_weight + 2 * min(threadIdx.x + round * THREADS, BLOCKS * 8 - 1);
    norm_weights[round][0] = at[0], norm_weights[round][1] = at[1];
  }
  const Segment& segment = own_segment(args);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), row = blockIdx.y;
  const int first_tile = (blockIdx.x - segment.first_block) * TILES;
  const int items = min(TILES, tiles_of(segment) - first_tile) * MATRICES * CHUNKS;
  // The next kernel starts only once the picks are known, so that it need not wait for them.
  if (ROUTED) await_inputs(), release_next();
  const int expert = ROUTED ? args.picks[row].expert : 0;
  const int2 pick = lane < MIXED ? __ldcg((const int2*)args.picks + row * MIXED + lane) : int2{};
  const char *first_matrix = tile_address(args, segment, false, expert, first_tile), *second_matrix = tile_address(args, segment, true, expert, first_tile);
  auto start_of = [&](u32 item) {
    const u32 unit = item / CHUNKS;
    const char* matrix = unit % HALVES ? second_matrix : first_matrix;
    if (MIXED) matrix = tile_address(args, segment, false, __shfl_sync(WARP, pick.x, unit % INPUTS), first_tile);
    return matrix + (unit / MATRICES * BLOCKS + item % CHUNKS * CHUNK) * BLOCK_BYTES;
  };
  auto last_block = [&](u32 item) { return BLOCKS % CHUNK == 0 || item % CHUNKS < CHUNKS - 1 ? CHUNK - 1 : (BLOCKS - 1) % CHUNK; };
  auto ask_for = [&](u32 turn) {
    const u32 item = warp + turn * WARPS;
    request(shared, warp, turn, start_of(item), item < items ? (last_block(item) + 1) * BLOCK_BYTES : 0);
  };
  open_queue(shared, warp);
  // The input would wait behind all that is asked for before it, and a norm's input is the larger.
  constexpr int EARLY = NORMALIZES && !ROUTED ? 1 : 2;
  UNROLL for (int turn = 0; turn < EARLY && turn < DEPTH; turn++) ask_for(turn);
  stage_inputs(args, norm_weights, shared, [&] { UNROLL for (int turn = EARLY; turn < DEPTH; turn++) ask_for(turn); });
  look_ahead(args.ahead);
  const int column = first_tile * 16 + threadIdx.x;
  const bool finishes = threadIdx.x < 16 * TILES && column < segment.output.width;
  float other[1] = {HALVES == 1 && finishes && segment.other.data ? load(segment.other, row, column) : no_other(segment)};
  if (threadIdx.x < MIXED) shared.picks[lane] = {pick.x, __int_as_float(pick.y)};
  __syncthreads();

  for (u32 item = warp, turn = 0; item < items; item += WARPS, turn++) {
    const int first = item % (INPUTS * CHUNKS) * CHUNK;
    await_item(shared, warp, turn);
    // Blocks past the end of a tile repeat its last, and meet inputs of zero.
    auto block = [&](int index) { return (const char*)shared.weights[warp][turn % DEPTH] + min(index, last_block(item)) * BLOCK_BYTES; };
    Block blocks[CHUNK];
    uint2 factors[2];
    UNROLL for (int i = 0; i < CHUNK; i++) load_codes<false>(blocks[i], block(i), lane);
    UNROLL for (int j = 0; j < 2; j++) factors[j] = load_factors(block((lane % 4 * 2 + j) / SETS), (lane % 4 * 2 + j) % SETS, lane / 4);

    uint4 inputs[2] = {};
    const uint4* staged = shared.inputs + (first + lane / 4 / SETS) * 8 + lane % 4 * 2;
    if (lane / 4 < CHUNK * SETS) inputs[0] = staged[0], inputs[1] = staged[1];
    uint2 steps[4] = {{inputs[0].x, inputs[0].y}, {inputs[0].z, inputs[0].w}, {inputs[1].x, inputs[1].y}, {inputs[1].z, inputs[1].w}};
    UNROLL for (int step = 0; step < 4; step++) if (step * SETS / 4 != lane / 4 % SETS) steps[step] = {};
    float kept[4] = {};
    UNROLL for (int i = 0; i < CHUNK; i++) {
      u32 pairs[16];
      unpack_unscaled(blocks[i], pairs);
      float sums[4] = {};
      UNROLL for (int step = 0; step < 4; step++) {
        mma_bf16(sums, pairs[4 * step], pairs[4 * step + 1], pairs[4 * step + 2], pairs[4 * step + 3], steps[step].x, steps[step].y);
      }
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
  float results[MATRICES][1] = {}, squares = 0.f;
  UNROLL for (int part = 0; part < WARPS && NORMALIZES; part++) squares += shared.squares[part];
  const float norm = NORMALIZES ? rsqrtf(squares / args.input.width + args.eps) : 1.f;
  UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) results[matrix][0] += shared.parts[(threadIdx.x / 16 * MATRICES + matrix) * CHUNKS + chunk][threadIdx.x % 16];
    results[matrix][0] *= norm;
    if (MIXED) add_bias(segment, segment.bias, shared.picks[matrix % INPUTS].expert, column, results[matrix]);
    if (MIXED) other[0] += shared.picks[matrix % INPUTS].weight * results[matrix][0];
  }
  if (!MIXED) finish<HALVES>(segment, expert, column, results[0], results[HALVES - 1], other);
  store(segment.output, row, column, MIXED ? other[0] : results[0][0]);
}
