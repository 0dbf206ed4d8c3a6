// Attention of many tokens, with a running softmax. A query is one query head of one token.
//
// A block takes the queries of one key head, 16 × BANDS for each of its WARPS warps, over KEYS keys
// at a time, and sums SLICE columns of the values. Values load while scores are computed, and the
// next keys while values are summed. Few queries would leave most of the card idle, so then the keys
// are split among blocks too.

constexpr int THREADS = 32 * WARPS, QUERIES = 16 * BANDS * WARPS;
// Rows are padded so that eight of them meet in no bank.
constexpr int PITCH = PADDED + 8, VALUE_PITCH = SLICE + 8;

// Rows past `last` repeat it, so that nothing unwritten is read.
template <int COLUMNS> INLINE void copy_rows(u16* target, const u16* source, int last) {
  constexpr int PIECES = KEYS * COLUMNS / 8;
  UNROLL for (int i = 0; i * THREADS < PIECES; i++) {
    const int piece = threadIdx.x + i * THREADS, row = piece / (COLUMNS / 8), column = piece % (COLUMNS / 8) * 8;
    if (PIECES % THREADS == 0 || piece < PIECES) copy_async(shared_address(target + row * (COLUMNS + 8) + column), source + min(row, last) * PADDED + column);
  }
  commit_copies();
}

