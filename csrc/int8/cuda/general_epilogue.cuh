// The general epilogue. Its choices are branches that a whole warp takes alike, each around the
// work for a whole run. So it costs a few instructions an output more than the packed one.
//
// A run is 16 channels or one word. Long runs are quicker, but leave no registers for the rare
// cases: a huge bias, a residual that does not lie in runs, and borders that have no table.
#pragma once

#include "int8/cuda/epilogue.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kShortRun = 4;

// Where a run lies in the output and in the residual.
struct RunPlace {
  std::byte *output, *residual;
  int channel;  // its first
  int count;    // The channels from there on that exist. It is at least 1, and may be past the run.

  __device__ static std::byte* address(const TypedImages& images, int size, Pixel pixel,
                                       int channel) {
    return images.data + images.index(pixel.image, channel, pixel.y, pixel.x) * size;
  }

  __device__ static RunPlace at(const Problem& problem, Pixel pixel, int channel, int count) {
    return {address(problem.output, size_of(problem.output.type), pixel, channel),
            address(problem.residual, size_of(problem.residual.type), pixel, channel), channel,
            count};
  }

  __device__ RunPlace further(const Problem& problem, int channels) const {
    return {output + channels * problem.output_channel_bytes,
            residual + channels * problem.residual_channel_bytes, channel + channels,
            count - channels};
  }
};

template <typename T, int kRun>
__device__ Vector<T, kRun> load_run(const Problem& problem, const RunPlace& place) {
  constexpr int kPiece = Problem::piece_of(kRun, sizeof(T));
  using Words = Vector<uint32_t, kPiece * sizeof(T) / 4>;
  const auto* source = reinterpret_cast<const T*>(place.residual);
  __builtin_assume(__isGlobal(source));
  if (kRun > kShortRun || problem.loads_runs) {
    Words pieces[kRun / kPiece]{};
#pragma unroll
    for (int i = 0; i < kRun; i += kPiece) {
      if (i == 0 || i < place.count)
        pieces[i / kPiece] = *reinterpret_cast<const Words*>(source + i);
    }
    return reinterpret_cast<const Vector<T, kRun>&>(pieces);
  }
  Vector<T, kRun> run{};
#pragma unroll
  for (int i = 0; i < kRun; ++i, source += problem.residual.channel_stride) {
    if (i < place.count) run[i] = *source;
  }
  return run;
}

// `words` holds the run's elements as they lie in memory. T is an integer of their size.
template <typename T, int kWords>
__device__ void store_run(const Problem& problem, const RunPlace& place,
                          const Vector<uint32_t, kWords>& words) {
  constexpr int kInWord = 4 / sizeof(T), kRun = kWords * kInWord;
  constexpr int kPiece = Problem::piece_of(kRun, sizeof(T));
  using Words = Vector<uint32_t, kPiece / kInWord>;
  auto* target = reinterpret_cast<T*>(place.output);
  __builtin_assume(__isGlobal(target));
  if (problem.stores_runs) {
#pragma unroll
    for (int i = 0; i < kRun; i += kPiece) {
      if (i > 0 && i >= place.count) break;
      *reinterpret_cast<Words*>(target + i) = reinterpret_cast<const Words&>(words[i / kInWord]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i, target += problem.output.channel_stride) {
    if (i < place.count)
      *target = static_cast<T>(words[i / kInWord] >> i % kInWord * 8 * sizeof(T));
  }
}

template <int kRun>
__device__ void add_residual_run(const Problem& problem, const Constants& constants,
                                 const RunPlace& place, float (&values)[kRun]) {
  const auto add_floats = [&](auto element) {
    const auto run = load_run<decltype(element), kRun>(problem, place);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = add_residual(values[i], to_acc(run[i]), constants);
  };
  const Element type = problem.residual.type;
  if (type == Element::kFloat16) return add_floats(__half{});
  if (type == Element::kBFloat16) return add_floats(__nv_bfloat16{});
  if (type == Element::kFloat32) return add_floats(float{});
  const auto run = load_run<uint8_t, kRun>(problem, place);
#pragma unroll
  for (int i = 0; i < kRun; i += 4) {
    add_residuals<Residual::kAny>(reinterpret_cast<float(&)[4]>(values[i]),
                                  reinterpret_cast<const uint32_t&>(run[i]), type, constants);
  }
}

// `entry(table, word)` gives the entries for four of the values.
template <int kCount, typename Entry>
__device__ __forceinline__ void apply_curve(const Constants& constants, float (&values)[kCount],
                                            Entry entry) {
  with_curve(constants.curve, [&](auto curve) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const Vector<float, 4> slopes = entry(kSlopes, i / 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = curve(values[i + j], slopes[j]);
    }
  });
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const Vector<float, 4> gains = entry(kGains, i / 4);
#pragma unroll
    for (int j = 0; j < 4; ++j) values[i + j] = to_output_units(values[i + j], gains[j], constants);
  }
}

