// Looks up each row's token. A thread takes one lane's 16 columns of a block.

KERNEL(Embed, 128) {
  release_next();
  await_inputs();
  const Row row = args.rows[blockIdx.y];
  const int column = (blockIdx.x * 128 + threadIdx.x) / 4 * 64 + threadIdx.x % 4 * 2;
  if (column >= args.output.width) return;
  // A failed draw leaves an id that is no token.
  const u32 token = min(row.sampled ? *row.sampled : row.token, args.vocabulary - 1);
  const char* address = args.table + ((u64)token / 16 * (args.output.stride / 64) + column / 64) * BLOCK_BYTES;
  const Block block = load_block<false>(address, token % 8 * 4 + threadIdx.x % 4);
  UNROLL for (int i = 0; i < 8; i++) {
    const float2 x = token % 16 < 8 ? exact_pair(block, 2 * i) : exact_pair(block, 2 * i + 1);
    if (column + 8 * i < args.output.width) store(args.output, blockIdx.y, column + 8 * i, x.x);
    if (column + 8 * i + 1 < args.output.width) store(args.output, blockIdx.y, column + 8 * i + 1, x.y);
  }
}
