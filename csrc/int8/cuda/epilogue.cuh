// What the epilogues share, which turn a thread's sums for a run of adjacent channels into outputs.
//
// The *packed* epilogue is for 8-bit channels-last tensors and no curve. It takes a few
// instructions for each output, with every choice made at compile time. stores.cuh has the others.
#pragma once

#include "common/divisor.h"
#include "int8/cuda/integer_ptx.cuh"
#include "int8/cuda/plan.h"

namespace highway_ext::int8::cuda {

// What every convolution kernel is given. `run` is the channels of a pixel that a thread finishes.
struct Problem : ConvolveArgs {
  Layout layout;
  Divisor width, height;       // the output's
  const int32_t* window_sums;  // for each output pixel, if the layout centres
  bool packed;
  bool stores_runs, loads_runs;  // whether the general epilogue may move a run in pieces
  bool even;  // whether the output and the residual both lie in runs, with evenly spaced pixels
  bool scales_plainly;  // whether a value is the sum, or that times the multiplier, and no more

  Problem(const ConvolveArgs& args, const Layout& layout, int run,
          const int32_t* window_sums = nullptr)
      : ConvolveArgs(args),
        layout(layout),
        width(args.output.width),
        height(args.output.height),
        window_sums(window_sums),
        packed(is_packed(args, layout, run)),
        stores_runs(lies_in_runs(output, layout, piece_of(run, size_of(output.type)))),
        loads_runs(lies_in_runs(residual, layout, piece_of(run, size_of(residual.type)))),
        even(stores_runs && has_even_pixels(output) &&
             (!residual.data || (loads_runs && has_even_pixels(residual)))),
        scales_plainly(!layout.negates && !window_sums && !gain && !shift) {}

  // Returns how many of a run's elements are moved at once.
  HIGHWAY_INLINE static constexpr int piece_of(int run, int element_bytes) {
    return run * element_bytes <= kVectorBytes ? run : kVectorBytes / element_bytes;
  }

  __device__ bool has_signed_input() const { return input.type == Element::kInt8; }
  __device__ const Header& header() const { return *reinterpret_cast<const Header*>(prepared); }
  __device__ Constants constants() const { return header().constants; }
  __device__ const uint32_t* tables() const {
    return reinterpret_cast<const uint32_t*>(prepared + layout.tables_at);
  }
  __device__ const int32_t* biases() const {
    return reinterpret_cast<const int32_t*>(prepared + layout.biases_at);
  }
};

// A thread's entries in the tables, which may be the block's own or a copy. A *word* is four
// adjacent channels.
struct Entries {
  const uint32_t* first;
  int table_step;

  template <typename T>
  __device__ Vector<T, 4> word(Table table, int number) const {
    return *reinterpret_cast<const Vector<T, 4>*>(first + table * table_step + number * kTableStep);
  }
  __device__ Entries operator+(int entries) const { return {first + entries, table_step}; }
};

struct Pixel {
  int image, y, x;

