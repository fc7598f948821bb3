// The two epilogues, which turn a thread's sums for a run of adjacent channels into outputs.
//
// The *packed* epilogue is for 8-bit channels-last tensors. It takes a few instructions for each
// output, with every choice made at compile time. The *general* epilogue takes any type, layout and
// bias.
#pragma once

#include "common/divisor.h"
#include "int8/cuda/integer_ptx.cuh"
#include "int8/cuda/plan.h"

namespace highway_ext::int8::cuda {

// What every convolution kernel is given.
struct Problem : ConvolveArgs {
  Layout layout;
  Divisor width, height;  // the output's
  bool packed;
  bool stores_runs;  // whether the general epilogue may store a run as a vector

  Problem(const ConvolveArgs& args, const Layout& layout, int packed_run, int general_run)
      : ConvolveArgs(args),
        layout(layout),
        width(args.output.width),
        height(args.output.height),
        packed(is_packed(args, layout, packed_run)),
        stores_runs(lies_in_runs(args.output, general_run) &&
                    layout.merged_outputs % general_run == 0) {}

  __device__ bool has_signed_input() const { return input.type == Element::kInt8; }
  __device__ const Header& header() const { return *reinterpret_cast<const Header*>(prepared); }
  __device__ Constants constants() const { return header().constants; }
  __device__ const Requant* requants() const {
    return reinterpret_cast<const Requant*>(prepared + layout.requants_at);
  }
  __device__ const int32_t* biases() const {
    return reinterpret_cast<const int32_t*>(prepared + layout.biases_at);
  }
  __device__ bool packs(const Constants& constants) const {
    return packed && !constants.sums_may_wrap;
  }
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

// The general epilogue

// Calls `use` with each element of a run, less the zero point. Elements past `count` read as 0.
template <int kRun, typename Use>
__device__ void read_run(const TypedImages& images, Pixel pixel, int channel, int count,
                         int zero_point, Use use) {
  const auto read = [&](auto element) {
    const auto* source = reinterpret_cast<const decltype(element)*>(images.data) +
                         images.index(pixel.image, channel, pixel.y, pixel.x);
#pragma unroll
    for (int i = 0; i < kRun; ++i, source += images.channel_stride) {
      use(i, (i < count ? to_acc(*source) : 0) - zero_point);
    }
  };
  switch (images.type) {
    case Element::kInt8:
      return read(int8_t{});
    case Element::kUInt8:
      return read(uint8_t{});
    case Element::kFloat16:
      return read(__half{});
    case Element::kBFloat16:
      return read(__nv_bfloat16{});
    default:
      return read(float{});
  }
}

template <int kRun, typename Value>
__device__ void write_run(const Problem& problem, Pixel pixel, int channel, int count,
                          Value value) {
  using T = decltype(value(0));
  const TypedImages& output = problem.output;
  T* target =
      reinterpret_cast<T*>(output.data) + output.index(pixel.image, channel, pixel.y, pixel.x);
  Vector<T, kRun> run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) run[i] = value(i);
  if (problem.stores_runs) {
    *reinterpret_cast<Vector<T, kRun>*>(target) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i, target += output.channel_stride) {
    if (i < count) *target = run[i];
  }
}

// `sums` already include their offsets. Only the first `count` channels exist, and `count` is >= 1.
template <int kRun>
__device__ void finish_run(const Problem& problem, const Constants& constants, int (&sums)[kRun],
                           const float (&multipliers)[kRun], Pixel pixel, int channel, int count) {
  const auto write = [&](auto value) { write_run<kRun>(problem, pixel, channel, count, value); };
  if (problem.layout.limbs == 2) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (signbit(multipliers[i])) sums[i] = wrapping_sum(~sums[i], 1);
    }
  }
  const auto whole_sum = [&](int i) {
    return unwrapped(sums[i], i < count ? problem.biases()[channel + i] : 0);
  };
  if (problem.output.type == Element::kInt32) {
    if (constants.sums_may_wrap) {
      // An assertion here would serialize wgmma, so `check_sums` makes it afterwards.
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (whole_sum(i) != sums[i]) const_cast<Header&>(problem.header()).overflowed = channel + i;
      }
    }
    return write([&](int i) { return sums[i]; });
  }

  const float gain = problem.gain ? *problem.gain : 1;
  float values[kRun];
  const auto scale = [&](auto sum) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = scale_sum(sum(i), unfused_product(gain, fabsf(multipliers[i])));
    }
  };
  constants.sums_may_wrap ? scale(whole_sum) : scale([&](int i) { return sums[i]; });
  if (problem.shift) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] += i < count ? problem.shift[channel + i] : 0;
  }
  if (problem.residual.data) {
    read_run<kRun>(
        problem.residual, pixel, channel, count, constants.residual_zero_point,
        [&](int i, float centered) { values[i] = add_residual(values[i], centered, constants); });
  }
  switch (problem.output.type) {
    case Element::kFloat16:
      return write([&](int i) { return __float2half_rn(activate(values[i], constants)); });
    case Element::kBFloat16:
      return write([&](int i) { return __float2bfloat16_rn(activate(values[i], constants)); });
    case Element::kFloat32:
      return write([&](int i) { return activate(values[i], constants); });
    default:
      return write([&](int i) { return static_cast<uint8_t>(to_byte(values[i], constants)); });
  }
}

}  // namespace highway_ext::int8::cuda
