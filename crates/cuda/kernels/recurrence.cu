// The gated delta rule (DELTA) or the state-space scan, token by token with the state in registers.
//
// A block takes 32 value columns of one head, eight lanes to a column of KEY_DIM numbers. Its warps
// first ready RUN tokens in shared memory, so the serial loop never waits for global memory.

constexpr int QUADS = (KEY_DIM + 31) / 32, PADDED = 32 * QUADS, RUN = 16;

struct __align__(16) Token {
  float query[PADDED], key[PADDED], values[32], decay, strength, overlap;
};

INLINE void ready(const Recur& args, int row, int head, Token& token) {
  const int lane = threadIdx.x % 32, column = blockIdx.x * 32 + lane;
  const int key_head = args.cycle_keys ? head % args.key_heads : head / (gridDim.y / args.key_heads);
  const float* input = (const float*)args.input.data + index_of(args.input, row, 0);
  const float step = softplus(load(args.step, row, head) + args.step_bias[head]);
  const float strength = DELTA ? sigmoid(load(args.strength, row, head)) : at_most(at_least(step, args.least_step), args.most_step);
  token.values[lane] = column < args.value_dim ? input[args.value_start + head * args.value_dim + column] : 0.f;
  float query[QUADS], key[QUADS], query_squares = 0.f, key_squares = 0.f, overlap = 0.f;
  UNROLL for (int i = 0; i < QUADS; i++) {
    const int at = 32 * i + lane;
    query[i] = at < KEY_DIM ? input[args.query_start + key_head * KEY_DIM + at] : 0.f;
    key[i] = at < KEY_DIM ? input[args.key_start + key_head * KEY_DIM + at] : 0.f;
    query_squares += query[i] * query[i], key_squares += key[i] * key[i], overlap += query[i] * key[i];
  }
  const float query_factor = DELTA ? rsqrtf((warp_sum(query_squares) + 1e-6f) * KEY_DIM) : 1.f;
  const float key_factor = DELTA ? rsqrtf(warp_sum(key_squares) + 1e-6f) : 1.f;
  overlap = warp_sum(overlap) * query_factor * key_factor;
  UNROLL for (int i = 0; i < QUADS; i++) token.query[32 * i + lane] = query[i] * query_factor, token.key[32 * i + lane] = key[i] * key_factor;
  if (lane == 0) token.decay = __expf(args.rate[head] * (DELTA ? step : strength)), token.strength = strength, token.overlap = overlap;
}

INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

KERNEL(Recur, 256) {
  __shared__ Token tokens[RUN];
  release_next();
  const int head = blockIdx.y, place = threadIdx.x / 8, part = threadIdx.x % 8, column = blockIdx.x * 32 + place;
  const bool exists = column < args.value_dim;
  const Span span = args.spans[blockIdx.z];
  const u64 own_state = args.state_offset + (u64)(head * args.value_dim + column) * PADDED + 4 * part;
  // Within a step this kernel alone touches its state, so that need not wait.
  float4 state[QUADS];
  UNROLL for (int i = 0; i < QUADS; i++) {
    state[i] = span.state && exists ? *(const float4*)(span.state + own_state + 32 * i) : make_float4(0.f, 0.f, 0.f, 0.f);
  }
  const float skip = DELTA ? 0.f : args.skip[head];
  await_inputs();
  for (int first = 0; first < span.count; first += RUN) {
    const int count = min(RUN, span.count - first);
    __syncthreads();
    for (int t = threadIdx.x / 32; t < count; t += 8) ready(args, span.first_row + first + t, head, tokens[t]);
    __syncthreads();
    for (int t = 0; t < count; t++) {
      const Token& token = tokens[t];
      float4 key[QUADS];
      float held = 0.f, read = 0.f;
      UNROLL for (int i = 0; i < QUADS; i++) {
        key[i] = ((const float4*)token.key)[8 * i + part];
        held += dot(state[i], key[i]), read += dot(state[i], ((const float4*)token.query)[8 * i + part]);
      }
      const float decay = token.decay, value = token.values[place];
      const float update = (value - (DELTA ? decay * warp_sum<1, 8>(held) : 0.f)) * token.strength;
      read = decay * warp_sum<1, 8>(read) + token.overlap * update + skip * value;
      UNROLL for (int i = 0; i < QUADS; i++) {
        state[i].x = state[i].x * decay + key[i].x * update, state[i].y = state[i].y * decay + key[i].y * update;
        state[i].z = state[i].z * decay + key[i].z * update, state[i].w = state[i].w * decay + key[i].w * update;
      }
      const int row = span.first_row + first + t;
      if (exists && part == 0) store(args.output, row, head * args.value_dim + column, read);
      if (exists && first + t >= span.first_kept) {
        UNROLL for (int i = 0; i < QUADS; i++) *(float4*)(args.rows[row].state + own_state + 32 * i) = state[i];
      }
    }
  }
}
