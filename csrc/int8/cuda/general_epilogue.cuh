// The general epilogue, which finishes one run of a pixel's channels at a time, and the parts of it
// that stores.cuh and depthwise.cu use too.
//
// With runs of one word it takes anything. Longer runs are quicker, but leave no registers for a
// huge bias or for a residual that does not lie in runs, and have no code for a curve.
#pragma once

#include "int8/cuda/epilogue.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kWordChannels = 4;

// Where a run lies in the output and in the residual.
struct RunPlace {
  std::byte *output, *residual;
  int channel;  // its first
  int count;    // The channels from there on that exist. It may be past the run.

  __device__ static std::byte* address(const TypedImages& images, int size, Pixel pixel,
                                       int channel) {
    return images.data + images.index(pixel.image, channel, pixel.y, pixel.x) * size;
  }

  __device__ static RunPlace at(const Problem& problem, Pixel pixel, int channel, int count) {
    return {address(problem.output, size_of(problem.output.type), pixel, channel),
            address(problem.residual, size_of(problem.residual.type), pixel, channel), channel,
            count};
  }
};

template <typename T, int kRun>
__device__ Vector<T, kRun> load_run(const Problem& problem, const RunPlace& place) {
  constexpr int kPiece = Problem::piece_of(kRun, sizeof(T));
  using Words = Vector<uint32_t, kPiece * sizeof(T) / 4>;
  const auto* source = reinterpret_cast<const T*>(place.residual);
  __builtin_assume(__isGlobal(source));
  if (kRun > kWordChannels || problem.loads_runs) {
    Words pieces[kRun / kPiece]{};
#pragma unroll
    for (int i = 0; i < kRun; i += kPiece) {
      if (i < place.count) pieces[i / kPiece] = *reinterpret_cast<const Words*>(source + i);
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
      if (i < place.count)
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
__device__ void add_bytes(float* values, const Vector<uint8_t, kRun>& run, Element type,
                          const Constants& constants) {
#pragma unroll
  for (int i = 0; i < kRun; i += 4) {
    add_residuals<Residual::kAny>(reinterpret_cast<float(&)[4]>(values[i]),
                                  reinterpret_cast<const uint32_t&>(run[i]), type, constants);
  }
}

// Adds a float residual to kRuns runs of values.
template <int kRun, int kRuns>
__device__ __forceinline__ void add_floats(const Problem& problem, const Constants& constants,
                                           const RunPlace (&places)[kRuns], float* values) {
  const auto add = [&](auto element) {
#pragma unroll
    for (int number = 0; number < kRuns; ++number) {
      const auto run = load_run<decltype(element), kRun>(problem, places[number]);
      float* own = values + number * kRun;
#pragma unroll
      for (int i = 0; i < kRun; ++i) own[i] = add_residual(own[i], to_acc(run[i]), constants);
    }
  };
  const Element type = problem.residual.type;
  type == Element::kFloat16    ? add(__half{})
  : type == Element::kBFloat16 ? add(__nv_bfloat16{})
                               : add(float{});
}

// Applies the curve to `runs` of the kRuns runs. `entry(table, word)` gives the entries for four of
// a run's values.
template <int kRun, int kRuns = 1, typename Entry>
__device__ __forceinline__ void apply_curve(const Constants& constants, float* values, Entry entry,
                                            int runs = 1) {
  const auto for_each = [&](Table table, auto function) {
#pragma unroll
    for (int i = 0; i < kRuns * kRun; i += 4) {
      if (i % kRun == 0 && i > 0 && i == runs * kRun) break;
      const Vector<float, 4> own = entry(table, i % kRun / 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = function(values[i + j], own[j]);
    }
  };
  with_curve(constants.curve, [&](auto curve) { for_each(kSlopes, curve); });
  for_each(kGains,
           [&](float value, float gain) { return to_output_units(value, gain, constants); });
}

// Turns sums into values. An int32 output's values are the bits of its sums, which nothing changes
// on their way to memory, since it has no residual and no activation.
template <int kCount, typename SumAt, typename MultiplierAt>
__device__ __forceinline__ void scale_sums(Element type, float (&values)[kCount], SumAt sum_at,
                                           MultiplierAt multiplier_at) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = __int_as_float(sum_at(i));
  if (type == Element::kInt32) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = scale_sum(sum_at(i), multiplier_at(i));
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
  if (size_of(type) == 4) {
    return store(uint32_t{}, reinterpret_cast<const Vector<uint32_t, kCount>&>(values));
  }
  const auto& floats = reinterpret_cast<const Vector<float, kCount>&>(values);
  store(uint16_t{}, type == Element::kFloat16 ? Packed<__half, kCount>::from(floats).words
                                              : Packed<__nv_bfloat16, kCount>::from(floats).words);
}

// Calls `add()` for any residual and `curve()` for any curve, in their order.
template <typename Add, typename Curve>
__device__ __forceinline__ void add_and_curve(const Problem& problem, const Constants& constants,
                                              Add add, Curve curve) {
  if (problem.residual.data && !constants.residual_last) add();
  if (!problem.filter.curved) return;
  curve();
  if (problem.residual.data && constants.residual_last) add();
}

// `sums` already include their offsets.
template <int kRun>
__device__ __forceinline__ void finish_run(const Problem& problem, const Constants& constants,
                                           int (&sums)[kRun], const Entries& entries,
                                           const RunPlace& place) {
  const bool may_wrap = kRun == kWordChannels && constants.sums_may_wrap;
  const auto for_each = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      const auto multipliers = entries.word<float>(kMultipliers, i / 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) use(i + j, multipliers[j]);
    }
  };
  if (problem.layout.negates) {
    for_each([&](int i, float multiplier) {
      if (signbit(multiplier)) sums[i] = wrapping_sum(~sums[i], 1);
    });
  }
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
  for_each([&](int i, float multiplier) {
    const float factor = unfused_product(gain, fabsf(multiplier));
    values[i] = may_wrap ? scale_sum(whole_sum(i), factor) : scale_sum(sums[i], factor);
  });
  if (problem.shift) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      values[i] += i < place.count ? problem.shift[place.channel + i] : 0;
  }
  const auto add = [&] {
    const Element type = problem.residual.type;
    if (is_float(type)) return add_floats<kRun>(problem, constants, {place}, values);
    add_bytes(values, load_run<uint8_t, kRun>(problem, place), type, constants);
  };
  if constexpr (kRun == kWordChannels) {
    add_and_curve(problem, constants, add, [&] {
      apply_curve<kRun>(constants, values,
                        [&](Table table, int) { return entries.word<float>(table, 0); });
    });
  } else if (problem.residual.data) {
    add();
  }
  round_values(problem.output.type, constants, values, [&](auto integer, const auto& words) {
    store_run<decltype(integer)>(problem, place, words);
  });
}

}  // namespace highway_ext::int8::cuda
