// Picks the kernel, and gives a tiled one its filter and its input in the forms that it reads.
#include "common/cuda/context.h"
#include "conv/cuda/launchers.h"
#include "conv/cuda/paths.h"

namespace highway_ext::conv::cuda {
namespace {

// A warp loads one channel of 32 pixels at a time, which is slow if the pixels are far apart.
bool is_worth_copying(const ConvolveArgs& args) {
  constexpr int kFarBytes = 32;
  const Images& input = args.input;
  return input.channel_stride == 1 && input.channels > 1 && input.height * input.width > 1 &&
         input.column_stride * size_of(args.dtype) >= kFarBytes;
}

Images as_planes(Images images) {
  images.column_stride = 1;
  images.row_stride = images.width;
  images.channel_stride = images.row_stride * images.height;
  images.batch_stride = images.channel_stride * images.channels;
  return images;
}

}  // namespace

void convolve(const ConvolveArgs& args, const CudaContext& context) {
  const bool copies = is_worth_copying(args);
  ConvolveArgs tiled = args;
  if (copies) tiled.input = as_planes(args.input);
  const Kernel kernel = choose_kernel(tiled);
  if (kernel == Kernel::kDirect) return convolve_directly(args, context.stream);

  PackedFilter packed{nullptr, nullptr, round_up(args.steps(), kStageSteps),
                      round_up(args.output.channels / args.groups, tile_of(kernel).channels)};
  const int64_t sum_bytes = args.dtype == Dtype::kFloat64 ? 8 : 4;
  const int64_t weight_bytes = sum_bytes * args.groups * packed.steps * packed.channels;
  const int64_t table_bytes = int64_t{sizeof(Step)} * (packed.steps + kStageSteps);
  const int64_t copy_bytes =
      copies ? tiled.input.batch * tiled.input.batch_stride * size_of(args.dtype) : 0;
  const auto scratch = context.allocate(weight_bytes + table_bytes + copy_bytes);
  auto* memory = static_cast<std::byte*>(scratch.get());
  packed.weights = memory;
  packed.table = reinterpret_cast<Step*>(memory + weight_bytes);
  if (copies) {
    tiled.input.data = memory + weight_bytes + table_bytes;
    copy_to_planes(args.dtype, args.input, tiled.input, context.stream);
  }
  pack_filter(tiled, packed, context.stream);
  convolve_tiled(tiled, packed, kernel, context.stream);
}

}  // namespace highway_ext::conv::cuda
