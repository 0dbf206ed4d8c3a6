// Products of TOKENS tokens at a time, unpacking weights in registers.
//
// A warp holds two tiles of rows: neighbours, or a gate and an up tile. A block is ROW_WARPS by
// DEPTH_WARPS warps, fed through STAGES stages of shared memory.

constexpr int THREADS = 32 * ROW_WARPS * DEPTH_WARPS;
constexpr int INPUT_BYTES = DEPTH_WARPS * TOKENS * 128;
constexpr int STAGE_BYTES = INPUT_BYTES + ROW_WARPS * DEPTH_WARPS * 2 * BLOCK_BYTES;
// The threads that copy inputs, a power of two, and the tokens that each of them copies for.
constexpr int COPIERS = THREADS >= 512 ? 512 : THREADS >= 256 ? 256 : THREADS >= 128 ? 128 : THREADS >= 64 ? 64 : 32;
constexpr int OWN_TOKENS = (TOKENS * 8 + COPIERS - 1) / COPIERS;

// Keeps a value in its register, where the compiler would work it out again in every round.
template <class T> INLINE void pin(T*& pointer) { asm volatile("" : "+l"(pointer)); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)); }

INLINE void next_stage(u32& offset) { offset = offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES; }

KERNEL(Product, THREADS, 512 / THREADS) {
  extern __shared__ __align__(16) char memory[];
  release_next();
  const Segment& segment = own_segment(args);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), depth_warp = warp / ROW_WARPS;
  const int first_unit = (blockIdx.x - segment.first_block) * ROW_WARPS;
  Share share = {0, (int)blockIdx.y * TOKENS, min(TOKENS, args.rows - (int)blockIdx.y * TOKENS)};
  if (args.shares) {
    await_inputs();
    share = args.shares[blockIdx.y];
    if (share.count == 0) return;
  }
  auto row_of = [&](int token) { return args.shares ? args.sorted[share.start + token] : share.start + token; };

  const char* weights[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int unit = first_unit + warp % ROW_WARPS, tile = segment.second ? unit : 2 * unit + half;
    weights[half] = tile_address(args, segment, segment.second && half, share.expert, min(tile, tiles_of(segment) - 1));
    weights[half] += depth_warp * BLOCK_BYTES + lane * 16;
  }
  const int own_blocks = INPUT_BYTES + warp * 2 * BLOCK_BYTES;
  u32 weight_target = shared_address(memory) + own_blocks + lane * 16;
  pin(weight_target);
  // `left` counts the blocks from the stage's first to the end of the tile.
  auto copy_weights = [&](u32 stage, int left) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int start = 0; start < BLOCK_BYTES; start += 512) {
        if (depth_warp < left && start + lane * 16 < BLOCK_BYTES) copy_async(weight_target + stage + half * BLOCK_BYTES + start, weights[half] + start);
      }
      weights[half] += DEPTH_WARPS * BLOCK_BYTES;
      pin(weights[half]);
    }
  };
  UNROLL for (int step = 0; step < STAGES - 1; step++) copy_weights(step * STAGE_BYTES, args.blocks - step * DEPTH_WARPS);
  await_inputs();

  // Places past the share's end repeat its last token, and their results are dropped.
  const int own_depth = threadIdx.x / (8 * TOKENS);
  const u16* sources[OWN_TOKENS];
  UNROLL for (int i = 0; i < OWN_TOKENS; i++) {
    int token = min((threadIdx.x + i * COPIERS) / 8 % TOKENS, share.count - 1);
    sources[i] = (const u16*)args.input.data + index_of(args.input, row_of(token) / args.picks_a_row, own_depth * 64 + threadIdx.x % 8 * 8);
  }
  // Odd tokens swap neighbouring pieces of 16 bytes, so that two tokens' reads meet in no bank.
  u32 input_target = shared_address(memory) + (threadIdx.x ^ (threadIdx.x / 8 % 2)) * 16;
  u32 low_piece = (depth_warp * TOKENS * 8 + (2 * lane ^ (lane / 4 % 2))) * 16, high_piece = low_piece ^ 16;
  pin(input_target), pin(low_piece), pin(high_piece);
  auto copy_inputs = [&](u32 stage, int left) {
    UNROLL for (int i = 0; i * COPIERS * 16 < INPUT_BYTES; i++) {
      const int depth = i * COPIERS / (8 * TOKENS);
      if (threadIdx.x < COPIERS && own_depth + depth < min(left, DEPTH_WARPS)) {
        copy_async(input_target + stage + i * COPIERS * 16, sources[i % OWN_TOKENS] + depth * 64);
      }
    }
    UNROLL for (int i = 0; i < OWN_TOKENS; i++) sources[i] += DEPTH_WARPS * 64, pin(sources[i]);
    commit_copies();
  };
  UNROLL for (int step = 0; step < STAGES - 1; step++) copy_inputs(step * STAGE_BYTES, args.blocks - step * DEPTH_WARPS);

  float sums[TOKENS / 8][2][4] = {};
  u32 reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
  for (int left = args.blocks; left > 0; left -= DEPTH_WARPS, next_stage(reading), next_stage(writing)) {
    await_copies<STAGES - 2>();
    __syncthreads();
    Block blocks[2];
    UNROLL for (int half = 0; half < 2; half++) blocks[half] = load_block<false>(memory + reading + own_blocks + half * BLOCK_BYTES, lane);
    copy_weights(writing, left - (STAGES - 1) * DEPTH_WARPS);
    copy_inputs(writing, left - (STAGES - 1) * DEPTH_WARPS);
    if (DEPTH_WARPS > 1 && depth_warp >= left) continue;
    u32 pairs[2][16];
    UNROLL for (int half = 0; half < 2; half++) unpack(blocks[half], pairs[half]);
    // Each half of the columns in turn, which needs fewer registers.
    UNROLL for (int part = 0; part < 2; part++) {
      UNROLL for (int group = 0; group < TOKENS / 8; group++) {
        const uint4 x = *(const uint4*)(memory + reading + (part ? high_piece : low_piece) + group * 1024);
        UNROLL for (int i = 0; i < 4; i++) {
          const u32* a = pairs[i % 2] + 8 * part + i / 2 * 4;
          mma_bf16(sums[group][i % 2], a[0], a[1], a[2], a[3], i / 2 ? x.z : x.x, i / 2 ? x.w : x.y);
        }
      }
    }
  }

  // Through shared memory, to add up the depths and to write whole runs of a row.
  __syncthreads();
  auto results = (float(*)[TOKENS][33])memory;
  UNROLL for (int group = 0; group < TOKENS / 8; group++) {
    UNROLL for (int i = 0; i < 8; i++) results[warp][group * 8 + lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[group][i / 4][i % 4];
  }
  __syncthreads();
  const int unit_columns = segment.second ? 16 : 32, columns = ROW_WARPS * unit_columns;
  const int place = threadIdx.x % columns, column = first_unit * unit_columns + place;
  if (column >= segment.output.width) return;
  for (int token = threadIdx.x / columns; token < share.count; token += THREADS / columns) {
    float first = 0.f, second = 0.f;
    UNROLL for (int depth = 0; depth < DEPTH_WARPS; depth++) {
      const float* result = &results[depth * ROW_WARPS + place / unit_columns][token][place % unit_columns];
      first += result[0];
      if (segment.second) second += result[16];
    }
    int row = row_of(token);
    finish(segment, share.expert, row, column, first, second, other_of(segment, row, column));
  }
}
