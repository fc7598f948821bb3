// The histogram kernels on the CPU.
#pragma once

#include "histogram/args.h"

namespace highway_ext::histogram::cpu {

void sort(const Samples& samples, const Sorted& sorted);
void match_exactly(const MatchArgs& args);

void count(const Samples& samples, const BinRule& rule, const Tally& tally);
void match_by_bins(const MatchArgs& args, const BinRule& rule);

// [rows, bins] counts to the [rows, bins + 1] table of Form::kBinned.
void accumulate(const double* counts, int64_t rows, int64_t bins, double* cumulative);

bool any_takes_part(const Samples& samples, int64_t row);

}  // namespace highway_ext::histogram::cpu
