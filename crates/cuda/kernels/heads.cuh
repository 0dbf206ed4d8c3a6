// Normalises and rotates heads, and finds them in pages. HEAD_DIM: the columns of a head.

constexpr int PADDED = (HEAD_DIM + 31) / 32 * 32;

// A load with no branch around it, which stays where it is written.
INLINE float load_or(bool exists, const float* address, float otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.f32 %0, [%2]; }" : "+f"(otherwise) : "r"((u32)exists), "l"(address));
  return otherwise;
}

// A warp passes each column of one head to `emit`, padding included. It awaits the kernel's inputs
// itself, after all that it can do without them, `meanwhile` included.
template <class Meanwhile, class Emit> INLINE void prepare_head(const Heads& heads, int row, int head, int position, Meanwhile meanwhile, Emit emit) {
  const int lane = threadIdx.x % 32, first = head * HEAD_DIM, pairs = heads.pairs;
  const float* input = (const float*)heads.input.data + index_of(heads.input, row, first);
  const float* weight = heads.weight ? heads.weight + (heads.weight_len == HEAD_DIM ? 0 : first % heads.weight_len) : nullptr;
  auto partner_of = [&](int column) { return column < pairs ? column + pairs : column < 2 * pairs ? column - pairs : 0; };
  // The kernel before keeps memory busy, so each load is slow, and all start before any is used.
  float own_factors[PADDED / 32], partner_factors[PADDED / 32], frequencies[PADDED / 32];
  UNROLL for (int i = 0; i < PADDED / 32; i++) {
    const int column = 32 * i + lane, partner = partner_of(column);
    frequencies[i] = load_or(column < 2 * pairs, heads.frequencies + min(column, partner), 0.f);
    own_factors[i] = load_or(weight && column < HEAD_DIM, weight + column, 1.f), partner_factors[i] = load_or(weight, weight + partner, 1.f);
  }
  meanwhile();
  UNROLL for (int i = 0; i < PADDED / 32; i++) {
    const int column = 32 * i + lane;
    const bool turns = column < 2 * pairs;
    const float angle = __fmul_rn((float)position, frequencies[i]);
    // The fast sine is accurate within one turn only, so whole turns come off first, in two parts.
    const float whole = rintf(angle * 0.159154943f), rest = fmaf(whole, 1.74845553e-7f, fmaf(whole, -6.28318548f, angle));
    own_factors[i] *= turns ? __cosf(rest) * heads.magnitude : 1.f;
    partner_factors[i] *= turns ? __sinf(column < pairs ? -rest : rest) * heads.magnitude : 0.f;
  }
  await_inputs();
  float results[PADDED / 32], squares = 0.f;
  UNROLL for (int i = 0; i < PADDED / 32; i++) {
    const int column = 32 * i + lane;
    const float own = column < HEAD_DIM ? input[column] : 0.f;
    squares += own * own;
    results[i] = own * own_factors[i] + input[partner_of(column)] * partner_factors[i];
  }
  const float norm = heads.normalize ? rsqrtf(warp_sum(squares) / HEAD_DIM + heads.eps) : 1.f;
  UNROLL for (int i = 0; i < PADDED / 32; i++) emit(32 * i + lane, results[i] * norm);
}

// A sequence's pages, by page number.
INLINE const u64* pages_of(const Attend& args, int tables) { return args.tables + (long long)args.tables[tables + args.table]; }

// The key at `position`. Its value is PAGE rows further on.
INLINE u16* key_address(const Attend& args, const u64* pages, int head, int position) {
  return (u16*)(pages[position / PAGE] + args.page_offset) + (head * 2 * PAGE + position % PAGE) * PADDED;
}

// Readies a query, which goes to `query`, or else appends the key or the value. Queries are scaled so
// that scores are powers of two.
INLINE void place_head(const Attend& args, const Row own, int row, int head, u16* query, bool is_value) {
  u16* target = query;
  const float scale = query ? args.scale * LOG2_E : 1.f;
  auto find_page = [&] {
    if (!query) target = key_address(args, pages_of(args, own.tables), head, own.position) + (is_value ? PAGE * PADDED : 0);
  };
  prepare_head(query ? args.query : is_value ? args.value : args.key, row, head, own.position, find_page,
               [&](int column, float x) { target[column] = saturate_f16(x * scale); });
}

INLINE int first_seen(const Attend& args, int position) { return max(0, position + 1 - args.window); }

// What a query's sums are multiplied by, once its sink has joined the softmax.
INLINE float final_factor(const Attend& args, int head, float highest, float total) {
  return __fdividef(1.f, total + (args.sinks ? exp2_fast(at_most(args.sinks[head] * LOG2_E - highest, 120.f)) : 0.f));
}
