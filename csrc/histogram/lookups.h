// Lookups in a prepared table with PyTorch's operators, for composed.h. They follow quantiles.h and
// cpu/rising.h step by step.
#pragma once

#include <ATen/core/Tensor.h>

#include "histogram/references.h"

namespace highway_ext::histogram {

// As in arithmetic.h, for tensors of doubles.
at::Tensor between(const at::Tensor& from, const at::Tensor& to, const at::Tensor& share);

// Arguments are [the input's rows..., n], and the table's rows broadcast to those. Values are
// doubles, and ranks and counts are int64. An empty row gives meaningless results.
class Lookup {
 public:
  // The input has `row_dims` dimensions of rows. The table must not have floating levels.
  Lookup(const Prepared& prepared, int64_t row_dims, bool whole);

  // These two are [the table's rows..., 1].
  at::Tensor empty() const;
  at::Tensor count() const;

  // As RisingRanks::of.
  at::Tensor ranks_of(const at::Tensor& values) const;

  // As Quantiles::at, with ties kept.
  at::Tensor values_at(const at::Tensor& ranks, const at::Tensor& count) const;

 private:
  at::Tensor entries(const at::Tensor& indices) const;
  at::Tensor search(const at::Tensor& values, bool right) const;

  at::Tensor sample(const at::Tensor& indices) const;
  at::Tensor samples_up_to(const at::Tensor& values) const;
  at::Tensor among_distinct_values(const at::Tensor& ranks, const at::Tensor& count) const;

  at::Tensor counted_up_to(const at::Tensor& values) const;
  at::Tensor among_bins(const at::Tensor& ranks, const at::Tensor& count) const;

  Form form_;
  bool whole_;
  int64_t last_;      // index in the table
  at::Tensor table_;  // double, with infinity in place of NaN
  at::Tensor low_, high_, total_;
  // `last_` on the device. A GPU divides by a number on the host as a product with its inverse,
  // which rounds differently.
  at::Tensor bins_;
};

}  // namespace highway_ext::histogram
