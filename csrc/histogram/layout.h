// Checks a tensor, and describes it to the kernels as rows of samples.
#pragma once

#include <ATen/core/Tensor.h>

#include "histogram/args.h"
#include "histogram/ops.h"

namespace highway_ext::histogram {

// Which dimensions hold samples, counted from the right, so that it applies to tensors of any rank.
class SampleDims {
 public:
  // `dim` is relative to a tensor of this many dimensions.
  SampleDims(const char* caller, at::OptionalIntArrayRef dim, int64_t rank);

  // The entries of a list of sizes or strides that belong to rows, or to samples.
  at::DimVector of_rows(at::IntArrayRef values) const { return pick(values, false); }
  at::DimVector of_samples(at::IntArrayRef values) const { return pick(values, true); }

  // `name` is the tensor's, for errors. `nodata` may be any number.
  Samples samples(const char* name, const at::Tensor& tensor, const char* mask_name,
                  const OptionalTensor& mask, std::optional<double> nodata) const;
  View view(const char* name, const at::Tensor& tensor) const;

  // Maps a row of x to the row of a contiguous reference or source that it is broadcast with.
  Indexer broadcast_rows(at::IntArrayRef x_rows, const char* name,
                         at::IntArrayRef reference_rows) const;

 private:
  at::DimVector pick(at::IntArrayRef values, bool samples) const;
  Indexer indexer(const char* name, at::IntArrayRef sizes, at::IntArrayRef strides) const;
  View view_as(const char* name, const at::Tensor& tensor, Element type) const;

  const char* caller_;
  bool all_;
  at::DimVector from_right_;
};

int checked_bins(const char* caller, int64_t bins);

}  // namespace highway_ext::histogram
