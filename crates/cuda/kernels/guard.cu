// For paranoid runs. Without `overrun` it fills a tensor with NaN; with it, it checks that the rows
// from `used` on still hold that, and that the padding still holds zeros.

KERNEL(Guard, 256) {
  await_inputs();
  const int row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
  if (column >= args.tensor.stride) return;
  const bool is_padding = column >= args.tensor.width;
  if (!args.overrun) {
    if (!is_padding) store(args.tensor, row, column, __int_as_float(0x7fc00000));
    return;
  }
  const float x = load(args.tensor, row, column);
  if (is_padding ? x != 0.f : row >= args.used && x == x) *args.overrun = 1;
}
