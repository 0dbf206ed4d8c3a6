// Joins the splits of tiled attention. A block takes a query, and a thread four of its columns.

KERNEL(Attend, 128) {
  release_next();
  await_inputs();
  const Span span = args.spans[blockIdx.z];
  const int query = blockIdx.x, head = blockIdx.y, column = threadIdx.x * 4;
  if (query >= span.count * args.sharing || column >= HEAD_DIM) return;
  const Partial joined = join<true>(split_record(args, blockIdx.z, head, query, 0), args.splits, 1, column);
  write_joined(args, span.first_row + query / args.sharing, head * args.sharing + query % args.sharing, column, joined);
}
