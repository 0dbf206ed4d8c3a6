// Unpacks weights into tensor-core operands. `pack.rs` describes the layout.
//
// BITS: of a code, or 16 or 32 for floats. GROUP: the columns of a scale, at most 64.
// OFFSETS, IS_F16: flags. TABLE: if defined, four words with a code's level plus 128 in each byte.

constexpr int CODE_BYTES = BITS * 128;
constexpr int FACTOR_BYTES = OFFSETS ? 8 : 4;
constexpr int BLOCK_BYTES = CODE_BYTES + (BITS > 8 ? 0 : 64 / GROUP * 8 * FACTOR_BYTES);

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
  u32 scales, offsets;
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
  const uint2 factors = load_factors(block, lane % 4 * 16 / GROUP, lane / 4);
  result.scales = factors.x, result.offsets = factors.y;
  return result;
}

INLINE u32 fma_bf16(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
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
    float scale = pair % 2 ? high_bf16(block.scales) : low_bf16(block.scales);
    float offset = pair % 2 ? high_bf16(block.offsets) : low_bf16(block.offsets);
    u32 both = levels(block, pair);
    return make_float2(low_bf16(both) * scale + offset, high_bf16(both) * scale + offset);
  }
}

// All 16 pairs in bf16. Each four in a row are the left operand of one `mma_bf16`.
INLINE void unpack(const Block& block, u32 (&pairs)[16]) {
  UNROLL for (int pair = 0; pair < 16; pair++) {
    if constexpr (BITS <= 8) {
      u32 own_row = pair % 2 ? 0x3232 : 0x1010;
      pairs[pair] = fma_bf16(levels(block, pair), __byte_perm(block.scales, 0, own_row), __byte_perm(block.offsets, 0, own_row));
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

// `inputs` are the lane's 16 columns of token `lane / 4`.
INLINE void multiply(float (&sums)[4], const u32 (&pairs)[16], const u32 (&inputs)[8]) {
  UNROLL for (int i = 0; i < 4; i++) {
    mma_bf16(sums, pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3], inputs[2 * i], inputs[2 * i + 1]);
  }
}

INLINE void split(uint4 low, uint4 high, u32 (&words)[8]) {
  words[0] = low.x, words[1] = low.y, words[2] = low.z, words[3] = low.w;
  words[4] = high.x, words[5] = high.y, words[6] = high.z, words[7] = high.w;
}

INLINE const Segment& own_segment(const Product& args) {
  int index = 0;
  UNROLL for (int next = 1; next < SEGMENTS; next++) index += blockIdx.x >= args.segments.at[next].first_block;
  return args.segments.at[index];
}

INLINE int tiles_of(const Segment& segment) { return (segment.output.width + 15) / 16; }

INLINE const char* tile_address(const Product& args, const Segment& segment, bool second, int expert, int tile) {
  return (second ? segment.second : segment.weights) + ((u64)expert * tiles_of(segment) + tile) * args.blocks * BLOCK_BYTES;
}

// The element of `other` that an output needs, or else the identity of its finish.
INLINE float other_of(const Segment& segment, int row, int column) {
  return segment.other.data ? load(segment.other, row, column) : segment.finish == ADD ? 0.f : 1.f;
}

INLINE void finish(const Segment& segment, int expert, int row, int column, float first, float second, float other) {
  int at = expert * segment.output.width + column;
  if (segment.bias) first += segment.bias[at];
  if (segment.second_bias) second += segment.second_bias[at];
  store(segment.output, row, column, segment.finish == ADD ? first + other : gate(segment.function, first, segment.second ? second : other));
}