KERNEL(Attend, THREADS, 2) {
  extern __shared__ __align__(16) u16 queries[];
  u16 *keys = queries + QUERIES * PITCH, *values = keys + KEYS * PITCH;
  release_next();
  await_inputs();
  const int lane = threadIdx.x % 32, own_start = threadIdx.x / 32 * 16 * BANDS;
  const int head = blockIdx.x / (PADDED / SLICE), slice = blockIdx.x % (PADDED / SLICE) * SLICE;
  const int split = blockIdx.z % args.splits;
  const Span span = args.spans[blockIdx.z / args.splits];
  // The last queries see the most keys, so they go first.
  const int first = (gridDim.y - 1 - blockIdx.y) * QUERIES, count = span.count * args.sharing;
  if (first >= count) return;
  auto position_of = [&](int query) { return span.position + min(first + query, count - 1) / args.sharing; };
  const u64* pages = pages_of(args, span.tables);
  const int first_position = position_of(0), last_position = position_of(QUERIES - 1);

  for (int piece = threadIdx.x; piece < QUERIES * PADDED / 8; piece += THREADS) {
    const int place = piece / (PADDED / 8), column = piece % (PADDED / 8) * 8, query = min(first + place, count - 1);
    const u64 source = ((u64)(span.first_row + query / args.sharing) * args.heads + head) * args.sharing + query % args.sharing;
    copy_async(shared_address(queries + place * PITCH + column), args.queries + source * PADDED + column);
  }
  const int first_tile = first_seen(args, first_position) / KEYS, tiles = last_position / KEYS + 1 - first_tile;
  const int end = (first_tile + tiles * (split + 1) / args.splits) * KEYS;
  int key = (first_tile + tiles * split / args.splits) * KEYS;
  const u16* tile = key_address(args, pages, head, key);
  copy_rows<PADDED>(keys, tile, last_position - key);

  float sums[BANDS][SLICE / 8][4] = {}, highest[BANDS][2], totals[BANDS][2] = {};
  UNROLL for (int band = 0; band < BANDS; band++) highest[band][0] = highest[band][1] = NO_SCORE;
  for (; key < end; key += KEYS) {
    await_copies<0>();
    __syncthreads();
    copy_rows<SLICE>(values, tile + PAGE * PADDED + slice, last_position - key);
    if (key + KEYS < end) tile = key_address(args, pages, head, key + KEYS);

    float scores[BANDS][KEYS / 8][4] = {};
    UNROLL for (int column = 0; column < PADDED; column += 16) {
      u32 a[BANDS][4], b[4];
      UNROLL for (int band = 0; band < BANDS; band++) {
        load_matrices<false>(a[band], shared_address(queries + (own_start + 16 * band + lane % 16) * PITCH + column + lane / 16 * 8));
      }
      UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
        load_matrices<false>(b, shared_address(keys + (8 * n + lane / 16 * 8 + lane % 8) * PITCH + column + lane / 8 % 2 * 8));
        UNROLL for (int band = 0; band < BANDS; band++) {
          mma_f16(scores[band][n], a[band][0], a[band][1], a[band][2], a[band][3], b[0], b[1]);
          mma_f16(scores[band][n + 1], a[band][0], a[band][1], a[band][2], a[band][3], b[2], b[3]);
        }
      }
    }
    await_copies<0>();
    __syncthreads();
    if (key + KEYS < end) copy_rows<PADDED>(keys, tile, last_position - key - KEYS);

    if (key + KEYS - 1 > first_position || key < first_seen(args, last_position)) {
      UNROLL for (int row = 0; row < 2 * BANDS; row++) {
        const int position = position_of(own_start + 8 * row + lane / 4), seen = first_seen(args, position);
        UNROLL for (int i = 0; i < KEYS / 4; i++) {
          const int own = key + i / 2 * 8 + lane % 4 * 2 + i % 2;
          if (own < seen || own > position) scores[row / 2][i / 2][row % 2 * 2 + i % 2] = -infinity();
        }
      }
    }
    UNROLL for (int row = 0; row < 2 * BANDS; row++) {
      const int band = row / 2, half = row % 2;
      float raised = highest[band][half];
      UNROLL for (int i = 0; i < KEYS / 4; i++) raised = fmaxf(raised, scores[band][i / 2][2 * half + i % 2]);
      raised = warp_max<1, 4>(raised);
      const float keep = exp2_fast(highest[band][half] - raised);
      highest[band][half] = raised, totals[band][half] *= keep;
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[band][i / 2][2 * half + i % 2];
        score = exp2_fast(score - raised), totals[band][half] += score;
      }
      UNROLL for (int i = 0; i < SLICE / 4; i++) sums[band][i / 2][2 * half + i % 2] *= keep;
    }

    UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
      u32 a[BANDS][4], b[4];
      UNROLL for (int band = 0; band < BANDS; band++) {
        UNROLL for (int i = 0; i < 4; i++) a[band][i] = pack_f16(scores[band][n + i / 2][i % 2 * 2], scores[band][n + i / 2][i % 2 * 2 + 1]);
      }
      UNROLL for (int column = 0; column < SLICE; column += 16) {
        load_matrices<true>(b, shared_address(values + (8 * n + lane % 16) * VALUE_PITCH + column + lane / 16 * 8));
        UNROLL for (int band = 0; band < BANDS; band++) {
          mma_f16(sums[band][column / 8], a[band][0], a[band][1], a[band][2], a[band][3], b[0], b[1]);
          mma_f16(sums[band][column / 8 + 1], a[band][0], a[band][1], a[band][2], a[band][3], b[2], b[3]);
        }
      }
    }
  }

  // A split with no keys has not waited for its first.
  await_copies<0>();
  UNROLL for (int row = 0; row < 2 * BANDS; row++) {
    const int band = row / 2, half = row % 2, query = first + own_start + 8 * row + lane / 4;
    const float total = warp_sum<1, 4>(totals[band][half]);
    if (query >= count) continue;
    if (args.splits > 1) {
      float2* record = (float2*)split_record(args, blockIdx.z / args.splits, head, query, split);
      UNROLL for (int n = 0; n < SLICE / 8; n++) record[slice / 2 + 4 * n + lane % 4] = make_float2(sums[band][n][2 * half], sums[band][n][2 * half + 1]);
      if (slice == 0 && lane % 4 == 0) record[PADDED / 2] = make_float2(highest[band][half], total);
      continue;
    }
    const int token = span.first_row + query / args.sharing, query_head = head * args.sharing + query % args.sharing;
    const float factor = final_factor(args, query_head, highest[band][half], total);
    UNROLL for (int n = 0; n < SLICE / 8; n++) {
      const int column = slice + 8 * n + lane % 4 * 2;
      const float x = sums[band][n][2 * half] * factor, y = sums[band][n][2 * half + 1] * factor;
      if (HEAD_DIM == PADDED && args.output.is_bf16) {
        ((u32*)args.output.data)[index_of(args.output, token, query_head * HEAD_DIM + column) / 2] = pack_bf16(x, y);
      } else {
        if (column < HEAD_DIM) store(args.output, token, query_head * HEAD_DIM + column, x);
        if (column + 1 < HEAD_DIM) store(args.output, token, query_head * HEAD_DIM + column + 1, y);
      }
    }
  }
}
