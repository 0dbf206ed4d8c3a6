// A rotation that no attention absorbed. A warp takes a head.

KERNEL(Rotate, 32) {
  release_next();
  prepare_head(args.heads, blockIdx.y, blockIdx.x, args.rows[blockIdx.y].position, [] {}, [&](int column, float x) {
    if (column < HEAD_DIM) store(args.output, blockIdx.y, blockIdx.x * HEAD_DIM + column, x);
  });
}
