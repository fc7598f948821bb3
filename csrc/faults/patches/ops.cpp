#include "faults/patches/ops.h"

#include <ATen/DeviceGuard.h>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/tensors.h"
#include "common/upload.h"
#include "conv/checks.h"
#include "faults/patches/args.h"

namespace highway_ext::faults::patches {
namespace {

constexpr const char* kCaller = "patches";
constexpr int64_t kColumns = sizeof(Version) / sizeof(int);

int64_t end_of(const Box& box) { return box.first_pixel + int64_t{box.height} * box.width; }

bool lies_within(const Box& box, int64_t height, int64_t width) {
  return box.top >= 0 && box.left >= 0 && box.height >= 0 && box.width >= 0 &&
         int64_t{box.top} + box.height <= height && int64_t{box.left} + box.width <= width;
}

// Checked patches, and the tensors that they point into.
class CheckedPatches {
 public:
  CheckedPatches(const at::Tensor& clean, const at::Tensor& pixels, const at::Tensor& versions) {
    check_dense(kCaller, "clean", clean);
    conv::Checks(kCaller).alike("pixels", pixels, "clean", clean);
    check_device(kCaller, "clean", clean);
    check_float(kCaller, "clean", clean);
    TORCH_CHECK_VALUE(clean.dim() == 4 && all_within(clean.sizes(), 1, kMaxExtent) &&
                          clean.size(2) * clean.size(3) <= kMaxPixels && pixels.dim() == 4 &&
                          pixels.size(1) == clean.size(1) && pixels.size(2) == 1 &&
                          product_of(pixels.size(0), pixels.size(3), 1) <= kMaxPixels,
                      kCaller, ": clean has shape ", clean.sizes(), " and pixels ", pixels.sizes(),
                      ", but [images, channels, height, width] and [blocks, channels, 1, block "
                      "pixels] are expected, with at most ",
                      kMaxPixels, " pixels");
    TORCH_CHECK_VALUE(versions.is_cpu() && versions.layout() == at::kStrided &&
                          versions.scalar_type() == at::kInt && versions.dim() == 2 &&
                          versions.size(1) == kColumns && versions.size(0) <= kMaxPixels,
                      kCaller, ": versions is a ", versions.toString(), " of shape ",
                      versions.sizes(), ", but an int32 tensor on the CPU, of shape [n, ", kColumns,
                      "], is expected");
    clean_ = clean.contiguous(), pixels_ = pixels.contiguous(), versions_ = versions.contiguous();
  }

  // Checks the boxes, and returns the number of wanted pixels. Wanted boxes must fit in `room`.
  int count_wanted(Pair room) const {
    const auto* versions = static_cast<const Version*>(versions_.const_data_ptr());
    int64_t end = 0;
    for (int64_t i = 0; i < versions_.size(0); ++i) {
      const auto& [image, held, wanted] = versions[i];
      TORCH_CHECK_VALUE(image >= 0 && image < clean_.size(0) &&
                            lies_within(held, clean_.size(2), clean_.size(3)) &&
                            held.first_pixel >= 0 &&
                            end_of(held) <= pixels_.size(0) * pixels_.size(3) &&
                            lies_within(wanted, room.y, room.x) && wanted.first_pixel == end &&
                            end_of(wanted) <= kMaxPixels,
                        kCaller, ": versions[", i, "] is ",
                        c10::ArrayRef(versions_[i].const_data_ptr<int>(), kColumns),
                        ", but boxes inside their tensors are expected, each wanted one starting "
                        "where the last ends");
      end = end_of(wanted);
    }
    return static_cast<int>(end);
  }

  Patches on_device() {
    versions_ = upload(versions_, clean_.device());
    return {images_of(clean_), images_of(pixels_), static_cast<int>(clean_.element_size()),
            static_cast<const Version*>(versions_.const_data_ptr()),
            static_cast<int>(versions_.size(0))};
  }

 private:
  at::Tensor clean_, pixels_, versions_;
};

uint64_t bits_of(double value, const at::Tensor& like) {
  uint64_t bits = 0;
  const at::Tensor number = like.new_empty({}, like.options().device(at::kCPU)).fill_(value);
  std::memcpy(&bits, number.const_data_ptr(), number.nbytes());
  return bits;
}

}  // namespace

at::Tensor gather(const at::Tensor& clean, const at::Tensor& pixels, const at::Tensor& versions,
                  at::IntArrayRef window, double outside, int64_t block_pixels) {
  CheckedPatches patches(clean, pixels, versions);
  TORCH_CHECK_VALUE(window.size() == 8 && all_within(window, 0, kMaxExtent) &&
                        all_within(window.slice(0, 4), 1, kMaxExtent) &&
                        product_of(clean.size(1), window[0], window[1]) <= kMaxExtent &&
                        std::max(window[0] * window[6], window[1] * window[7]) <= kMaxExtent,
                    kCaller, ": window is ", window, ", but two sizes, strides, paddings and ",
                    "dilations are expected, that span at most ", kMaxExtent, " values");
  TORCH_CHECK_VALUE(block_pixels >= 1 && block_pixels <= kMaxPixels / 2, kCaller,
                    ": block_pixels is ", block_pixels, ", but one from 1 to ", kMaxPixels / 2,
                    " is expected");
  const Window shape{pair_of(window), pair_of(window.slice(2)), pair_of(window.slice(4)),
                     pair_of(window.slice(6)), bits_of(outside, clean)};
  const int wanted = patches.count_wanted({static_cast<int>(kMaxPixels / shape.stride.y),
                                           static_cast<int>(kMaxPixels / shape.stride.x)});

  const c10::DeviceGuard device_guard(clean.device());
  at::Tensor output = clean.new_empty({ceil_div(wanted, static_cast<int>(block_pixels)),
                                       clean.size(1) * shape.taps(), 1, block_pixels});
  if (wanted == 0) return output;
  run_kernel(clean.device(), GatherArgs{patches.on_device(), shape, images_of(output)});
  return output;
}

at::Tensor compare(const at::Tensor& clean, const at::Tensor& pixels, const at::Tensor& versions) {
  CheckedPatches patches(clean, pixels, versions);
  const int wanted = patches.count_wanted(pair_of(clean.sizes().slice(2)));
  const c10::DeviceGuard device_guard(clean.device());
  at::Tensor extents = clean.new_zeros({versions.size(0), 4}, at::kInt);
  if (wanted == 0) return extents;
  run_kernel(clean.device(), CompareArgs{patches.on_device(), wanted, extents.data_ptr<int>()});
  return extents;
}

}  // namespace highway_ext::faults::patches
