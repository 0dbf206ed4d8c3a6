// Attention of single tokens, bound by memory: keys and values go straight into registers.
//
// A block takes up to QUERIES query heads of one key head and one split of the keys, and each of its
// WARPS warps takes 16 keys at a time. The block that ends last joins the splits.

constexpr int CHUNKS = PADDED / 32;

INLINE u32 transpose(u32 matrix) {
  u32 result;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

KERNEL(Attend, 32 * WARPS, PADDED <= 128 ? 16 / WARPS : 1) {
  __shared__ __align__(16) u16 queries[QUERIES][PADDED + 32];
  __shared__ __align__(16) float records[WARPS][QUERIES][RECORD];
  __shared__ bool is_last;
  release_next();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, splits = gridDim.x;
  const int groups = (args.sharing + QUERIES - 1) / QUERIES, head = blockIdx.y / groups;
  const int first_query = head * args.sharing + blockIdx.y % groups * QUERIES;
  const int query_count = min(QUERIES, (head + 1) * args.sharing - first_query);
  const int row = args.singles ? args.singles[blockIdx.z] : blockIdx.z;
  const Row own = args.rows[row];
  const int position = own.position, seen = first_seen(args, position), tiles = position / 16 + 1 - seen / 16;
  const int start = (seen / 16 + tiles * (int)blockIdx.x / splits) * 16, end = (seen / 16 + tiles * ((int)blockIdx.x + 1) / splits) * 16;

  // The last split has the token's own key. Only one warp follows the page table this early, so that
  // the others do not wait for it.
  const int tasks = query_count + (args.appends && blockIdx.x == splits - 1 ? 2 : 0);
  if (warp == WARPS - 1 && start + lane / 2 * 16 < end) {
    prefetch_range(key_address(args, pages_of(args, own.tables), head, start + lane / 2 * 16) + lane % 2 * PAGE * PADDED, 16 * PADDED * 2);
  }
  for (int task = warp; task < tasks; task += WARPS) {
    const bool is_query = task < query_count;
    place_head(args, own, row, is_query ? first_query + task : head, is_query ? queries[task] : nullptr, task > query_count);
  }
  const u64* pages = pages_of(args, own.tables);
  await_inputs();
  __syncthreads();

  // Scores and sums are transposed: keys or columns down, queries across.
  float sums[CHUNKS][2][4] = {}, highest[2] = {NO_SCORE, NO_SCORE}, totals[2] = {};
  const uint4* query = (const uint4*)queries[min(lane / 4, query_count - 1)] + lane % 4;
  for (int key = start + 16 * warp; key < end; key += 16 * WARPS) {
    // Places past the last token repeat it, so that nothing unwritten is read.
    const uint4* tile = (const uint4*)key_address(args, pages, head, key) + lane % 4;
    const uint4* upper = tile + min(lane / 4, position - key) * (PADDED / 8);
    const uint4* lower = tile + min(lane / 4 + 8, position - key) * (PADDED / 8);
    constexpr int TO_VALUES = PAGE * PADDED / 8, EARLY = CHUNKS <= 4 ? CHUNKS : 0;
    uint4 early[EARLY + 1][2];
    UNROLL for (int c = 0; c < EARLY; c++) early[c][0] = upper[TO_VALUES + 4 * c], early[c][1] = lower[TO_VALUES + 4 * c];
    float scores[4] = {};
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      const uint4 a = upper[4 * c], b = lower[4 * c], q = query[4 * c];
      mma_f16(scores, a.x, b.x, a.y, b.y, q.x, q.y);
      mma_f16(scores, a.z, b.z, a.w, b.w, q.z, q.w);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int own = key + lane / 4 + i / 2 * 8;
      if (own < seen || own > position) scores[i] = -infinity();
    }
    float keep[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const float raised = fmaxf(highest[i], warp_max<4>(fmaxf(scores[i], scores[2 + i])));
      keep[i] = exp2_fast(highest[i] - raised), highest[i] = raised;
      scores[i] = exp2_fast(scores[i] - raised), scores[2 + i] = exp2_fast(scores[2 + i] - raised);
      totals[i] = totals[i] * keep[i] + scores[i] + scores[2 + i];
    }
    const u32 p0 = transpose(pack_f16(scores[0], scores[1])), p1 = transpose(pack_f16(scores[2], scores[3]));
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      const uint4 a = EARLY ? early[c % (EARLY + 1)][0] : upper[TO_VALUES + 4 * c];
      const uint4 b = EARLY ? early[c % (EARLY + 1)][1] : lower[TO_VALUES + 4 * c];
      UNROLL for (int i = 0; i < 8; i++) sums[c][i / 4][i % 4] *= keep[i % 2];
      mma_f16(sums[c][0], transpose(a.x), transpose(a.y), transpose(b.x), transpose(b.y), p0, p1);
      mma_f16(sums[c][1], transpose(a.z), transpose(a.w), transpose(b.z), transpose(b.w), p0, p1);
    }
  }
  UNROLL for (int i = 0; i < 2; i++) {
    const float total = warp_sum<4>(totals[i]);
    if (lane % 4 * 2 + i >= query_count) continue;
    float* record = records[warp][lane % 4 * 2 + i];
    if (lane < 4) record[PADDED] = highest[i], record[PADDED + 1] = total;
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      UNROLL for (int word = 0; word < 4; word++) record[32 * c + lane / 8 * 8 + 2 * word + lane / 4 % 2] = sums[c][word / 2][word % 2 * 2 + i];
    }
  }
  __syncthreads();

  const int task = blockIdx.z * gridDim.y + blockIdx.y;
  float* partials = args.partials + (u64)task * splits * QUERIES * RECORD;
  constexpr int FOURS = (HEAD_DIM + 3) / 4;
  for (u32 at = threadIdx.x; at < query_count * FOURS; at += 32 * WARPS) {
    const int query = at / FOURS, column = at % FOURS * 4;
    const Partial joined = join<false>(records[0][query], WARPS, QUERIES, column);
    float* partial = partials + (blockIdx.x * QUERIES + query) * RECORD;
    if (splits == 1) write_joined(args, row, first_query + query, column, joined);
    else *(float4*)(partial + column) = joined.sums;
    if (splits > 1 && column == 0) *(float2*)(partial + PADDED) = make_float2(joined.highest, joined.total);
  }
  if (splits == 1) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(args.arrivals + task, splits - 1) == splits - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  for (u32 at = threadIdx.x; at < query_count * FOURS; at += 32 * WARPS) {
    const int query = at / FOURS, column = at % FOURS * 4;
    write_joined(args, row, first_query + query, column, join<true>(partials + query * RECORD, splits, QUERIES, column));
  }
}
