// Sorts picks by expert, of EXPERTS, and cuts each expert's into shares. One block does it all.
// The order within an expert varies from run to run, and changes no result.

KERNEL(SortPicks, 1024) {
  __shared__ int counts[EXPERTS], cursors[EXPERTS];
  release_next();
  await_inputs();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += 1024) counts[expert] = 0;
  for (int share = threadIdx.x; share < args.share_count; share += 1024) args.shares[share].count = 0;
  __syncthreads();
  for (int pick = threadIdx.x; pick < args.count; pick += 1024) atomicAdd(&counts[args.picks[pick].expert], 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += 1024) {
    int start = 0, share = 0;
    for (int earlier = 0; earlier < expert; earlier++) start += counts[earlier], share += (counts[earlier] + args.share_size - 1) >> (__ffs(args.share_size) - 1);
    cursors[expert] = start;
    for (int done = 0; done < counts[expert]; done += args.share_size) args.shares[share++] = {expert, start + done, min(args.share_size, counts[expert] - done)};
  }
  __syncthreads();
  for (int pick = threadIdx.x; pick < args.count; pick += 1024) args.sorted[atomicAdd(&cursors[args.picks[pick].expert], 1)] = pick;
}
