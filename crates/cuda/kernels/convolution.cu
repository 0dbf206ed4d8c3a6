// The short causal convolution of TAPS taps. A thread takes one column of RUN rows.
//
// Only the thread of a sequence's first rows reads the old state, and it also writes the new ones,
// so a state can be updated in place.

KERNEL(Convolve, 128) {
  release_next();
  const int column = blockIdx.x * 128 + threadIdx.x, width = args.output.width, first = blockIdx.y * RUN;
  const Span span = args.spans[blockIdx.z];
  float weights[TAPS], history[TAPS - 1], window[TAPS];
  UNROLL for (int tap = 0; tap < TAPS; tap++) weights[tap] = args.weight[min(column, width - 1) * TAPS + tap];
  const float bias = args.bias ? args.bias[min(column, width - 1)] : 0.f;
  await_inputs();
  if (column >= width || first >= span.count) return;
  UNROLL for (int i = 0; i < TAPS - 1; i++) history[i] = first == 0 && span.state ? span.state[args.state_offset + i * width + column] : 0.f;
  auto input = [&](int token) {
    float x = token >= 0 ? load(args.input, span.first_row + token, column) : 0.f;
    UNROLL for (int i = 0; i < TAPS - 1; i++) if (token == i + 1 - TAPS) x = history[i];
    return x;
  };
  UNROLL for (int i = 1; i < TAPS; i++) window[i] = input(first + i - TAPS);
  // All loads come before the first store, so that they are on their way together.
  float inputs[RUN];
  const float* rows = (const float*)args.input.data + index_of(args.input, span.first_row + first, column);
  UNROLL for (int at = 0; at < RUN; at++) inputs[at] = first + at < span.count ? rows[at * args.input.stride] : 0.f;
  UNROLL for (int at = 0; at < RUN; at++) {
    if (first + at >= span.count) break;
    UNROLL for (int i = 1; i < TAPS; i++) window[i - 1] = window[i];
    window[TAPS - 1] = inputs[at];
    float sum = bias;
    UNROLL for (int tap = 0; tap < TAPS; tap++) sum += weights[tap] * window[tap];
    store(args.output, span.first_row + first + at, column, sum * sigmoid(sum));
  }
  if (first > 0) return;
  for (int token = span.first_kept; token < span.count; token++) {
    float* state = args.rows[span.first_row + token].state + args.state_offset;
    UNROLL for (int i = 0; i < TAPS - 1; i++) state[i * width + column] = input(token + 2 + i - TAPS);
  }
}
