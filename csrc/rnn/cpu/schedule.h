// Cuts a pass into tiles, and shares them among threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "rnn/args.h"

namespace highway_ext::rnn::cpu {

enum class Pass : uint8_t { kForward, kBackward };

// One step of a few batch rows, for one slice of the hidden units.
struct Tile {
  const int* rows;  // [count], the longest first; each is longer than `step`
  int count;
  int slice;
  int step;
};

struct TileShape {
  int rows;
  int units;
};

// Visits every tile. A row's step starts only when all slices of its previous step are done. The
// backward pass counts down, and ends with a step -1 in which even empty rows take part.
void for_each_tile(const Layer& layer, Pass pass, TileShape shape,
                   c10::function_ref<void(const Tile&)> visit);

// Visits every batch row, for work that writes about `elements` values a row.
void for_each_row(const Layer& layer, int64_t elements, c10::function_ref<void(int)> visit);

// Returns how many items are worth waking a thread for, if each copies `elements` values.
int64_t grain_for(int64_t elements);

}  // namespace highway_ext::rnn::cpu
