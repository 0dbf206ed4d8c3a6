// Writes a matrix as rows of bf16, for cuBLASLt. A warp takes a block.

KERNEL(Widen, 256) {
  // Through shared memory, to write whole lines. Rows are padded so that they meet in no bank.
  __shared__ __align__(16) u32 staged[8][16][36];
  release_next();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, index = blockIdx.x * 8 + warp, blocks = args.output.stride / 64;
  const int first_row = index / blocks * 16;
  if (first_row < args.rows) {
    u32 pairs[16];
    unpack(load_block<true>(args.weights + (u64)index * BLOCK_BYTES, lane), pairs);
    UNROLL for (int pair = 0; pair < 16; pair++) staged[warp][pair % 2 * 8 + lane / 4][pair / 2 * 4 + lane % 4] = pairs[pair];
  }
  __syncwarp();
  await_inputs();
  UNROLL for (int round = 0; round < 4; round++) {
    const int row = 4 * round + lane / 8;
    uint4* target = (uint4*)((u16*)args.output.data + index_of(args.output, first_row + row, index % blocks * 64));
    if (first_row + row < args.rows) target[lane % 8] = ((const uint4*)staged[warp][row])[lane % 8];
  }
}
