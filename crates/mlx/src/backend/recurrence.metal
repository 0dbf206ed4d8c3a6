// The body of the recurrence's kernel. Thirty-two lanes hold one value column's KEY_DIM numbers.

constexpr int OWN = (KEY_DIM + 31) / 32;
const int lane = thread_position_in_grid.x, column = thread_position_in_grid.y, head = thread_position_in_grid.z;
const int own_state = (head * VALUE_DIM + column) * KEY_DIM;
float state[OWN];
for (int i = 0; i < OWN; i++) state[i] = 32 * i + lane < KEY_DIM ? before[own_state + 32 * i + lane] : 0.0f;
for (int token = 0; token < queries_shape[0]; token++) {
  const int at = token * HEADS + head;
  float key[OWN], held = 0.0f, read = 0.0f;
  for (int i = 0; i < OWN; i++) {
    key[i] = 32 * i + lane < KEY_DIM ? keys[at * KEY_DIM + 32 * i + lane] : 0.0f;
    state[i] *= decays[at];
    held += state[i] * key[i];
  }
  const float update = (values[at * VALUE_DIM + column] - (IS_DELTA ? simd_sum(held) : 0.0f)) * strengths[at];
  for (int i = 0; i < OWN; i++) {
    state[i] += key[i] * update;
    if (32 * i + lane < KEY_DIM) read += state[i] * queries[at * KEY_DIM + 32 * i + lane];
  }
  read = simd_sum(read);
  if (lane == 0) outputs[at * VALUE_DIM + column] = read;
}
for (int i = 0; i < OWN; i++) if (32 * i + lane < KEY_DIM) after[own_state + 32 * i + lane] = state[i];
