// Checks of values, and not just of shapes. On the CPU they raise an error. On the GPU they start a
// kernel that asserts, so the tensors' device must be current.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "histogram/args.h"

namespace highway_ext::histogram {

// Refuses an int64 sample that a double cannot hold. `name` is "x" or "reference".
void check_samples(const char* caller, const char* name, const Samples& samples, at::Device device);

// Refuses a NaN in x, masked or not. It is called when the `result` dtype has no value for one.
void check_holds_no_nan(const Samples& samples, at::ScalarType result, at::Device device);

// Both are contiguous doubles: [rows..., bins], and [rows..., 2] of low and high.
void check_counts(const at::Tensor& counts, const at::Tensor& summary);

// `reference` has this many rows in its table.
void check_demands(const char* caller, const char* name, const Reference& reference, int64_t rows,
                   const Demands& demands, at::Device device);

// Refuses a row of the input that has samples, if its row of the reference or the source is empty.
// `to_table` finds that row. This one is for the CPU alone, since a GPU sees that as it matches.
void check_no_row_lacks(const char* name, const Samples& input, const Indexer& to_table,
                        int64_t table_rows, const std::function<bool(int64_t)>& is_empty);

// Refuses a strength outside 0 to 1. They are contiguous doubles.
void check_strengths(const at::Tensor& strengths);

// Refuses a reference on the CPU that no operator could have made.
void check_undamaged(const char* caller, const Reference& reference, int64_t rows, Element type);

}  // namespace highway_ext::histogram
