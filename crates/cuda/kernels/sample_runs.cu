// Sums up each run of logits, across the whole device. A warp takes a run.

KERNEL(Sample, 256) {
  release_next();
  const Draw draw = args.draws[blockIdx.y];
  const int run = blockIdx.x * 8 + threadIdx.x / 32;
  await_inputs();
  if (run >= args.runs) return;
  float x[4];
  load_run(args.logits, draw.row, run, x);
  const float highest = warp_max(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])));
  const bool has_nan = __any_sync(WARP, x[0] != x[0] || x[1] != x[1] || x[2] != x[2] || x[3] != x[3]);
  const u64 best = warp_best(best_in_lane(draw, run, x, LOWEST, highest));
  const float mass = warp_sum(mass_in_lane(draw, x, LOWEST, highest));
  if (threadIdx.x % 32 == 0) args.summaries[blockIdx.y * args.runs + run] = {best, has_nan ? infinity() : highest, mass};
}
