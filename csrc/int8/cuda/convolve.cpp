// Picks the kernel, and brings the input into a layout that the kernel can read.
//
// An input in another layout is copied one *slab* at a time, which is some images or some rows of
// one image. So the copy is smaller than the input, even when its channels are padded.
#include <algorithm>

#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

// A smaller slab would not be worth its launches.
constexpr int64_t kSmallestSlab = 1 << 20;

// A dimension of size one may have any stride. This gives it the one that channels-last would.
TypedImages with_usual_strides(TypedImages images) {
  if (images.channels == 1) images.channel_stride = 1;
  if (images.width == 1) {
    images.column_stride = images.height > 1  ? images.row_stride
                           : images.batch > 1 ? images.batch_stride
                                              : images.channels;
  }
  if (images.height == 1) images.row_stride = images.width * images.column_stride;
  if (images.batch == 1) images.batch_stride = images.height * images.row_stride;
  return images;
}

bool is_readable(const TypedImages& input, const Layout& layout) {
  return lies_in_runs(input, layout.kind == Kind::kDepthwise ? 4 : kVectorBytes) &&
         input.column_stride >= input.channels && input.column_stride <= kMaxExtent &&
         input.row_stride >= input.width * input.column_stride &&
         input.batch_stride >= input.height * input.row_stride;
}

Kernel launch(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  if (layout.kind == Kind::kDepthwise) {
    convolve_depthwise(args, layout, context);
    return {layout.kind, Tier::kBasic};
  }
  if (context.device.tier == Tier::kHopper) {
    if (const auto plan = plan_hopper(args, layout, context.device, context.columns)) {
      convolve_hopper(args, layout, *plan, context);
      return {layout.kind, Tier::kHopper};
    }
  }
  const Tier tier = std::min(context.device.tier, Tier::kAmpere);
  convolve_gathered(args, layout, tier, context);
  return {layout.kind, tier};
}

struct Range {
  int first, count;
};

TypedImages part_of(TypedImages images, Range batch, Range rows) {
  if (!images.data) return images;
  images.data += images.index(batch.first, 0, rows.first, 0) * size_of(images.type);
  images.batch = batch.count;
  images.height = rows.count;
  return with_usual_strides(images);
}

// Returns the convolution that computes these rows of the output. Its input keeps at least one row,
// even if all the taps fall in the padding.
ConvolveArgs slab_of(ConvolveArgs args, Range batch, Range rows) {
  const int top = rows.first * args.filter.stride.y - args.padding.y;
  const int bottom = top + (rows.count - 1) * args.filter.stride.y + args.filter.span().y;
  const int first = std::clamp(top, 0, args.input.height - 1);
  const int end = std::clamp(bottom, first + 1, args.input.height);
  args.padding.y = first - top;
  args.input = part_of(args.input, batch, {first, end - first});
  args.output = part_of(args.output, batch, rows);
  args.residual = part_of(args.residual, batch, rows);
  return args;
}

// Cuts `total` into the fewest equal parts of at most `most`, and returns their size, at least 1.
int equal_part(int total, int64_t most) {
  return ceil_div(total, ceil_div(total, static_cast<int>(std::clamp<int64_t>(most, 1, total))));
}

Kernel launch_in_slabs(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  const TypedImages &input = args.input, &output = args.output;
  const int channels = round_up(input.channels, kVectorBytes);
  const int64_t row_bytes = int64_t{input.width} * channels;
  const int64_t input_bytes = int64_t{input.batch} * input.height * input.width * input.channels;
  const int64_t input_rows =
      std::max(input_bytes / 4 * 3, context.cramped ? 0 : kSmallestSlab) / row_bytes;
  const int span = args.filter.span().y, stride = args.filter.stride.y;
  const int images = equal_part(input.batch, input_rows / input.height);
  const int rows = input_rows >= input.height
                       ? output.height
                       : equal_part(output.height, (input_rows - span) / stride + 1);
  const auto scratch =
      context.allocate(row_bytes * images * std::min((rows - 1) * stride + span, input.height));

  Kernel kernel{};
  for (int image = 0; image < output.batch; image += images) {
    for (int row = 0; row < output.height; row += rows) {
      ConvolveArgs slab = slab_of(args, {image, std::min(images, output.batch - image)},
                                  {row, std::min(rows, output.height - row)});
      TypedImages copy = slab.input;
      copy.data = static_cast<std::byte*>(scratch.get());
      copy.channels = channels;
      copy.channel_stride = 1;
      copy.column_stride = channels;
      copy.row_stride = row_bytes;
      copy.batch_stride = row_bytes * copy.height;
      to_channels_last(slab.input, copy, context);
      slab.input = copy;
      kernel = launch(slab, layout, context);
    }
  }
  return kernel;
}

// Returns the kernel that ran.
Kernel choose_and_launch(const ConvolveArgs& given, const Context& context) {
  ConvolveArgs args = given;
  for (TypedImages* images : {&args.input, &args.output, &args.residual})
    *images = with_usual_strides(*images);
  const Layout layout = layout_of(args.filter);
  if (layout.kind == Kind::kStem) {
    convolve_stem(args, layout, context);
    return {layout.kind, context.device.tier};
  }
  return is_readable(args.input, layout) ? launch(args, layout, context)
                                         : launch_in_slabs(args, layout, context);
}

}  // namespace

void convolve(const ConvolveArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  record_kernel(choose_and_launch(args, context));
  if (args.checks_sums) check_sums(args.prepared, context);
}

}  // namespace highway_ext::int8::cuda
