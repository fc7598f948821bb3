// Picks the kernel, and brings the input into a layout that the kernel can read.
//
// An input in another layout is copied one *slab* at a time, which is some images or some rows of
// one image. So the copy is smaller than the input, even when its channels are padded. A depthwise
// layer's output goes through a copy too, since that kernel's lanes run along the channels.
#include <algorithm>

#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {

struct KeptPlan {
  CUtensorMap strips{};
  const std::byte* mapped = nullptr;  // the input that `strips` describes
  std::optional<HopperPlan> plan;
  bool is_planned = false;
};

namespace {

// A smaller slab would not be worth its launches.
constexpr int64_t kSmallestSlab = 1 << 20;
// The copying kernels count a slab's words in 32 bits.
constexpr int64_t kLargestSlab = int64_t{1} << 32;

// A dimension of size one may have any stride. This gives it the one that channels-last would.
TypedImages with_usual_strides(TypedImages images) {
  if (images.channels == 1) images.channel_stride = 1;
  if (images.width == 1) {
    images.column_stride = images.height > 1  ? images.row_stride
                           : images.batch > 1 ? images.batch_stride
                                              : images.channels + images.spare;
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

Kernel launch(const ConvolveArgs& args, const Layout& layout, const Context& context,
              KeptPlan& kept) {
  if (layout.kind == Kind::kDepthwise) {
    convolve_depthwise(args, layout, context);
    return {layout.kind, Tier::kBasic};
  }
  const auto memory = layout.centres() ? sum_windows(args, layout, context) : nullptr;
  const auto* window_sums = static_cast<const int32_t*>(memory.get());
  if (context.device.tier == Tier::kHopper) {
    if (!kept.is_planned) kept.plan = plan_hopper(args, layout, context.device, context.columns);
    kept.is_planned = true;
    if (kept.plan) {
      if (kept.mapped != args.input.data) kept.strips = map_strips(args, layout, *kept.plan);
      kept.mapped = args.input.data;
      convolve_hopper(args, layout, *kept.plan, kept.strips, window_sums, context);
      return {layout.kind, Tier::kHopper};
    }
  }
  const Tier tier = std::min(context.device.tier, Tier::kAmpere);
  convolve_gathered(args, layout, tier, window_sums, context);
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

// Describes a channels-last copy, whose pixels are whole vectors.
TypedImages packed_like(TypedImages images, std::byte* data) {
  images.data = data;
  images.channel_stride = 1;
  images.column_stride = round_up(images.channels, kVectorBytes);
  images.spare = static_cast<int>(images.column_stride) - images.channels;
  images.row_stride = images.column_stride * images.width;
  images.batch_stride = images.row_stride * images.height;
  return images;
}

Kernel launch_in_slabs(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  const TypedImages &input = args.input, &output = args.output;
  const bool copies_output =
      layout.kind == Kind::kDepthwise && is_byte(output.type) && !lies_in_runs(output, 4);
  const Filter filter = folded(args.filter);
  const bool folds = filter.inputs != args.filter.inputs;
  const auto copy_of = [&](TypedImages images, std::byte* data) {
    if (folds) images.channels = filter.inputs, images.width = output.width;
    return packed_like(images, data);
  };
  const int64_t input_row = copy_of(input, nullptr).row_stride;
  const int64_t output_row = copies_output ? packed_like(output, nullptr).row_stride : 0;
  const int64_t input_bytes = int64_t{input.batch} * input.height * input.width * input.channels;
  const int64_t room =
      std::clamp(input_bytes / 4 * 3, context.cramped ? 0 : kSmallestSlab, kLargestSlab);
  const int64_t image_bytes = input_row * input.height + output_row * output.height;
  const int span = args.filter.span().y, stride = args.filter.stride.y;
  const int images = equal_part(input.batch, room / image_bytes);
  const int rows = room >= image_bytes
                       ? output.height
                       : equal_part(output.height, (room - (span - stride) * input_row) /
                                                       (stride * input_row + output_row));
  const int64_t copied = input_row * images * std::min((rows - 1) * stride + span, input.height);
  const auto scratch = context.allocate(copied + output_row * images * rows);
  auto* const memory = static_cast<std::byte*>(scratch.get());

  Kernel kernel{};
  for (int image = 0; image < output.batch; image += images) {
    for (int row = 0; row < output.height; row += rows) {
      const ConvolveArgs slab = slab_of(args, {image, std::min(images, output.batch - image)},
                                        {row, std::min(rows, output.height - row)});
      ConvolveArgs copies = slab;
      copies.filter = filter;
      copies.input = copy_of(slab.input, memory);
      if (copies_output) copies.output = packed_like(slab.output, memory + copied);
      if (folds) copies.padding.x = 0;
      folds ? fold_columns(slab, copies.input, context)
            : to_channels_last(slab.input, copies.input, context);
      KeptPlan own;
      kernel = launch(copies, layout, context, own);
      if (copies_output) from_channels_last(copies.output, slab.output, context);
    }
  }
  return kernel;
}

// Returns the kernel that ran.
Kernel choose_and_launch(const ConvolveArgs& given, const Context& context, KeptPlan& kept) {
  ConvolveArgs args = given;
  for (TypedImages* images : {&args.input, &args.output, &args.residual})
    *images = with_usual_strides(*images);
  const Filter filter = folded(args.filter);
  const Layout layout = layout_of(filter);
  if (layout.kind == Kind::kStem) {
    convolve_stem(args, layout, context);
    return {layout.kind, context.device.tier};
  }
  return filter.inputs == args.filter.inputs && is_readable(args.input, layout)
             ? launch(args, layout, context, kept)
             : launch_in_slabs(args, layout, context);
}

}  // namespace

void convolve(const ConvolveArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  KeptPlan plan;
  record_kernel(choose_and_launch(args, context, plan));
  if (args.checks_sums) check_sums(args.prepared, context);
}

void convolve(const ConvolveArgs& args, const CudaContext& cuda_context,
              std::shared_ptr<KeptPlan>& kept) {
  const Context context(cuda_context);
  if (context.columns || context.cramped) return convolve(args, cuda_context);
  if (!kept) kept = std::make_shared<KeptPlan>();
  record_kernel(choose_and_launch(args, context, *kept));
}

}  // namespace highway_ext::int8::cuda
