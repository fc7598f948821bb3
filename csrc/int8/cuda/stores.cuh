// Stores fragments that the packed epilogue cannot, and picks among the epilogues.
//
// The *wide* epilogue finishes a whole fragment at a time, for int32, floats, curves and any
// layout. Its choices are branches that a warp takes alike, each around the work for 32 values.
// What is rare it leaves to the general one.
#pragma once

#include "int8/cuda/fragments.cuh"
#include "int8/cuda/general_epilogue.cuh"

namespace highway_ext::int8::cuda {

// Adds the sums of run number `run`, which is among the kRuns from kFirst on. Runs are numbered
// along a lane's channels, and then by half and by fragment. Registers cannot be indexed at run
// time, so this is a binary search.
template <int kFirst, int kRuns, int kRun>
__device__ __forceinline__ void add_run(const int* sums, int run, int (&totals)[kRun]) {
  if constexpr (kRuns == 1) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int line = (kFirst * kRun + i) / kLaneChannels,
                channel = (kFirst * kRun + i) % kLaneChannels;
      asm volatile("add.s32 %0, %0, %1;"
                   : "+r"(totals[i])
                   : "r"(sums[line / 2 * kFragmentSums + sum_index(line % 2, channel)]));
    }
  } else if (run < kFirst + kRuns / 2) {
    add_run<kFirst, kRuns / 2>(sums, run, totals);
  } else {
    add_run<kFirst + kRuns / 2, kRuns - kRuns / 2>(sums, run, totals);
  }
}

// Returns the place of a run, in the output pixel with this index.
__device__ inline RunPlace place_of(const Problem& problem, int number, int channel, int count) {
  if (!problem.even) {
    return RunPlace::at(problem, Pixel::numbered(number, problem), channel, count);
  }
  const auto address = [&](const TypedImages& images) {
    const int size = size_of(images.type);
    return ptx::mad_wide(images.data + channel * size, number,
                         static_cast<uint32_t>(images.column_stride) * size);
  };
  return {address(problem.output), address(problem.residual), channel, count};
}

// Gives every pixel the same offsets, for the kernels that pad with the input's zero point.
struct PlainOffsets {
  __device__ const uint32_t* of_pixel(int, const LaneChannels& channels) const {
    return channels.entries.first;
  }
  __device__ bool are_tabulated() const { return true; }
  __device__ void correct(int, int, int (&)[kWordChannels]) const {}
};

template <int kLines>
__device__ int pixel_of_line(const int (&pixels)[kLines], int line) {
  int number = pixels[0];
#pragma unroll
  for (int i = 1; i < kLines; ++i) number = line == i ? pixels[i] : number;
  return number;
}

// The general epilogue, for kFragments fragments down by kPanels across. Its loops are not
// unrolled, to keep the code short.
template <int kRun, int kFragments, int kPanels, typename Offsets>
__device__ __forceinline__ void store_runs(const Problem& problem, const Constants& constants,
                                           const int* sums, const int (&pixels)[2 * kFragments],
                                           const LaneChannels& channels, const Offsets& offsets) {
  constexpr int kRuns = kLaneChannels / kRun;
#pragma unroll 1
  for (int line = 0; line < 2 * kFragments; ++line) {
    const int number = pixel_of_line(pixels, line);
    if (number == kNoPixel) continue;
    const Entries own{offsets.of_pixel(number, channels), 0};
#pragma unroll 1
    for (int run = 0; run < kPanels * kRuns; ++run) {
      const int panel = run / kRuns, within = run % kRuns * kRun;
      // Or else the compiler would load every entry ahead of the loops, and run out of registers.
      const int start = ptx::opaque(panel * kPanel + within);
      const int entry = ptx::opaque(panel * kPanel + within / 4 * kTableStep);
      if (start >= channels.count) break;
      const Entries entries = channels.entries + entry;
      int totals[kRun];
      auto* const words = reinterpret_cast<Vector<int, 4>*>(totals);
#pragma unroll
      for (int word = 0; word < kRun / 4; ++word)
        words[word] = (own + entry).word<int>(kOffsets, word);
      if (problem.window_sums) {
        const uint32_t window_sum = problem.window_sums[number];
#pragma unroll
        for (int word = 0; word < kRun / 4; ++word)
          words[word] = centred(words[word], entries, word, window_sum);
      }
      if constexpr (kRun == kWordChannels) offsets.correct(number, channels.entry + entry, totals);
      const int half = 2 * (line / 2 * kPanels + panel) + line % 2;
      add_run<0, 2 * kFragments * kPanels * kRuns>(sums, half * kRuns + run % kRuns, totals);
      finish_run(problem, constants, totals, entries,
                 place_of(problem, number, channels.first + start, channels.count - start));
    }
  }
}

