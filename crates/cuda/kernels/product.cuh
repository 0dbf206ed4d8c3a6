// Finds a product's matrices and finishes its results.

INLINE const Segment& own_segment(const Product& args) {
  int index = 0;
  UNROLL for (int next = 1; next < SEGMENTS; next++) index += blockIdx.x >= args.segments.at[next].first_block;
  return args.segments.at[index];
}

INLINE int tiles_of(const Segment& segment) { return (segment.output.width + 15) / 16; }

INLINE const char* tile_address(const Product& args, const Segment& segment, bool second, int expert, int tile) {
  return (second ? segment.second : segment.weights) + ((u64)expert * tiles_of(segment) + tile) * args.blocks * BLOCK_BYTES;
}

// What stands in for `other` where a segment has none.
INLINE float no_other(const Segment& segment) { return segment.finish == ADD ? 0.f : 1.f; }

template <int N> INLINE void add_bias(const Segment& segment, const float* bias, int expert, int column, float (&x)[N]) {
  const int width = segment.output.width;
  if (bias) UNROLL for (int i = 0; i < N; i++) x[i] += bias[expert * width + min(column + i, width - 1)];
}

// Leaves the outputs of N columns in `first`. MATRICES is two if there is a `second`.
template <int MATRICES, int N>
INLINE void finish(const Segment& segment, int expert, int column, float (&first)[N], float (&second)[N], const float (&other)[N]) {
  add_bias(segment, segment.bias, expert, column, first);
  if (MATRICES == 2) add_bias(segment, segment.second_bias, expert, column, second);
  const float* operand = MATRICES == 2 ? second : other;
  if (MATRICES == 1 && segment.finish == ADD) {
    UNROLL for (int i = 0; i < N; i++) first[i] += other[i];
  } else if (segment.function.kind == SILU) {
    // The usual function is worth a path with no branches.
    UNROLL for (int i = 0; i < N; i++) first[i] = gate({SILU}, first[i], operand[i]);
  } else {
    UNROLL for (int i = 0; i < N; i++) first[i] = gate(segment.function, first[i], operand[i]);
  }
}
