// Registers the histogram operators. Their fake kernels and derivatives are in Python.
#include <torch/library.h>

#include <string>

#include "common/numbered_dtypes.h"
#include "histogram/ops.h"

namespace highway_ext::histogram {

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def(
      "histogram_count(Tensor x, Tensor? mask, int[]? dim, int bins, float[]? range, float? "
      "nodata) "
      "-> (Tensor, Tensor)");
  library.def(
      "histogram_prepare(Tensor reference, Tensor? mask, int[]? dim, int form, int? bins, "
      "float? nodata) -> (Tensor, Tensor)");
  library.def("histogram_accumulate(Tensor counts, Tensor low, Tensor high) -> (Tensor, Tensor)");
  const std::string matching =
      "(Tensor x, Tensor reference, Tensor? summary, int form, int sample_dtype, "
      "int screening, int[]? dim, int? bins, bool split, Tensor? mask, Tensor? reference_mask, "
      "float? nodata, float strength, bool keep_empty";
  const std::string mapping =
      ", Tensor? strengths=None, Tensor? source=None, Tensor? source_summary=None, "
      "int source_form=0, int? source_dtype=None, int source_screening=0";
  library.def(("histogram_match" + matching + ", int? dtype" + mapping + ") -> Tensor").c_str());
  library.def(("histogram_match_out" + matching + ", Tensor(a!) out" + mapping +
               ", bool truncate=False) -> ()")
                  .c_str());
}

// Registered for all devices, so that a wrong or mixed device gets our error, not the dispatcher's.
TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("histogram_count", &count);
  library.impl("histogram_prepare", &prepare);
  library.impl("histogram_accumulate", &accumulate);
  library.impl("histogram_match", kWithNumberedDtypes<&match>);
  library.impl("histogram_match_out", kWithNumberedDtypes<&match_out>);
}

// PyTorch's fallback for negative views assumes that an operator returns the tensor that it writes
// to, and otherwise frees a tensor that is in use. So match_out resolves such views itself.
TORCH_LIBRARY_IMPL(highway_ext, Negative, library) {
  library.impl("histogram_match_out", torch::CppFunction::makeFallthrough());
}

}  // namespace highway_ext::histogram
