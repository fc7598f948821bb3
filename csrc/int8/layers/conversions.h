// Conversions between float tensors and channels-last 8-bit ones.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

// Both tensors are in the same order, so an item is 32 bytes of floats, whatever their channels.
template <Element kType>
struct QuantizeInOrder {
  static constexpr int kSize = size_of(kType);
  static constexpr int kRun = 32 / kSize;

  QuantizeArgs args;
  uint32_t elements = elements_of(args.input);
  uint32_t items = ceil_div(elements, kRun);

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const uint32_t first = item * kRun;
    if (first + kRun <= elements) return convert<kRun>(first);
    HIGHWAY_NO_UNROLL
    for (uint32_t i = first; i < elements; ++i) convert<1>(i);
  }

  template <int kCount>
  HIGHWAY_INLINE void convert(size_t first) const {
    const auto floats = Run<kCount * kSize>::load(args.input.data + first * kSize);
    const Encoder encode(args.scale.at(), args.zero_point, args.output.type);
    Run<kCount> bytes{};
    HIGHWAY_UNROLL
    for (int i = 0; i < kCount; ++i) bytes.set_byte(i, encode(float_at<kType>(floats, i)));
    bytes.store(args.output.data + first);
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
    uint32_t bytes;
  };

  explicit Tiling(const TypedImages& floats)
      : floats_(floats),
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
            ((item * floats_.height + y) * floats_.width + x) * floats_.channels + channel};
  }

 private:
  static int tiles_together(int tiles) { return kChannels > 1 && tiles % 4 == 0 ? 4 : tiles; }

  TypedImages floats_;
  Divisor across_, columns_, rows_, channel_sets_;
};

// A tile has 16 channels, one, or all that there are.
template <Element kType, int kChannels, int kPixels>
struct QuantizeTiles {
  static constexpr int kSize = size_of(kType);
  // A tile of whole pixels is one run of the output.
  static constexpr int kRun = kChannels == 16 ? 16 : kChannels * kPixels;

  QuantizeArgs args;
  Tiling<kChannels, kPixels> tiles{args.input};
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
    HIGHWAY_UNROLL
    for (int run = 0; run < kChannels * kPixels / kRun; ++run) {
      Run<kRun> bytes{};
      HIGHWAY_UNROLL
      for (int i = 0; i < kRun; ++i) {
        bytes.set_byte(i, encode(float_at<kType>(planes[i % kChannels], run + i / kChannels)));
      }
      bytes.store(args.output.data + (tile.bytes + run * args.output.channels));
    }
  }
};

template <Element kType, int kChannels, int kPixels>
struct DequantizeTiles {
  DequantizeArgs args;
  Decoder decode{args.input.type, args.rescaling.constants.input_zero_point};
  Tiling<kChannels, kPixels> tiles{args.output};
  uint32_t items = tiles.count();

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const auto tile = tiles[item];
    Run<kChannels> pixels[kPixels];
    HIGHWAY_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      pixels[i] = Run<kChannels>::load(args.input.data + (tile.bytes + i * args.input.channels));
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

}  // namespace highway_ext::int8::layers
