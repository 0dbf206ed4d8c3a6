// Writes a matrix as rows of bf16, for cuBLASLt. A warp takes a block.

KERNEL(Widen, 256) {
  release_next();
  const int lane = threadIdx.x % 32, index = blockIdx.x * 8 + threadIdx.x / 32, blocks = args.output.stride / 64;
  const int row = index / blocks * 16 + lane / 4;
  u32 pairs[16];
  if (index / blocks * 16 < args.rows) unpack(load_block<true>(args.weights + (u64)index * BLOCK_BYTES, lane), pairs);
  await_inputs();
  UNROLL for (int half = 0; half < 2; half++) {
    if (row + 8 * half >= args.rows) return;
    uint4* target = (uint4*)((u16*)args.output.data + index_of(args.output, row + 8 * half, index % blocks * 64 + lane % 4 * 16));
    UNROLL for (int i = 0; i < 2; i++) {
      target[i] = make_uint4(pairs[8 * i + half], pairs[8 * i + 2 + half], pairs[8 * i + 4 + half], pairs[8 * i + 6 + half]);
    }
  }
}
