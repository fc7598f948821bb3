#include "histogram/layout.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "common/checks.h"
#include "histogram/elements.h"

namespace highway_ext::histogram {

SampleDims::SampleDims(const char* caller, at::OptionalIntArrayRef dim, int64_t rank)
    : caller_(caller), all_(!dim) {
  if (all_) return;
  TORCH_CHECK_VALUE(!dim->empty(), caller,
                    ": dim is empty, but at least one dimension is expected");
  const int64_t limit = std::max<int64_t>(rank, 1);
  for (const int64_t given : *dim) {
    TORCH_CHECK_INDEX(given >= -limit && given < limit, caller, ": dim holds ", given,
                      ", but a dimension from ", -limit, " to ", limit - 1, " is expected");
    const int64_t from_right = given < 0 ? -given : limit - given;
    TORCH_CHECK_VALUE(std::count(from_right_.begin(), from_right_.end(), from_right) == 0, caller,
                      ": dim is ", *dim, ", but no dimension may come twice");
    from_right_.push_back(from_right);
  }
}

at::DimVector SampleDims::pick(at::IntArrayRef values, bool samples) const {
  at::DimVector picked;
  for (size_t dim = 0; dim < values.size(); ++dim) {
    const auto from_right = static_cast<int64_t>(values.size() - dim);
    if (samples == (all_ || std::count(from_right_.begin(), from_right_.end(), from_right) > 0)) {
      picked.push_back(values[dim]);
    }
  }
  return picked;
}

Indexer SampleDims::indexer(const char* name, at::IntArrayRef sizes,
                            at::IntArrayRef strides) const {
  Indexer result{};
  for (auto dim = static_cast<int64_t>(sizes.size()) - 1; dim >= 0; --dim) {
    if (sizes[dim] <= 1) continue;
    const int last = result.dims - 1;
    if (last >= 0 && strides[dim] == result.strides[last] * result.sizes[last]) {
      result.sizes[last] *= sizes[dim];
      continue;
    }
    TORCH_CHECK_VALUE(result.dims < Indexer::kMaxDims, caller_, ": ", name, " has sizes ", sizes,
                      " with strides ", strides, ", but at most ", Indexer::kMaxDims,
                      " dimensions that cannot be merged are supported");
    result.sizes[result.dims] = sizes[dim];
    result.strides[result.dims++] = strides[dim];
  }
  return result.dims > 0 ? result : Indexer{1, {1}, {1}};
}

View SampleDims::view_as(const char* name, const at::Tensor& tensor, Element type) const {
  check_dense(caller_, name, tensor);
  return {bytes_of(tensor), type, indexer(name, of_rows(tensor.sizes()), of_rows(tensor.strides())),
          indexer(name, of_samples(tensor.sizes()), of_samples(tensor.strides()))};
}

View SampleDims::view(const char* name, const at::Tensor& tensor) const {
  return view_as(name, tensor, element_of(caller_, name, "'s dtype", tensor.scalar_type()));
}

Samples SampleDims::samples(const char* name, const at::Tensor& tensor, const char* mask_name,
                            const OptionalTensor& mask, std::optional<double> nodata) const {
  Samples result{};
  result.rows = c10::multiply_integers(of_rows(tensor.sizes()));
  result.count = c10::multiply_integers(of_samples(tensor.sizes()));
  TORCH_CHECK_VALUE(result.rows <= kMaxCount && result.count <= kMaxCount, caller_, ": ", name,
                    " has ", result.rows, " rows of ", result.count, " samples, but at most ",
                    kMaxCount, " of each are supported");
  result.values = view(name, tensor);
  result.nodata = as_stored(nodata, result.values.type);
  if (mask) {
    check_same_device(caller_, mask_name, *mask, name, tensor);
    check_dtype(caller_, mask_name, *mask, mask->dtype() == at::kBool || mask->dtype() == at::kByte,
                "torch.bool or torch.uint8");
    TORCH_CHECK_VALUE(at::is_expandable_to(mask->sizes(), tensor.sizes()), caller_, ": ", mask_name,
                      " has shape ", mask->sizes(), ", which does not broadcast to ", name, "'s ",
                      tensor.sizes());
    result.mask = view_as(mask_name, mask->expand(tensor.sizes()), Element::kUInt8);
  }
  return result;
}

Indexer SampleDims::broadcast_rows(at::IntArrayRef x_rows, const char* name,
                                   at::IntArrayRef reference_rows) const {
  at::IntArrayRef rows = reference_rows;
  while (!rows.empty() && rows[0] == 1) rows = rows.slice(1);
  TORCH_CHECK_VALUE(at::is_expandable_to(rows, x_rows), caller_, ": x has rows of shape ", x_rows,
                    ", which do not broadcast with the ", name, "'s ", reference_rows,
                    all_ ? ". With dim=None, all of x is one row" : "");
  at::DimVector strides(x_rows.size(), 0);
  int64_t stride = 1;
  for (size_t back = 1; back <= rows.size(); ++back) {
    const int64_t size = rows[rows.size() - back];
    strides[strides.size() - back] = size > 1 ? stride : 0;
    stride *= size;
  }
  return indexer("the reference's rows", x_rows, strides);
}

int checked_bins(const char* caller, int64_t bins) {
  return checked_within(caller, "bins", bins, 1, kMaxBins);
}

}  // namespace highway_ext::histogram
