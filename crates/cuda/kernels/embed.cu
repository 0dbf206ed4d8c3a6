// Looks up each row's token. A thread takes 16 columns.

KERNEL(Embed, 128) {
  release_next();
  await_inputs();
  const Row row = args.rows[blockIdx.y];
  const int column = (blockIdx.x * 128 + threadIdx.x) * 16;
  if (column >= args.output.width) return;
  // A failed draw leaves an id that is no token.
  const u32 token = min(row.sampled ? *row.sampled : row.token, args.vocabulary - 1);
  const char* address = args.table + ((u64)token / 16 * (args.output.stride / 64) + column / 64) * BLOCK_BYTES;
  const Block block = load_block<false>(address, token % 8 * 4 + threadIdx.x % 4);
  UNROLL for (int i = 0; i < 4; i++) {
    float2 first = token % 16 < 8 ? exact_pair(block, 4 * i) : exact_pair(block, 4 * i + 1);
    float2 second = token % 16 < 8 ? exact_pair(block, 4 * i + 2) : exact_pair(block, 4 * i + 3);
    float x[4] = {first.x, first.y, second.x, second.y};
    store4(args.output, blockIdx.y, column + 4 * i, x);
  }
}
