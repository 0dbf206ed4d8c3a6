// Operations on single elements. A thread takes four columns, padding included.

INLINE void load_biased(const Tensor& tensor, const float* bias, int row, int column, float (&x)[4]) {
  load4(tensor, row, column, x);
  if (bias) UNROLL for (int i = 0; i < 4; i++) x[i] += bias[column + i];
}

KERNEL(Elementwise, 256) {
  release_next();
  await_inputs();
  const int row = blockIdx.y, column = (blockIdx.x * 256 + threadIdx.x) * 4;
  if (column >= args.output.stride) return;
  float x[4], y[4] = {1.f, 1.f, 1.f, 1.f};
  const int last = args.output.width - 1;
  if (args.start % 4 == 0 && args.start + column < args.left.stride) {
    load_biased(args.left, args.left_bias, row, args.start + column, x);
  } else {
    UNROLL for (int i = 0; i < 4; i++) x[i] = load(args.left, row, args.start + min(column + i, last));
  }
  if (args.right.width == args.output.width) {
    load_biased(args.right, args.right_bias, row, column, y);
  } else if (args.right.data) {
    UNROLL for (int i = 0; i < 4; i++) y[i] = load(args.right, row, min(column + i, last) / (args.output.width / args.right.width));
  }
  float factor = args.factor;
  if (args.period) factor = 1.f + factor * log1pf((float)(args.rows[row].position / args.period));
  UNROLL for (int i = 0; i < 4; i++) {
    x[i] = args.operation == ADD ? x[i] + y[i] : args.operation == GATE ? gate(args.function, x[i], y[i]) : x[i] * y[i] * factor;
  }
  store4(args.output, row, column, x);
}
