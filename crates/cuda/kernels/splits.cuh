// Joins attention over separate runs of the keys.

// A partial result: the sums, then the highest score and the total weight.
constexpr int RECORD = PADDED + 4;

// Four columns of a record.
struct Partial {
  float4 sums;
  float highest, total;
};

// Joins `count` records that lie `apart` records apart.
template <bool IN_GLOBAL> INLINE Partial join(const float* record, int count, int apart, int column) {
  Partial joined = {{}, NO_SCORE, 0.f};
  _Pragma("unroll 8") for (int part = 0; part < count; part++, record += apart * RECORD) {
    const float4 sums = IN_GLOBAL ? __ldcg((const float4*)(record + column)) : *(const float4*)(record + column);
    const float2 softmax = IN_GLOBAL ? __ldcg((const float2*)(record + PADDED)) : *(const float2*)(record + PADDED);
    const float both = fmaxf(joined.highest, softmax.x), keep = exp2_fast(joined.highest - both), weight = exp2_fast(softmax.x - both);
    joined.sums.x = joined.sums.x * keep + weight * sums.x, joined.sums.y = joined.sums.y * keep + weight * sums.y;
    joined.sums.z = joined.sums.z * keep + weight * sums.z, joined.sums.w = joined.sums.w * keep + weight * sums.w;
    joined.total = joined.total * keep + weight * softmax.y, joined.highest = both;
  }
  return joined;
}

INLINE void write_joined(const Attend& args, int row, int query_head, int column, Partial joined) {
  const float factor = final_factor(args, query_head, joined.highest, joined.total);
  float x[4] = {joined.sums.x * factor, joined.sums.y * factor, joined.sums.z * factor, joined.sums.w * factor};
  const int first = query_head * HEAD_DIM + column;
  if (HEAD_DIM % 4 == 0) return store4(args.output, row, first, x);
  UNROLL for (int i = 0; i < 4; i++) if (column + i < HEAD_DIM) store(args.output, row, first + i, x[i]);
}

// Where tiled attention leaves one split's result for a query of a key head.
INLINE float* split_record(const Attend& args, int span, int head, int query, int split) {
  return args.partials + ((((u64)span * args.heads + head) * args.most_queries + query) * args.splits + split) * RECORD;
}