  // Finds a pixel from its index among the output's pixels.
  __device__ static Pixel numbered(int number, const Problem& problem) {
    const auto [row, x] = problem.width.divide(number);
    const auto [image, y] = problem.height.divide(row);
    return {image, y, x};
  }
};

__device__ inline int wrapping_sum(int a, int b) {
  return static_cast<int>(static_cast<uint32_t>(a) + static_cast<uint32_t>(b));
}

__device__ inline uint32_t in_every_byte(int value) { return (value & 255) * 0x01010101u; }

__device__ inline uint32_t low_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

template <typename Function>
__device__ __forceinline__ void dispatch_flag(bool flag, Function function) {
  flag ? function(std::true_type{}) : function(std::false_type{});
}

// The packed epilogue

// Saturation is enough when the zero point is 0 and the activation cuts no more than the type does.
enum class Rounding { kSaturateUnsigned, kSaturateSigned, kClamp };

// kPlain is a uint8 residual with a zero point of 0.
enum class Residual { kNone, kPlain, kAny };

template <Rounding kRoundingOfConfig, Residual kResidualOfConfig>
struct EpilogueConfig {
  static constexpr Rounding kRounding = kRoundingOfConfig;
  static constexpr Residual kResidual = kResidualOfConfig;
};

__device__ inline Rounding rounding_for(const Constants& constants) {
  if (constants.output_zero_point != 0 || constants.high - constants.low != 255) {
    return Rounding::kClamp;
  }
  return constants.low == 0 ? Rounding::kSaturateUnsigned : Rounding::kSaturateSigned;
}

template <Residual kResidual, typename Function>
__device__ __forceinline__ void dispatch_rounding(Rounding rounding, Function function) {
#if __CUDA_ARCH__ >= 750
  if (rounding == Rounding::kSaturateUnsigned) {
    return function(EpilogueConfig<Rounding::kSaturateUnsigned, kResidual>{});
  }
  if (rounding == Rounding::kSaturateSigned) {
    return function(EpilogueConfig<Rounding::kSaturateSigned, kResidual>{});
  }
#endif
  function(EpilogueConfig<Rounding::kClamp, kResidual>{});
}

// Applies to_byte to four values, and packs the results into a word.
template <Rounding kRounding>
__device__ uint32_t to_bytes(const float (&values)[4], const Constants& constants) {
  if constexpr (kRounding == Rounding::kClamp) {
    // Adding this rounds to an integer in the lowest bits. A conversion would be much slower.
    constexpr float kRounder = 3 << 22;
    uint32_t bytes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float clamped = fminf(fmaxf(values[i], constants.low), constants.high);
      bytes[i] = __float_as_uint(clamped + kRounder) + constants.output_zero_point;
    }
    return low_bytes(bytes[0], bytes[1], bytes[2], bytes[3]);
  } else {
    constexpr bool kSigned = kRounding == Rounding::kSaturateSigned;
    return ptx::cvt_pack_sat<kSigned>(values[0], values[1],
                                      ptx::cvt_pack_sat<kSigned>(values[2], values[3], 0));
  }
}

// Applies add_residual to four values. A byte is converted to a float by putting it into the lowest
// bits of 2^23, and then subtracting 2^23.
template <Residual kResidual>
__device__ void add_residuals(float (&values)[4], uint32_t bytes, Element type,
                              const Constants& constants) {
  constexpr uint32_t kTwoToThe23 = 0x4b000000;
  const float multiplier = constants.residual_multiplier;
  if constexpr (kResidual == Residual::kAny) bytes ^= in_every_byte(lowest(type));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float biased = __uint_as_float(__byte_perm(bytes, kTwoToThe23, 0x7440 + i));
    if constexpr (kResidual == Residual::kPlain) {
      // The product with 2^23 is exact, so this rounds as the byte's own product would.
      values[i] += fmaf(biased, multiplier, unfused_product(-0x1p23f, multiplier));
    } else {
      const float zero =
          __uint_as_float(kTwoToThe23 + constants.residual_zero_point - lowest(type));
      values[i] = add_residual(values[i], biased - zero, constants);
    }
  }
}

__device__ inline Residual residual_for(const Problem& problem, const Constants& constants) {
  if (!problem.residual.data) return Residual::kNone;
  return problem.residual.type == Element::kUInt8 && constants.residual_zero_point == 0 &&
                 constants.residual_multiplier < 0x1p100f
             ? Residual::kPlain
             : Residual::kAny;
}

// Returns the address of a channel of the pixel with this index, in a packed tensor.
__device__ inline std::byte* packed_address(const TypedImages& images, int pixel, int channel) {
  return ptx::mad_wide(images.data + channel, pixel, static_cast<uint32_t>(images.column_stride));
}

}  // namespace highway_ext::int8::cuda
