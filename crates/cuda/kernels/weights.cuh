// Unpacks weights into tensor-core operands. `pack.rs` describes the layout.
//
// BITS: of a code, or 16 or 32 for floats. GROUP: the columns of a scale, at most 64.
// OFFSETS, IS_F16: flags. TABLE: if defined, four words with a code's level plus 128 in each byte.

constexpr int SETS = 64 / GROUP, CODE_BYTES = BITS * 128;
constexpr int FACTOR_BYTES = OFFSETS ? 8 : 4;
constexpr int BLOCK_BYTES = CODE_BYTES + (BITS > 8 ? 0 : SETS * 8 * FACTOR_BYTES);

constexpr u32 TWICE = 0x00010001u;
// Seven bits put under the bf16 128 are added to it, which converts them for free.
constexpr u32 BF16_128 = 0x4300 * TWICE, BF16_ONE = 0x3f80 * TWICE, BF16_SIGN = 0x8000 * TWICE;

// What `unpack_unscaled` leaves on top of each level.
#ifdef TABLE
constexpr int EXCESS = 0;
#else
constexpr int EXCESS = BITS < 8 ? 128 + (1 << BITS % 8) / 2 : 0;
#endif

// One lane's share of a block: 16 columns of two rows.
struct Block {
  u32 words[BITS];
  uint2 factors[SETS];
};

// A streamed load is for global memory that is read once.
template <bool STREAMED> INLINE void load_codes(Block& result, const char* block, int lane) {
  u32* words = result.words;
  UNROLL for (int i = 0; i + 4 <= BITS; i += 4) {
    const uint4* at = (const uint4*)(block + i * 128) + lane;
    if (STREAMED) {
      asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "l"(at));
    } else {
      uint4 four = *at;
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }
  if constexpr (BITS & 2) {
    uint2 two = ((const uint2*)(block + (BITS & ~3) * 128))[lane];
    words[BITS & ~3] = two.x, words[(BITS & ~3) + 1] = two.y;
  }
  if constexpr (BITS & 1) words[BITS - 1] = ((const u32*)(block + (BITS - 1) * 128))[lane];
}

// The scales and the offsets of rows `row` and `row + 8`, for a block's group number `set`.
INLINE uint2 load_factors(const char* block, int set, int row) {
  if (BITS > 8) return make_uint2(BF16_ONE, 0);
  const char* factors = block + CODE_BYTES + (set * 8 + row) * FACTOR_BYTES;
  return OFFSETS ? *(const uint2*)factors : make_uint2(*(const u32*)factors, 0);
}

template <bool STREAMED> INLINE Block load_block(const char* block, int lane) {
  Block result;
  load_codes<STREAMED>(result, block, lane);
  UNROLL for (int set = 0; set < SETS; set++) result.factors[set] = load_factors(block, set, lane / 4);
  return result;
}

INLINE u32 fma_bf16(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// One half of a word in both. Written so, it becomes part of the instruction that uses it.
INLINE u32 twice(u32 word, bool high) {
  u32 both;
  if (high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(word));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(word));
  return both;
}

// `(bits & mask) ^ other` in one instruction.
INLINE u32 mask_into(u32 bits, u32 mask, u32 other) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(other));
  return result;
}

// The bytes at bits 0 and 16, less 128: the low seven bits plus 128, less 128 or 256.
INLINE u32 centre_bytes(u32 bytes) {
  u32 low = mask_into(bytes, 0x7f * TWICE, BF16_128);
  return fma_bf16(low, BF16_ONE, mask_into(bytes, 0x80 * TWICE, BF16_SIGN | BF16_128 | 0x80 * TWICE));
}

// A pair of codes as bf16, counted from the middle of their range, plus EXCESS.
INLINE u32 raised_levels(const Block& block, int pair) {
#ifdef TABLE
  const u32 table[4] = {TABLE};
  u32 looked_up[2];
  UNROLL for (int half = 0; half < 2; half++) {
    u32 nibbles = block.words[pair / 4] >> 16 * half;
    u32 low = __byte_perm(table[0], table[1], nibbles & 0x7777), high = __byte_perm(table[2], table[3], nibbles & 0x7777);
    looked_up[half] = __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
  }
  return centre_bytes(__byte_perm(looked_up[0], looked_up[1], 0x0400 + 0x0101 * (pair % 4)));
#else
  if constexpr (BITS >= 8) {
    return centre_bytes(block.words[pair / 2] >> 8 * (pair % 2));
  } else {
    u32 codes = BF16_128;
    UNROLL for (int plane = 4; plane > 0; plane /= 2) {
      if (!(BITS & plane)) continue;
      int filled = BITS & ~(2 * plane - 1), excess = pair * plane % 16 - filled;
      u32 word = block.words[filled + pair * plane / 16];
      codes = mask_into(excess >= 0 ? word >> excess : word << -excess, ((1 << plane) - 1 << filled) * TWICE, codes);
    }
    return codes;
  }
#endif
}

INLINE u32 levels(const Block& block, int pair) {
  const u32 raised = raised_levels(block, pair);
  return EXCESS ? fma_bf16(raised, BF16_ONE, BF16_SIGN | BF16_128 | EXCESS % 128 * TWICE) : raised;
}

// A pair's weights without rounding.
INLINE float2 exact_pair(const Block& block, int pair) {
  if constexpr (BITS == 32) {
    return make_float2(__uint_as_float(block.words[2 * pair]), __uint_as_float(block.words[2 * pair + 1]));
  } else if constexpr (BITS == 16) {
    u32 word = block.words[pair];
    return IS_F16 ? make_float2(from_f16(word), from_f16(word >> 16)) : make_float2(low_bf16(word), high_bf16(word));
  } else {
    const uint2 factors = block.factors[pair * SETS / 16];
    float scale = pair % 2 ? high_bf16(factors.x) : low_bf16(factors.x);
    float offset = pair % 2 ? high_bf16(factors.y) : low_bf16(factors.y);
    u32 both = levels(block, pair);
    return make_float2(low_bf16(both) * scale + offset, high_bf16(both) * scale + offset);
  }
}

// All 16 pairs in bf16. Each four in a row are the left operand of one `mma_bf16`.
INLINE void unpack(const Block& block, u32 (&pairs)[16]) {
  UNROLL for (int pair = 0; pair < 16; pair++) {
    if constexpr (BITS <= 8) {
      const uint2 factors = block.factors[pair * SETS / 16];
      pairs[pair] = fma_bf16(levels(block, pair), twice(factors.x, pair % 2), twice(factors.y, pair % 2));
    } else if constexpr (BITS == 16 && !IS_F16) {
      pairs[pair] = block.words[pair];
    } else {
      float2 exact = exact_pair(block, pair);
      pairs[pair] = pack_bf16(exact.x, exact.y);
    }
  }
}

INLINE void unpack_unscaled(const Block& block, u32 (&pairs)[16]) {
  if (BITS > 8) return unpack(block, pairs);
  UNROLL for (int pair = 0; pair < 16; pair++) pairs[pair] = raised_levels(block, pair);
}
