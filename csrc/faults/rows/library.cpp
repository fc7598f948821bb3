// The operators on whole versions. `clean` and `rows` are uint8 matrices, and `versions` is a table
// on the host whose rows are those of args.h.
#include <ATen/DeviceGuard.h>
#include <torch/library.h>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/tensors.h"
#include "common/upload.h"
#include "conv/checks.h"
#include "faults/rows/args.h"

namespace highway_ext::faults::rows {
namespace {

constexpr const char* kCaller = "rows";
// With these, a launch has fewer than 2^31 blocks.
constexpr int64_t kMostVersions = 1 << 30, kMostBytes = int64_t{1} << 40;

// Checked rows, and the tensors that they point into.
class CheckedRows {
 public:
  CheckedRows(const at::Tensor& clean, const at::Tensor& rows, const at::Tensor& versions) {
    check_dense(kCaller, "clean", clean);
    conv::Checks(kCaller).alike("rows", rows, "clean", clean);
    check_device(kCaller, "clean", clean);
    TORCH_CHECK_VALUE(clean.scalar_type() == at::kByte && clean.dim() == 2 && rows.dim() == 2 &&
                          clean.size(1) == rows.size(1) && clean.size(1) > 0,
                      kCaller, ": clean is a ", clean.toString(), " of shape ", clean.sizes(),
                      " and rows has shape ", rows.sizes(),
                      ", but two uint8 matrices of one width are expected");
    const int64_t most = std::min(kMostVersions, kMostBytes / clean.size(1));
    TORCH_CHECK_VALUE(versions.is_cpu() && versions.layout() == at::kStrided &&
                          versions.scalar_type() == at::kInt && versions.dim() == 2 &&
                          versions.size(1) == 2 && versions.size(0) <= most,
                      kCaller, ": versions is a ", versions.toString(), " of shape ",
                      versions.sizes(), ", but an int32 tensor on the CPU, of shape [at most ",
                      most, ", 2], is expected");
    versions_ = versions.contiguous();
    for (int64_t i = 0; i < versions_.size(0); ++i) {
      const auto [image, held] = static_cast<const Version*>(versions_.const_data_ptr())[i];
      TORCH_CHECK_VALUE(image >= 0 && image < clean.size(0) && held >= -1 && held < rows.size(0),
                        kCaller, ": versions[", i, "] is [", image, ", ", held, "], but one of ",
                        clean.size(0), " images, and -1 or one of ", rows.size(0),
                        " rows, are expected");
    }
    clean_ = clean.contiguous(), rows_ = rows.contiguous();
  }

  Rows on_device() {
    versions_ = upload(versions_, clean_.device());
    return {bytes_of(clean_), bytes_of(rows_), clean_.size(1),
            static_cast<const Version*>(versions_.const_data_ptr()),
            static_cast<int>(versions_.size(0))};
  }

 private:
  at::Tensor clean_, rows_, versions_;
};

at::Tensor gather(const at::Tensor& clean, const at::Tensor& rows, const at::Tensor& versions) {
  CheckedRows checked(clean, rows, versions);
  const c10::DeviceGuard device_guard(clean.device());
  at::Tensor output = clean.new_empty({versions.size(0), clean.size(1)});
  if (output.numel() > 0)
    run_kernel(clean.device(), GatherArgs{checked.on_device(), bytes_of(output)});
  return output;
}

at::Tensor compare(const at::Tensor& clean, const at::Tensor& rows, const at::Tensor& versions) {
  CheckedRows checked(clean, rows, versions);
  const c10::DeviceGuard device_guard(clean.device());
  at::Tensor differs = clean.new_zeros({versions.size(0)}, at::kInt);
  if (differs.numel() > 0) {
    run_kernel(clean.device(), CompareArgs{checked.on_device(), differs.data_ptr<int>()});
  }
  return differs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(highway_ext, library) {
  library.def("rows_gather(Tensor clean, Tensor rows, Tensor versions) -> Tensor");
  library.def("rows_compare(Tensor clean, Tensor rows, Tensor versions) -> Tensor");
}

TORCH_LIBRARY_IMPL(highway_ext, CompositeExplicitAutograd, library) {
  library.impl("rows_gather", &gather);
  library.impl("rows_compare", &compare);
}

}  // namespace highway_ext::faults::rows
