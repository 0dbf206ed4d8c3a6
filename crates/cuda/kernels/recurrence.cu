// The gated delta rule (DELTA) or the state-space scan, token by token with the state in registers.
//
// A block takes 32 value columns of one head, eight lanes to a column of KEY_DIM numbers. Its warps
// ready RUN tokens in shared memory and fetch the next RUN meanwhile, so the serial loop never waits
// for global memory.

constexpr int QUADS = (KEY_DIM + 31) / 32, PADDED = 32 * QUADS, WARPS = 8, RUN = 16;

// One lane's share of a token's inputs.
struct Fetched {
  float query[QUADS], key[QUADS], value, step, strength;
};

struct __align__(16) Token {
  float query[PADDED], key[PADDED], values[32], decay, strength, overlap;
};

INLINE Fetched fetch(const Recur& args, int row, int head) {
  const int lane = threadIdx.x % 32, column = blockIdx.x * 32 + lane;
  const int key_head = args.cycle_keys ? head % args.key_heads : head / (gridDim.y / args.key_heads);
  auto row_of = [&](const Tensor& tensor) { return (const float*)tensor.data + index_of(tensor, row, 0); };
  const float* input = row_of(args.input);
  Fetched fetched;
  fetched.step = row_of(args.step)[head], fetched.strength = DELTA ? row_of(args.strength)[head] : 0.f;
  fetched.value = column < args.value_dim ? input[args.value_start + head * args.value_dim + column] : 0.f;
  UNROLL for (int i = 0; i < QUADS; i++) {
    const int at = 32 * i + lane;
    fetched.query[i] = at < KEY_DIM ? input[args.query_start + key_head * KEY_DIM + at] : 0.f;
    fetched.key[i] = at < KEY_DIM ? input[args.key_start + key_head * KEY_DIM + at] : 0.f;
  }
  return fetched;
}

INLINE void ready(const Recur& args, const Fetched& fetched, float rate, float step_bias, Token& token) {
  const int lane = threadIdx.x % 32;
  const float step = softplus(fetched.step + step_bias), *query = fetched.query, *key = fetched.key;
  const float strength = DELTA ? sigmoid(fetched.strength) : at_most(at_least(step, args.least_step), args.most_step);
  token.values[lane] = fetched.value;
  float query_squares = 0.f, key_squares = 0.f, overlap = 0.f;
  UNROLL for (int i = 0; i < QUADS; i++) query_squares += query[i] * query[i], key_squares += key[i] * key[i], overlap += query[i] * key[i];
  const float query_factor = DELTA ? rsqrtf((warp_sum(query_squares) + 1e-6f) * KEY_DIM) : 1.f;
  const float key_factor = DELTA ? rsqrtf(warp_sum(key_squares) + 1e-6f) : 1.f;
  overlap = warp_sum(overlap) * query_factor * key_factor;
  UNROLL for (int i = 0; i < QUADS; i++) token.query[32 * i + lane] = query[i] * query_factor, token.key[32 * i + lane] = key[i] * key_factor;
  if (lane == 0) token.decay = __expf(rate * (DELTA ? step : strength)), token.strength = strength, token.overlap = overlap;
}

INLINE float dot(float4 a, float4 b, float sum) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum)))); }

// Takes a token into a column's state, and returns the column's output.
INLINE float advance(float4 (&state)[QUADS], const Token& token, int place, int part, float skip) {
  float4 key[QUADS];
  float held[2] = {}, read = 0.f;
  UNROLL for (int i = 0; i < QUADS; i++) {
    key[i] = ((const float4*)token.key)[8 * i + part];
    held[i % 2] = dot(state[i], key[i], held[i % 2]), read = dot(state[i], ((const float4*)token.query)[8 * i + part], read);
  }
  const float decay = token.decay, value = token.values[place];
  const float update = (value - (DELTA ? decay * warp_sum<4>(held[0] + held[1]) : 0.f)) * token.strength;
  UNROLL for (int i = 0; i < QUADS; i++) {
    state[i].x = fmaf(key[i].x, update, state[i].x * decay), state[i].y = fmaf(key[i].y, update, state[i].y * decay);
    state[i].z = fmaf(key[i].z, update, state[i].z * decay), state[i].w = fmaf(key[i].w, update, state[i].w * decay);
  }
  return decay * warp_sum<4>(read) + token.overlap * update + skip * value;
}

KERNEL(Recur, 32 * WARPS) {
  __shared__ Token tokens[RUN];
  __shared__ float results[RUN][32];
  release_next();
  // Neighbouring lanes read the same piece of a key, which shared memory serves in half the time.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, place = 4 * warp + lane % 4, part = lane / 4;
  const int head = blockIdx.y, first_column = blockIdx.x * 32;
  const bool exists = first_column + place < args.value_dim;
  const Span span = args.spans[blockIdx.z];
  const u64 own_state = args.state_offset + (u64)(head * args.value_dim + first_column + place) * PADDED + 4 * part;
  // Within a step this kernel alone touches its state, so that need not wait.
  float4 state[QUADS];
  UNROLL for (int i = 0; i < QUADS; i++) {
    state[i] = span.state && exists ? *(const float4*)(span.state + own_state + 32 * i) : make_float4(0.f, 0.f, 0.f, 0.f);
  }
  const float skip = DELTA ? 0.f : args.skip[head], rate = args.rate[head], step_bias = args.step_bias[head];
  await_inputs();
  Fetched fetched[RUN / WARPS];
  auto fetch_run = [&](int first) {
    UNROLL for (int i = 0; i < RUN / WARPS; i++) fetched[i] = fetch(args, span.first_row + min(first + warp + i * WARPS, span.count - 1), head);
  };
  fetch_run(0);
  for (int first = 0; first < span.count; first += RUN) {
    const int count = min(RUN, span.count - first), first_row = span.first_row + first;
    UNROLL for (int i = 0; i < RUN / WARPS; i++) ready(args, fetched[i], rate, step_bias, tokens[warp + i * WARPS]);
    if (first + RUN < span.count) fetch_run(first + RUN);
    __syncthreads();
    if (first + RUN <= span.first_kept) {
      UNROLL for (int t = 0; t < RUN; t++) {
        const float result = advance(state, tokens[t], place, part, skip);
        if (part == 0) results[t][place] = result;
      }
    } else {
      for (int t = 0; t < count; t++) {
        const float result = advance(state, tokens[t], place, part, skip);
        if (part == 0) results[t][place] = result;
        if (!exists || first + t < span.first_kept) continue;
        float* kept = args.rows[first_row + t].state + own_state;
        UNROLL for (int i = 0; i < QUADS; i++) *(float4*)(kept + 32 * i) = state[i];
      }
    }
    __syncthreads();
    for (int t = warp; t < count && first_column + lane < args.value_dim; t += WARPS) {
      store(args.output, first_row + t, head * args.value_dim + first_column + lane, results[t][lane]);
    }
  }
}
