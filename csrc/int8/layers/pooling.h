// Max and average pooling. An item is one run of one output pixel's channels. Windows that overlap
// are read again, from the cache.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

// The running maximum of each byte of a run.
template <int kRun, bool kSigned>
class Maxima {
 public:
  HIGHWAY_INLINE Maxima() {
    HIGHWAY_UNROLL
    for (int i = 0; i < Run<kRun>::kWords; ++i) {
      odd_.words[i] = even_.words[i] = sign_bits(kSigned ? Element::kInt8 : Element::kUInt8);
    }
  }

  // Both devices have a maximum of 16-bit values, in which the upper byte decides. So the upper
  // byte of the result is the larger upper byte, whatever the lower bytes hold. That handles the
  // odd bytes, and the even bytes are shifted up to be handled in the same way.
  HIGHWAY_INLINE void include(const Run<kRun>& run) {
    Run<kRun> shifted;
    HIGHWAY_UNROLL
    for (int i = 0; i < Run<kRun>::kWords; ++i) shifted.words[i] = run.words[i] << 8;
    raise_halves(odd_, run);
    raise_halves(even_, shifted);
  }

  HIGHWAY_INLINE Run<kRun> result() const {
    Run<kRun> run;
    HIGHWAY_UNROLL
    for (int i = 0; i < Run<kRun>::kWords; ++i) {
      run.words[i] = (odd_.words[i] & 0xff00ff00) | (even_.words[i] >> 8 & 0x00ff00ff);
    }
    return run;
  }

 private:
  HIGHWAY_INLINE static void raise_halves(Run<kRun>& most, const Run<kRun>& run) {
#ifdef __CUDA_ARCH__
    HIGHWAY_UNROLL
    for (int i = 0; i < Run<kRun>::kWords; ++i) {
      const uint32_t a = most.words[i], b = run.words[i];
      most.words[i] = kSigned ? __vmaxs2(a, b) : __vmaxu2(a, b);
    }
#else
    struct Halves {
      std::conditional_t<kSigned, int16_t, uint16_t> values[2 * Run<kRun>::kWords];
    };
    auto a = bit_cast<Halves>(most);
    const auto b = bit_cast<Halves>(run);
    for (int i = 0; i < 2 * Run<kRun>::kWords; ++i) {
      a.values[i] = a.values[i] > b.values[i] ? a.values[i] : b.values[i];
    }
    most = bit_cast<Run<kRun> >(a);
#endif
  }

  Run<kRun> odd_, even_;
};

// kSize is the side of a square window with no dilation, or 0 for any window.
template <int kRun, bool kSigned, int kSize>
struct MaxPool {
  MaxPoolArgs args;
  Grid<kRun> grid{args.input, args.output};
  uint32_t items = runs_of(args.output, kRun);

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const Window& window = args.window;
    const auto place = grid.place_of(item);
    const int top = place.y * window.stride.y - window.padding.y;
    const int left = place.x * window.stride.x - window.padding.x;
    Maxima<kRun, kSigned> maxima;
    if constexpr (kSize > 0) {
      // A tap in the padding is clamped to the edge, which is in the window too, to avoid a branch.
      HIGHWAY_UNROLL
      for (int tap = 0; tap < kSize * kSize; ++tap) {
        const int y = smaller(larger(top + tap / kSize, 0), grid.height - 1);
        const int x = smaller(larger(left + tap % kSize, 0), grid.width - 1);
        maxima.include(Run<kRun>::load(args.input.data + grid.offset_of(place, y, x)));
      }
    } else {
      const int bottom = smaller(top + window.size.y * window.dilation.y, grid.height);
      const int right = smaller(left + window.size.x * window.dilation.x, grid.width);
      for (int y = top; y < bottom; y += window.dilation.y) {
        for (int x = left; x < right; x += window.dilation.x) {
          if (y < 0 || x < 0) continue;
          maxima.include(Run<kRun>::load(args.input.data + grid.offset_of(place, y, x)));
        }
      }
    }
    maxima.result().store(args.output.data + place.target);
  }
};

// One side of an averaging window.
struct Extent {
  int begin, end;  // within the input
  int counted;     // towards the divisor
};

// kLoads pixels of a row are loaded together.
template <int kRun, int kLoads>
struct AveragePool {
  AveragePoolArgs args;
  Grid<kRun> grid{args.input, args.output};
  Writer writer{args.output, args.rescaling.constants};
  uint32_t items = runs_of(args.output, kRun);

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const auto place = grid.place_of(item);
    const Extent rows = extent(place.y, &Pair::y, grid.height, args.output.height);
    const Extent columns = extent(place.x, &Pair::x, grid.width, args.output.width);
    int sums[kRun] = {};
    for (int y = rows.begin; y < rows.end; ++y) {
      HIGHWAY_NO_UNROLL
      for (int x = columns.begin; x < columns.end; x += kLoads) {
        add_pixels(sums, grid.offset_of(place, y, x), columns.end - x);
      }
    }
    finish(sums, rows, columns, place.target);
  }

  HIGHWAY_INLINE void finish(const int (&sums)[kRun], Extent rows, Extent columns,
                             uint32_t target) const {
    // The sums are of uint8 values, so int8 ones have each gained 128.
    const int origin = args.rescaling.constants.input_zero_point - lowest(args.input.type);
    const int excess = origin * (rows.end - rows.begin) * (columns.end - columns.begin);
    const int divisor = args.divisor > 0 ? args.divisor : rows.counted * columns.counted;
    const float multiplier = args.rescaling.multiplier / static_cast<float>(divisor);
    float values[kRun];
    HIGHWAY_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] = scale_sum(sums[i] - excess, multiplier);
    writer(values, target);
  }

  HIGHWAY_INLINE Extent extent(int position, int Pair::*axis, int inputs, int outputs) const {
    if (args.adaptive) {
      const int begin = position * inputs / outputs;
      const int end = ceil_div((position + 1) * inputs, outputs);
      return {begin, end, end - begin};
    }
    const int padding = args.window.padding.*axis;
    const int start = position * (args.window.stride.*axis) - padding;
    const int stop = smaller(start + args.window.size.*axis, inputs + padding);
    const int begin = larger(start, 0), end = smaller(stop, inputs);
    return {begin, end, args.counts_padding ? stop - start : end - begin};
  }

  HIGHWAY_INLINE void add_pixels(int (&sums)[kRun], uint32_t offset, int left) const {
    const uint32_t signs = sign_bits(args.input.type);
    Run<kRun> pixels[kLoads];
    HIGHWAY_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      HIGHWAY_UNROLL
      for (uint32_t& word : pixels[i].words) word = signs;  // These add nothing.
      if (i < left) pixels[i] = Run<kRun>::load(args.input.data + (offset + i * grid.pitch));
    }
    HIGHWAY_UNROLL
    for (const Run<kRun>& pixel : pixels) {
      HIGHWAY_UNROLL
      for (int i = 0; i < kRun; ++i) sums[i] = add_byte(sums[i], pixel.words[i / 4] ^ signs, i % 4);
    }
  }

  HIGHWAY_INLINE static int add_byte(int sum, uint32_t word, int index) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
    return __dp4a(word, 1u << (index * 8), static_cast<uint32_t>(sum));
#else
    return sum + static_cast<int>(word >> (index * 8) & 0xff);
#endif
  }
};

}  // namespace highway_ext::int8::layers
