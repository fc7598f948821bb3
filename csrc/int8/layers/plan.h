// Picks a layer's operation, which uses the widest runs that the sizes and addresses allow.
//
// An operation has a count of independent `items`, and a call operator that does one of them. It is
// passed to `execute`, which is the only part that differs between the CPU and the GPU.
#pragma once

#include <algorithm>
#include <type_traits>

#include "int8/layers/conversions.h"
#include "int8/layers/join.h"
#include "int8/layers/layer_norm.h"
#include "int8/layers/pooling.h"
#include "int8/layers/resampling.h"

namespace highway_ext::int8::layers {

inline bool starts_run(const TypedImages& images, int elements) {
  return reinterpret_cast<uintptr_t>(images.data) % access_bytes(elements * size_of(images.type)) ==
         0;
}

// Whether each pixel of these channels-last tensors is whole, aligned runs of this length. The
// last may end in spare channels.
template <typename... Tensors>
bool splits_into(int run, const Tensors&... tensors) {
  const auto splits = [run](const TypedImages& images) {
    return !images.data || (round_up(images.channels, run) <= images.channels + images.spare &&
                            images.column_stride % run == 0 && starts_run(images, run));
  };
  return (splits(tensors) && ...);
}

template <typename Function, typename... Tensors>
void with_run(Function function, const Tensors&... tensors) {
  if (splits_into(16, tensors...)) return function(Constant<16>{});
  if (splits_into(4, tensors...)) return function(Constant<4>{});
  function(Constant<1>{});
}

inline bool is_channels_last(const TypedImages& images) {
  const int64_t row = int64_t{images.channels} * images.width;
  return (images.channels == 1 || images.channel_stride == 1) &&
         (images.width == 1 || images.column_stride == images.channels) &&
         (images.height == 1 || images.row_stride == row) &&
         (images.batch == 1 || images.batch_stride == row * images.height);
}

// Views each image as one long row, if its rows are contiguous.
inline TypedImages with_rows_joined(TypedImages images) {
  if (images.row_stride == images.width * images.column_stride) {
    images.width *= images.height;
    images.height = 1;
  }
  return images;
}

// Whether each row of each channel is whole, aligned runs of this many pixels.
inline bool rows_split_into(int pixels, const TypedImages& images) {
  return images.column_stride == 1 && images.width % pixels == 0 &&
         (images.height == 1 || images.row_stride % pixels == 0) &&
         images.channel_stride % pixels == 0 && images.batch_stride % pixels == 0 &&
         starts_run(images, pixels);
}

template <typename Execute>
void plan_layer(QuantizeArgs args, const Execute& execute) {
  const bool in_order = is_channels_last(args.input) && starts_run(args.input, 16);
  args.input = with_rows_joined(args.input);
  with_float_type(args.input.type, [&](auto type) {
    constexpr Element kType = decltype(type)::value;
    const int channels = args.input.channels;
    const int64_t pitch = args.output.column_stride;
    if (starts_run(args.output, 16)) {
      if (in_order && pitch == channels) return execute(QuantizeInOrder<kType, false>{args});
      if (in_order && pitch == 4) return execute(QuantizeInOrder<kType, true>{args});
      if (pitch == 4 && rows_split_into(4, args.input)) {
        if (channels == 3) return execute(QuantizeTiles<kType, 3, 4>{args});
        return execute(QuantizeTiles<kType, 4, 4>{args});
      }
      if (channels == 3) return execute(QuantizeTiles<kType, 3, 1>{args});
      if (channels % 16 == 0 && rows_split_into(4, args.input)) {
        return execute(QuantizeTiles<kType, 16, 4>{args});
      }
      if (channels % 16 == 0 && args.input.channel_stride > 1) {
        return execute(QuantizeTiles<kType, 16, 1>{args});
      }
      if (channels % 4 == 0) return execute(QuantizeTiles<kType, 4, 1>{args});
    }
    execute(QuantizeTiles<kType, 1, 1>{args});
  });
}

template <typename Execute>
void plan_layer(DequantizeArgs args, const Execute& execute) {
  args.output = with_rows_joined(args.output);
  with_float_type(args.output.type, [&](auto type) {
    constexpr Element kType = decltype(type)::value;
    if (args.input.channels % 16 != 0 || !splits_into(16, args.input))
      return execute(DequantizeTiles<kType, 1, 1>{args});
    if (rows_split_into(4, args.output)) return execute(DequantizeTiles<kType, 16, 4>{args});
    execute(DequantizeTiles<kType, 16, 1>{args});
  });
}

template <typename Execute>
void plan_layer(const LayerNormArgs& args, const Execute& execute) {
  with_float_type(args.input.type,
                  [&](auto type) { execute(LayerNorm<decltype(type)::value>{args}); });
}

template <typename Execute>
void plan_layer(const ClearArgs& args, const Execute& execute) {
  execute(Clear{args});
}

template <typename Execute>
void plan_layer(const RestoreNanArgs& args, const Execute& execute) {
  execute(RestoreNan{args});
}

template <typename Execute>
void plan_layer(const JoinArgs& args, const Execute& execute) {
  const auto is_in_words = [&](const Piece& piece) {
    const int end = piece.first + piece.images.channels;
    return splits_into(4, piece.images) && piece.first % 4 == 0 &&
           (end % 4 == 0 || end == args.output.channels);
  };
  if (args.groups == 1 && splits_into(4, args.residual, args.output) &&
      std::all_of(args.pieces, args.pieces + args.count, is_in_words)) {
    return execute(Join<4>(args));
  }
  execute(Join<1>(args));
}

template <bool kSigned, typename Execute>
void plan_max_pool(const MaxPoolArgs& args, const Execute& execute) {
  const Window& window = args.window;
  if (splits_into(16, args.input, args.output) && window.size.y == window.size.x &&
      window.dilation.y == 1 && window.dilation.x == 1) {
    if (window.size.y == 2) return execute(MaxPool<16, kSigned, 2>{args});
    if (window.size.y == 3) return execute(MaxPool<16, kSigned, 3>{args});
  }
  const auto choose = [&](auto run) { execute(MaxPool<decltype(run)::value, kSigned, 0>{args}); };
  with_run(choose, args.input, args.output);
}

template <typename Execute>
void plan_layer(const MaxPoolArgs& args, const Execute& execute) {
  if (args.input.type == Element::kInt8) return plan_max_pool<true>(args, execute);
  plan_max_pool<false>(args, execute);
}

template <typename Execute>
void plan_layer(AveragePoolArgs args, const Execute& execute) {
  if (args.adaptive && args.output.height == 1 && args.output.width == 1) {
    // There are few outputs, so short runs make more threads, each with many loads in flight.
    args.input = with_rows_joined(args.input);
    if (splits_into(4, args.input, args.output)) return execute(AveragePool<4, 32>{args});
    return execute(AveragePool<1, 32>{args});
  }
  const auto choose = [&](auto run) { execute(AveragePool<decltype(run)::value, 2>{args}); };
  with_run(choose, args.input, args.output);
}

template <typename Execute>
void plan_layer(const UpsampleArgs& args, const Execute& execute) {
  const auto choose = [&](auto run) { execute(Gather<decltype(run)::value, Nearest>{{args}}); };
  with_run(choose, args.input, args.output);
}

template <typename Execute>
void plan_layer(const BilinearArgs& args, const Execute& execute) {
  with_run([&](auto run) { execute(Bilinear<decltype(run)::value>{args}); }, args.input,
           args.output);
}

template <typename Execute>
void plan_layer(const RearrangeArgs& args, const Execute& execute) {
  TypedImages phase = args.output;  // Each phase must start a run of the input.
  if (args.input.channels > phase.channels) phase.spare = 0;
  const auto choose = [&](auto run) { execute(Gather<decltype(run)::value, Rearranged>{{args}}); };
  with_run(choose, args.input, phase);
}

template <typename Execute>
void plan(const Layer& layer, const Execute& execute) {
  std::visit([&](const auto& args) { plan_layer(args, execute); }, layer);
}

}  // namespace highway_ext::int8::layers
