// The copies are made one *slab* at a time, which is some images or some rows of one image. So they
// are smaller than the input, even when its channels are padded.
//
// The kernels write planes of bytes slowly, so such an output is written channels-last and then
// transposed. While much of the output is still unwritten, its end is the room for that.
#include "int8/cuda/slabs.h"

#include <algorithm>

namespace highway_ext::int8::cuda {
namespace {

// A smaller slab would not be worth its launches.
constexpr int64_t kSmallestSlab = 1 << 20;
// The copying kernels count a slab's words in 32 bits.
constexpr int64_t kLargestSlab = int64_t{1} << 32;
// The dense kernels without TMA count their input's vectors in 32 bits.
constexpr int64_t kLongestDenseInput = int64_t{kVectorBytes} << 32;
// The dense kernels write the planes of a smaller output sooner than they launch over two slabs.
constexpr int64_t kWorthManySlabs = 32 << 20;

bool is_readable(const TypedImages& input, const Layout& layout) {
  const bool is_dense = layout.kind == Kind::kDense;
  return lies_in_runs(input, is_dense ? kVectorBytes : 4) &&
         (!is_dense || input.batch_stride <= kLongestDenseInput / input.batch) &&
         input.column_stride >= input.channels && input.column_stride <= kMaxExtent &&
         input.row_stride >= input.width * input.column_stride &&
         input.batch_stride >= input.height * input.row_stride;
}

bool copies_input(const ConvolveArgs& args, const Layout& layout) {
  return layout.kind != Kind::kStem &&
         (folded(args.filter).inputs != args.filter.inputs || !is_readable(args.input, layout));
}

bool copies_output(const ConvolveArgs& args, const Layout& layout) {
  const TypedImages& output = args.output;
  return is_byte(output.type) &&
         (layout.kind == Kind::kDepthwise ? !lies_in_runs(output, 4) : output.channel_stride != 1);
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

class Slabs {
 public:
  Slabs(const ConvolveArgs& args, const Layout& layout, const Context& context,
        const std::function<void(const ConvolveArgs&)>& launch)
      : args_(args),
        layout_(layout),
        context_(context),
        launch_(launch),
        filter_(folded(args.filter)),
        input_row_(copies_input(args, layout) ? input_copy(args.input, nullptr).row_stride : 0),
        output_row_(copies_output(args, layout) ? packed_like(args.output, nullptr).row_stride
                                                : 0) {
    const TypedImages& input = args.input;
    const int64_t bytes = int64_t{input.batch} * input.height * input.width * input.channels;
    room_ = std::clamp(bytes / 4 * 3, context.cramped ? 0 : kSmallestSlab, kLargestSlab);
  }

  // Takes about half of the remaining images at a time, until the rest fit in the room. Returns how
  // many it has done.
  int run_within_output() const {
    const TypedImages& output = args_.output;
    const int64_t plain = int64_t{output.channels} * output.height * output.width;
    const int64_t input_image = input_row_ * args_.input.height,
                  output_image = output_row_ * output.height;
    const int64_t staged = output.batch * output_image;
    if (output_row_ == 0 || output.batch_stride != plain) return 0;
    if (layout_.kind == Kind::kDense && !context_.cramped && staged > 2 * room_ &&
        staged < kWorthManySlabs) {
      return 0;
    }
    // Returns how far before the output's end a copy of this size starts.
    std::byte* const end = output.data + output.batch * plain;
    const auto reach = [&](int64_t bytes) {
      return bytes + static_cast<int64_t>(reinterpret_cast<uintptr_t>(end) % kVectorBytes);
    };
    int done = 0;
    while (true) {
      const int left = output.batch - done;
      const auto next = [&](int64_t count) {
        return slab_of(args_, {done, static_cast<int>(count)}, {0, output.height});
      };
      if (left * (input_image + output_image) <= room_) return done;
      // The input's copy is spent by the time that the output takes its place.
      if (left * output_image <= room_ &&
          reach(left * input_image) <= std::min(left * plain, kLargestSlab)) {
        const auto staging = context_.allocate(left * output_image);
        run(next(left), end - reach(left * input_image), static_cast<std::byte*>(staging.get()));
        return output.batch;
      }
      const int64_t count =
          std::min({(left * plain - reach(0)) / (plain + output_image),
                    room_ / std::max<int64_t>(input_image, 1), kLargestSlab / output_image});
      if (count <= 0) return done;
      const auto scratch = input_image > 0 ? context_.allocate(count * input_image) : nullptr;
      run(next(count), scratch.get(), end - reach(count * output_image));
      done += static_cast<int>(count);
    }
  }

  void run_from(int first) const {
    const TypedImages &input = args_.input, &output = args_.output;
    const int left = output.batch - first;
    const int64_t input_image = input_row_ * input.height;
    // To write planes directly is quicker than many slabs, but for the depthwise kernel.
    const bool stages = layout_.kind == Kind::kDepthwise ||
                        left * (input_image + output_row_ * output.height) <= room_;
    const int64_t output_row = stages ? output_row_ : 0;
    const int64_t image_bytes = input_image + output_row * output.height;
    if (image_bytes == 0) return launch_(slab_of(args_, {first, left}, {0, output.height}));

    const int span = args_.filter.span().y, stride = args_.filter.stride.y;
    const int images = equal_part(left, room_ / image_bytes);
    const int rows = room_ >= image_bytes
                         ? output.height
                         : equal_part(output.height, (room_ - (span - stride) * input_row_) /
                                                         (stride * input_row_ + output_row));
    const int64_t copied = input_row_ * images * std::min((rows - 1) * stride + span, input.height);
    const auto scratch = context_.allocate(copied + output_row * images * rows);
    std::byte* staging = output_row > 0 ? static_cast<std::byte*>(scratch.get()) + copied : nullptr;
    for (int image = first; image < output.batch; image += images) {
      for (int row = 0; row < output.height; row += rows) {
        run(slab_of(args_, {image, std::min(images, output.batch - image)},
                    {row, std::min(rows, output.height - row)}),
            scratch.get(), staging);
      }
    }
  }

 private:
  bool folds() const { return filter_.inputs != args_.filter.inputs; }

  TypedImages input_copy(TypedImages images, void* memory) const {
    if (folds()) images.channels = filter_.inputs, images.width = args_.output.width;
    return packed_like(images, static_cast<std::byte*>(memory));
  }

  // Without `staging`, the output is written as it lies.
  void run(const ConvolveArgs& slab, void* memory, std::byte* staging) const {
    ConvolveArgs copies = slab;
    if (input_row_ > 0) copies.input = input_copy(slab.input, memory);
    if (staging != nullptr) copies.output = packed_like(slab.output, staging);
    if (folds()) {
      copies.filter = filter_, copies.padding.x = 0;
      fold_columns(slab, copies.input, context_);
    } else if (input_row_ > 0) {
      to_channels_last(slab.input, copies.input, context_);
    }
    launch_(copies);
    if (staging != nullptr) from_channels_last(copies.output, slab.output, context_);
  }

  const ConvolveArgs& args_;
  const Layout& layout_;
  const Context& context_;
  const std::function<void(const ConvolveArgs&)>& launch_;
  Filter filter_;
  int64_t input_row_, output_row_;  // the bytes of a row of each copy, or 0 if there is none
  int64_t room_;
};

}  // namespace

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

bool needs_copies(const ConvolveArgs& args, const Layout& layout) {
  return copies_input(args, layout) || copies_output(args, layout);
}

void for_each_slab(const ConvolveArgs& args, const Layout& layout, const Context& context,
                   const std::function<void(const ConvolveArgs&)>& launch) {
  const Slabs slabs(args, layout, context, launch);
  const int done = slabs.run_within_output();
  if (done < args.output.batch) slabs.run_from(done);
}

}  // namespace highway_ext::int8::cuda
