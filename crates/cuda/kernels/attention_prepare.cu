// Readies the queries and appends the keys and values. A warp takes a head.

KERNEL(Attend, 256) {
  release_next();
  const int row = blockIdx.y, query_heads = args.heads * args.sharing, task = blockIdx.x * 8 + threadIdx.x / 32;
  const int stored = task - query_heads;
  if (stored >= (args.appends ? 2 * args.heads : 0)) return await_inputs();
  u16* query = stored < 0 ? args.queries + ((u64)row * query_heads + task) * PADDED : nullptr;
  place_head(args, args.rows[row], row, stored < 0 ? task : stored / 2, query, stored % 2);
}