// One fragment in the wide epilogue. Its values are those of the first half, and then the second's.
class WideFragment {
 public:
  // `start` is the panel's first channel, among the lane's.
  __device__ WideFragment(const Problem& problem, const Constants& constants,
                          const LaneChannels& channels, int start, int first_pixel,
                          int second_pixel)
      : problem_(problem),
        constants_(constants),
        entries_(channels.entries + start),
        numbers_{first_pixel, second_pixel},
        channel_(channels.first + start),
        count_(channels.count - start) {}

  // `offsets_of(pixel)` gives the Entries that hold a pixel's offsets.
  template <typename OffsetsOf>
  __device__ __forceinline__ void load_offsets(OffsetsOf offsets_of,
                                               int (&totals)[kFragmentSums]) const {
    auto* const words = reinterpret_cast<Vector<int, 4>*>(totals);
    const Entries own[2]{offsets_of(max(numbers_[0], 0)), offsets_of(max(numbers_[1], 0))};
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = own[i / 4].template word<int>(kOffsets, i % 4);
  }

  // `width` counts the channels from the panel's first to the end of the merged group.
  __device__ __forceinline__ void finish(const int (&totals)[kFragmentSums], int width) {
    scale_sums(
        problem_.output.type, values_, [&](int i) { return totals[i]; },
        [&](int i) { return entries_.word<float>(kMultipliers, i / 4 % 4)[i % 4]; });
    const int halves = width <= kPanel / 2 ? 1 : 2;
    if (halves == 1) share_second_half();
    const RunPlace places[2]{place(0), place(1)};
    const Element residual_type = problem_.residual.type;
    const bool adds_bytes = problem_.residual.data && is_byte(residual_type);
    Vector<uint8_t, kLaneChannels> bytes[2];
    if (adds_bytes) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        bytes[half] = load_run<uint8_t, kLaneChannels>(problem_, places[half]);
    }
    const auto add = [&] {
      if (!adds_bytes) return add_floats<kLaneChannels>(problem_, constants_, places, values_);
      add_bytes(values_, bytes[0], residual_type, constants_);
      if (halves == 2) add_bytes(values_ + kLaneChannels, bytes[1], residual_type, constants_);
    };
    add_and_curve(problem_, constants_, add, [&] {
      const auto entry = [&](Table table, int word) { return entries_.word<float>(table, word); };
      apply_curve<kLaneChannels, 2>(constants_, values_, entry, halves);
    });
    round_values(problem_.output.type, constants_, values_, [&](auto integer, const auto& words) {
      const auto* runs = reinterpret_cast<const Vector<uint32_t, 4 * sizeof(integer)>*>(&words);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (sizeof(integer) > 1 && problem_.stores_runs) {
          store_in_sectors<decltype(integer)>(places[half], runs[half]);
        } else {
          store_run<decltype(integer)>(problem_, places[half], runs[half]);
        }
      }
    });
  }

 private:
  __device__ RunPlace place(int half) const {
    return place_of(problem_, max(numbers_[half], 0), channel_,
                    numbers_[half] == kNoPixel ? -kPanel : count_);
  }

  // A lane's own store would fill half a sector, which costs L2 as much as a whole one. So two
  // lanes swap vectors, and store first the even lane's sector and then the odd one's.
  template <typename T, int kWords>
  __device__ __forceinline__ static void store_in_sectors(const RunPlace& place,
                                                          const Vector<uint32_t, kWords>& words) {
    constexpr int kPiece = kVectorBytes / sizeof(T);
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int sector = 0; sector < kWords / 8; ++sector) {
      Vector128 evens, odds;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t low = words[8 * sector + i], high = words[8 * sector + 4 + i];
        const uint32_t theirs = __shfl_xor_sync(~0u, odd ? low : high, 1);
        evens[i] = odd ? theirs : low, odds[i] = odd ? high : theirs;
      }
      const int first = 2 * sector * kPiece + (odd ? kPiece - kLaneChannels : 0);
      T* const target = reinterpret_cast<T*>(place.output) + first;
      ptx::st_global_if(first < place.count, *reinterpret_cast<Vector128*>(target), evens);
      ptx::st_global_if(first + kLaneChannels < place.count,
                        *reinterpret_cast<Vector128*>(target + kLaneChannels), odds);
    }
  }

  // In a narrow panel, the last two lanes of a quad have no channels. They take over the second
  // half of the first two.
  __device__ __forceinline__ void share_second_half() {
    const bool takes = place_in_quad() >= 2;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const float theirs = __shfl_xor_sync(~0u, values_[kLaneChannels + i], 2);
      values_[i] = takes ? theirs : values_[i];
    }
    if (takes) {
      entries_ = entries_ + -8;
      numbers_[0] = numbers_[1];
      channel_ -= kPanel / 2, count_ += kPanel / 2;
    }
    numbers_[1] = kNoPixel;
  }

  const Problem& problem_;
  const Constants& constants_;
  Entries entries_;
  int numbers_[2];
  int channel_, count_;
  float values_[kFragmentSums];
};

