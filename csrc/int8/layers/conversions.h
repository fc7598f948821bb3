// Conversions between float tensors and channels-last 8-bit ones.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

// Both tensors are in the same order, so an item is some adjacent floats, whatever their channels.
// With kSkips the pixels have three channels, and the output has a spare byte after each.
template <Element kType, bool kSkips>
struct QuantizeInOrder {
  static constexpr int kSize = size_of(kType);
  static constexpr int kRun = kSkips ? 48 / kSize : 32 / kSize;

  QuantizeArgs args;
  uint32_t elements = elements_of(args.input);
  uint32_t items = ceil_div(elements, kRun);

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const uint32_t first = item * kRun;
    bool is_number = true;
    if (first + kRun <= elements) is_number = convert(first);
    if (first + kRun <= elements && (is_number || !args.found)) return;
    // This is the last item, or one that has to find out which images hold NaN.
    HIGHWAY_NO_UNROLL
    for (uint32_t i = first; i < first + kRun && i < elements; ++i) {
      const float value = float_at<kType>(Run<kSize>::load(args.input.data + size_t{i} * kSize), 0);
      Run<1>{{encoder()(value)}}.store(args.output.data + spread(i));
      if (value != value && args.found)
        args.found[i / (elements / args.input.batch)] = std::byte{1};
    }
  }

  HIGHWAY_INLINE static constexpr uint32_t spread(uint32_t index) {
    return kSkips ? index + index / 3 : index;
  }

  HIGHWAY_INLINE Encoder encoder() const {
    return {args.scale.at(), args.zero_point, args.output.type};
  }

  // Returns whether no value is NaN.
  HIGHWAY_INLINE bool convert(uint32_t first) const {
    const auto floats = Run<kRun * kSize>::load(args.input.data + size_t{first} * kSize);
    const Encoder encode = encoder();
    Run<spread(kRun)> bytes{};
    bool is_number = true;
    HIGHWAY_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float value = float_at<kType>(floats, i);
      bytes.set_byte(static_cast<int>(spread(i)), encode(value));
      is_number &= value == value;
    }
    bytes.store(args.output.data + spread(first));
    return is_number;
  }
};

// Cuts a float tensor and its 8-bit counterpart into tiles of kChannels by kPixels of one row,
// which a thread transposes in its registers. Tiles are numbered across a few sets of channels
// first, and then along the row, so that a warp touches whole sectors of both tensors.
template <int kChannels, int kPixels>
class Tiling {
 public:
  struct Tile {
    int64_t floats;  // its first element in each tensor
    uint32_t bytes, image;
  };

  Tiling(const TypedImages& floats, const TypedImages& bytes)
      : floats_(floats),
        pitch_(pitch_of(bytes)),
        across_(tiles_together(floats.channels / kChannels)),
        columns_(floats.width / kPixels),
        rows_(floats.height),
        channel_sets_(floats.channels / kChannels / across_.value()) {}

  uint32_t count() const { return elements_of(floats_) / (kChannels * kPixels); }

  HIGHWAY_INLINE Tile operator[](uint32_t item) const {
    const uint32_t within = across_.split(item);
    const uint32_t x = columns_.split(item) * kPixels;
    const uint32_t y = rows_.split(item);
    const uint32_t channel = (channel_sets_.split(item) * across_.value() + within) * kChannels;
    return {item * floats_.batch_stride + channel * floats_.channel_stride +
                y * floats_.row_stride + x * floats_.column_stride,
            ((item * floats_.height + y) * floats_.width + x) * pitch_ + channel, item};
  }

 private:
  static int tiles_together(int tiles) { return kChannels > 1 && tiles % 4 == 0 ? 4 : tiles; }

  TypedImages floats_;
  uint32_t pitch_;
  Divisor across_, columns_, rows_, channel_sets_;
};

// A tile of several pixels and under five channels has them all, so it is one run of the output.
template <Element kType, int kChannels, int kPixels>
struct QuantizeTiles {
  static constexpr int kSize = size_of(kType);
  static constexpr int kRunPixels = kChannels <= 4 ? kPixels : 1;  // NOLINT(bugprone-branch-clone)
  static constexpr int kPitch = kChannels + static_cast<int>(kChannels == 3);

  QuantizeArgs args;
  Tiling<kChannels, kPixels> tiles{args.input, args.output};
  uint32_t items = tiles.count();

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const auto tile = tiles[item];
    Run<kPixels * kSize> planes[kChannels];
    HIGHWAY_UNROLL
    for (int channel = 0; channel < kChannels; ++channel) {
      const int64_t first = tile.floats + channel * args.input.channel_stride;
      planes[channel] = Run<kPixels * kSize>::load(args.input.data + first * kSize);
    }
    const Encoder encode(args.scale.at(), args.zero_point, args.output.type);
    bool is_number = true;
    HIGHWAY_UNROLL
    for (int first = 0; first < kPixels; first += kRunPixels) {
      Run<kRunPixels * kPitch> bytes{};
      HIGHWAY_UNROLL
      for (int i = 0; i < kRunPixels * kChannels; ++i) {
        const float value = float_at<kType>(planes[i % kChannels], first + i / kChannels);
        bytes.set_byte(i / kChannels * kPitch + i % kChannels, encode(value));
        is_number &= value == value;
      }
      bytes.store(args.output.data + (tile.bytes + first * args.output.column_stride));
    }
    if (!is_number && args.found) args.found[tile.image] = std::byte{1};
  }
};

template <Element kType, int kChannels, int kPixels>
struct DequantizeTiles {
  DequantizeArgs args;
  Decoder decode{args.input.type, args.rescaling.constants.input_zero_point};
  Tiling<kChannels, kPixels> tiles{args.output, args.input};
  uint32_t items = tiles.count();

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const auto tile = tiles[item];
    Run<kChannels> pixels[kPixels];
    HIGHWAY_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      pixels[i] =
          Run<kChannels>::load(args.input.data + (tile.bytes + i * args.input.column_stride));
    }
    HIGHWAY_UNROLL
    for (int channel = 0; channel < kChannels; ++channel) {
      float values[kPixels];
      HIGHWAY_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        values[i] = unfused_product(decode(pixels[i], channel), args.rescaling.multiplier);
      }
      const int64_t first = tile.floats + channel * args.output.channel_stride;
      store_floats<kType>(values, args.output.data + first * size_of(kType));
    }
  }
};

struct Clear {
  ClearArgs args;
  uint32_t items = args.bytes;

  HIGHWAY_INLINE void operator()(uint32_t item) const { args.data[item] = std::byte{0}; }
};

// A row is seldom marked, so few items share it.
struct RestoreNan {
  static constexpr uint32_t kShares = 128;

  RestoreNanArgs args;
  uint32_t items = args.rows * kShares;

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    if (args.found[item / kShares] == std::byte{0}) return;
    const int size = size_of(args.type);
    std::byte* row = args.data + item / kShares * args.row_elements * size;
    for (int64_t i = item % kShares; i < args.row_elements; i += kShares) {
      // These are the bits of torch's NaN.
      if (size == 4) Run<4>{{0x7fc00000}}.store(row + 4 * i);
      if (size == 2)
        Run<2>{{args.type == Element::kFloat16 ? 0x7e00U : 0x7fc0U}}.store(row + 2 * i);
    }
  }
};

}  // namespace highway_ext::int8::layers
