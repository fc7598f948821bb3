// A stack that runs one way need not finish a layer before it starts the next. Its steps are cut
// into *chunks*, and a few layers run at once, each in its own *lane*, a chunk behind the last.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "common/matrix.h"
#include "rnn/args.h"

namespace highway_ext::rnn {

inline constexpr int kMostLanes = 8;
// The grid path's stamps repeat after this many steps, so its chunks can share one exchange.
inline constexpr int kChunkAlignment = 4;

struct Chunk {
  int index;  // in the order in which the pass takes them
  bool is_last;
  int first_step;  // in the input's order
  int steps;
  int64_t first_token;
  int64_t tokens;

  static Chunk whole_of(const Layer& layer) { return {0, true, 0, layer.steps, 0, layer.tokens}; }

  // Returns the chunk's rows of a matrix that has one for each token.
  Matrix of(const Matrix& matrix) const { return matrix.row_range(first_token, tokens); }
  Layer of(Layer layer) const;
};

struct alignas(8) Wavefront {
  int lanes = 1;  // With one, the layers run whole and in turn.
  int chunk_steps = 0;

  int chunks(int steps) const { return lanes == 1 ? 1 : ceil_div(steps, chunk_steps); }

  // Calls `take` with each chunk in each of the first `count` lanes. A call comes after that for
  // the same chunk in the lane before, and before that lane's next.
  void sweep(const Layer& layer, int count, bool from_the_end,
             c10::function_ref<void(int lane, const Chunk&)> take) const;
};

// Returns the quickest way to run `layers` layers, of which `room` fit on the card at once.
Wavefront plan_wavefront(int64_t layers, int room, int steps, double step_microseconds);

// Makes every stack that can be a wavefront one, on the CPU too, for tests. It is process-wide.
void force_wavefront(std::optional<Wavefront> wavefront);
std::optional<Wavefront> forced_wavefront(int64_t layers);

}  // namespace highway_ext::rnn