template <int kFragments, int kPanels, typename Offsets>
__device__ __forceinline__ void store_widely(const Problem& problem, const Constants& constants,
                                             const int* sums, const int (&pixels)[2 * kFragments],
                                             const LaneChannels& channels, const Offsets& offsets) {
  // Unrolled, each fragment's values can take the registers of its sums.
  constexpr int kUnroll = kFragments * kPanels <= 2 ? 2 : 1;
#pragma unroll kUnroll
  for (int number = 0; number < kFragments * kPanels; ++number) {
    // Or else the compiler would load every entry ahead of the loop, and run out of registers.
    const int start = ptx::opaque(number % kPanels * kPanel), line = number / kPanels * 2;
    WideFragment fragment(problem, constants, channels, start, pixel_of_line(pixels, line),
                          pixel_of_line(pixels, line + 1));
    const int width = channels.width - number % kPanels * kPanel;
    if (width <= 0) continue;
    int totals[kFragmentSums];
    fragment.load_offsets(
        [&](int pixel) {
          return Entries{offsets.of_pixel(pixel, channels) + start, 0};
        },
        totals);
    add_run<0, kFragments * kPanels>(sums, number, totals);
    fragment.finish(totals, width);
  }
}

// Runs the wide or the general epilogue on kFragments fragments down by kPanels across. The whole
// warp must call it. A packed kernel comes here only in the rare cases.
template <bool kPacked, int kFragments, int kPanels, typename Offsets>
__device__ __forceinline__ void store_generally(const Problem& problem, const Constants& constants,
                                                const int* sums,
                                                const int (&pixels)[2 * kFragments],
                                                const LaneChannels& channels,
                                                const Offsets& offsets) {
  if (kPacked || constants.sums_may_wrap || !offsets.are_tabulated() ||
      (problem.residual.data && !problem.loads_runs) ||
      (problem.filter.curved && !problem.scales_plainly)) {
    store_runs<kWordChannels, kFragments, kPanels>(problem, constants, sums, pixels, channels,
                                                   offsets);
  } else if constexpr (!kPacked) {
    problem.scales_plainly
        ? store_widely<kFragments, kPanels>(problem, constants, sums, pixels, channels, offsets)
        : store_runs<kLaneChannels, kFragments, kPanels>(problem, constants, sums, pixels, channels,
                                                         offsets);
  }
}

// Returns a lane's bytes of the residual, which must be packed.
template <int kLines>
__device__ __forceinline__ Vector<Vector128, kLines> load_residual(const Problem& problem,
                                                                   const int (&pixels)[kLines],
                                                                   const LaneChannels& channels) {
  const LaneVectors residual(problem.residual, pixels, channels);
  Vector<Vector128, kLines> vectors{};
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    if (residual.has(line, 0)) vectors[line] = residual.at(line, 0);
  }
  return vectors;
}

// Runs an epilogue on kFragments fragments of one panel. A packed residual may have been `loaded`
// already. With kPacked, the problem must be packed and have no window sums.
template <bool kPacked, int kFragments>
__device__ __forceinline__ void store_fragments(
    const Problem& problem, const Constants& constants,
    const int (&sums)[kFragments * kFragmentSums], const int (&pixels)[2 * kFragments],
    const LaneChannels& channels, const Vector<Vector128, 2 * kFragments>* loaded = nullptr) {
  if (!kPacked || constants.sums_may_wrap) {
    return store_generally<kPacked, kFragments, 1>(problem,
                                                   kPacked ? problem.header().constants : constants,
                                                   sums, pixels, channels, PlainOffsets{});
  }
  const auto store = [&](auto config) {
    using R = decltype(config);
    Vector128 vectors[2 * kFragments]{};
    if constexpr (R::kResidual != Residual::kNone) {
      const auto residual = loaded ? *loaded : load_residual(problem, pixels, channels);
#pragma unroll
      for (int line = 0; line < 2 * kFragments; ++line) vectors[line] = residual[line];
    }
    const auto offsets_of = [&](int, int word) {
      return channels.entries.word<int>(kOffsets, word);
    };
    pack_lines<R>(problem, constants, sums, channels.entries, offsets_of, vectors);
    LaneVectors(problem.output, pixels, channels).store(0, vectors);
  };
  const Rounding rounding = rounding_for(constants);
  if (!problem.residual.data) return dispatch_rounding<Residual::kNone>(rounding, store);
#if __CUDA_ARCH__ >= 750
  // This is the usual case in a residual network, where the input comes from a ReLU.
  if (rounding == Rounding::kSaturateUnsigned &&
      residual_for(problem, constants) == Residual::kPlain) {
    return store(EpilogueConfig<Rounding::kSaturateUnsigned, Residual::kPlain>{});
  }
#endif
  dispatch_rounding<Residual::kAny>(rounding, store);
}

}  // namespace highway_ext::int8::cuda
