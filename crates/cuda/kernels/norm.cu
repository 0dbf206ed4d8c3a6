// RMS norm. A block takes one group of one row.

KERNEL(Norm, 1024) {
  release_next();
  const int row = blockIdx.y, first = blockIdx.x * args.group;
  const float* weight = args.weight ? args.weight + first % args.weight_len : nullptr;
  if (weight && row == 0 && threadIdx.x * 32 < args.group) prefetch(weight + threadIdx.x * 32);
  await_inputs();
  const bool by_fours = args.group % 4 == 0;
  float squares = 0.f, x[4];
  if (by_fours) {
    for (int at = threadIdx.x * 4; at < args.group; at += blockDim.x * 4) {
      load4(args.input, row, first + at, x);
      UNROLL for (int i = 0; i < 4; i++) squares += x[i] * x[i];
    }
  } else {
    for (int at = threadIdx.x; at < args.group; at += blockDim.x) x[0] = load(args.input, row, first + at), squares += x[0] * x[0];
  }
  const float factor = rsqrtf(block_sum(squares) / args.group + args.eps);
  if (by_fours) {
    for (int at = threadIdx.x * 4; at < args.group; at += blockDim.x * 4) {
      load4(args.input, row, first + at, x);
      float4 own = weight ? *(const float4*)(weight + at) : make_float4(1.f, 1.f, 1.f, 1.f);
      x[0] *= factor * own.x, x[1] *= factor * own.y, x[2] *= factor * own.z, x[3] *= factor * own.w;
      store4(args.output, row, first + at, x);
    }
  } else {
    for (int at = threadIdx.x; at < args.group; at += blockDim.x) {
      store(args.output, row, first + at, load(args.input, row, first + at) * factor * (weight ? weight[at] : 1.f));
    }
  }
}
