// Adds up each token's weighted expert results. A thread takes four columns.

KERNEL(Combine, 128) {
  release_next();
  await_inputs();
  const int row = blockIdx.y, column = (blockIdx.x * 128 + threadIdx.x) * 4;
  if (column >= args.output.stride) return;
  float sums[4] = {};
  if (args.addend.data) load4(args.addend, row, column, sums);
  _Pragma("unroll 8") for (int pick = row * args.top_k; pick < (row + 1) * args.top_k; pick++) {
    float x[4];
    load4(args.results, pick, column, x);
    UNROLL for (int i = 0; i < 4; i++) sums[i] += args.picks[pick].weight * x[i];
  }
  store4(args.output, row, column, sums);
}
