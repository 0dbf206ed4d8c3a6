// Moves the wanted rows to the front. They are in rising order, so a thread can do a column in place.

KERNEL(KeepRows, 256) {
  release_next();
  await_inputs();
  const int column = (blockIdx.x * 256 + threadIdx.x) * 4;
  if (column >= args.tensor.stride) return;
  for (int row = 0; row < args.count; row++) {
    float x[4];
    load4(args.tensor, args.kept[row], column, x);
    store4(args.tensor, row, column, x);
  }
}