// Bounds the values and rounds them to the output's type. Calls `store(integer, words)`, with an
// integer of that type's size.
template <int kCount, typename Store>
__device__ __forceinline__ void round_values(Element type, const Constants& constants,
                                             float (&values)[kCount], Store store) {
  if (is_byte(type)) {
    Vector<uint32_t, kCount / 4> words;
    dispatch_rounding<Residual::kNone>(rounding_for(constants), [&](auto config) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        words[i / 4] = to_bytes<decltype(config)::kRounding>(
            reinterpret_cast<const float(&)[4]>(values[i]), constants);
      }
    });
    return store(uint8_t{}, words);
  }
  if (constants.low == 0) {
#pragma unroll
    for (float& value : values) value = activate(value, constants);
  }
  if (type == Element::kFloat32) {
    return store(uint32_t{}, reinterpret_cast<const Vector<uint32_t, kCount>&>(values));
  }
  const auto& floats = reinterpret_cast<const Vector<float, kCount>&>(values);
  store(uint16_t{}, type == Element::kFloat16 ? Packed<__half, kCount>::from(floats).words
                                              : Packed<__nv_bfloat16, kCount>::from(floats).words);
}

// `sums` already include their offsets.
template <int kRun>
__device__ void finish_run(const Problem& problem, const Constants& constants, int (&sums)[kRun],
                           const Entries& entries, const RunPlace& place) {
  const auto for_each = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      const auto multipliers = entries.word<float>(kMultipliers, i / 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) use(i + j, multipliers[j]);
    }
  };
  if (problem.layout.limbs == 2) {
    for_each([&](int i, float multiplier) {
      if (signbit(multiplier)) sums[i] = wrapping_sum(~sums[i], 1);
    });
  }
  const bool may_wrap = kRun == kShortRun && constants.sums_may_wrap;
  const auto whole_sum = [&](int i) {
    return unwrapped(sums[i], i < place.count ? problem.biases()[place.channel + i] : 0);
  };
  if (problem.output.type == Element::kInt32) {
    if (may_wrap) {
      // An assertion here would serialize wgmma, so `check_sums` makes it afterwards.
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (whole_sum(i) == sums[i]) continue;
        const_cast<Header&>(problem.header()).overflowed = place.channel + i;
      }
    }
    return store_run<uint32_t>(problem, place,
                               reinterpret_cast<const Vector<uint32_t, kRun>&>(sums));
  }

  float values[kRun];
  const float gain = problem.gain ? *problem.gain : 1;
  const auto factor = [&](float multiplier) { return unfused_product(gain, fabsf(multiplier)); };
  if (may_wrap) {
    for_each(
        [&](int i, float multiplier) { values[i] = scale_sum(whole_sum(i), factor(multiplier)); });
  } else if (problem.gain) {
    for_each([&](int i, float multiplier) { values[i] = scale_sum(sums[i], factor(multiplier)); });
  } else {
    for_each([&](int i, float multiplier) { values[i] = scale_sum(sums[i], fabsf(multiplier)); });
  }
  if (problem.shift) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] += i < place.count ? problem.shift[place.channel + i] : 0;
    }
  }
  // As a loop, the residual's code exists once, whichever side of the curve it is on.
  const int residual_turn = !problem.residual.data ? -1 : constants.residual_last;
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    if (turn == residual_turn) add_residual_run(problem, constants, place, values);
    if (turn > 0 || !problem.filter.curved) break;
    apply_curve(constants, values,
                [&](Table table, int word) { return entries.word<float>(table, word); });
  }
  round_values(problem.output.type, constants, values, [&](auto integer, const auto& words) {
    store_run<decltype(integer)>(problem, place, words);
  });
}

}  // namespace highway_ext::int8::cuda
