// What only the CPU's kernels take: a source, a strength for each row, and rows of 16 bits to
// count. composed.h gives a GPU the first two.
#pragma once

#include <optional>

#include "histogram/args.h"

namespace highway_ext::histogram {

// From this many samples on, counting a 16-bit row is quicker than ranking it.
inline constexpr int64_t kFewestForWideLevels = 1 << 14;

struct MappingArgs {
  MatchArgs match;
  std::optional<Reference> source;  // where quantiles come from, if not from the input
  const double* strengths;          // [the input's rows], or null if all have `match.strength`
  bool truncates;                   // whether integer results are rounded towards zero

  // The arguments for one row of the chunk, with that row's strength.
  MatchArgs for_row(int64_t row) const {
    MatchArgs own = match;
    if (strengths != nullptr) own.strength = strengths[match.input.first_row + row];
    return own;
  }
};

namespace cpu {

// Ranks each row. It does not truncate.
void match_exactly(const MappingArgs& args);

// It takes no source, and does not truncate.
void match_by_bins(const MappingArgs& args, const BinRule& rule);

// Counts each row, whose type has at most 16 bits. Ties are kept.
void match_by_levels(const MappingArgs& args);

// Stores rows of at most 16 bits in Form::kLevels.
void count_levels(const Samples& samples, double* table, double* summary);

}  // namespace cpu

}  // namespace highway_ext::histogram
