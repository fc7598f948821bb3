// The layout of sums in tensor core accumulators, and the code that stores them to the output.
//
// A fragment is a warp's 16 pixels by one panel. Lane 4g + q holds pixels g and g + 8, which are
// its two *halves*. Of each pixel it holds the 16 channels from 16q on. A *line* is one of the
// pixels that a lane holds, numbered across its fragments.
#pragma once

#include "int8/cuda/general_epilogue.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kFragmentPixels = 16;
inline constexpr int kFragmentSums = 32;  // in each lane
inline constexpr int kLaneChannels = 16;
inline constexpr int kNoPixel = -1;

using Vector128 = Vector<uint32_t, 4>;

__device__ inline int lane_pixel() { return threadIdx.x % kWarpSize / 4; }
__device__ inline int place_in_quad() { return threadIdx.x % 4; }

// For the lane's i-th channel, these give the index of its sum, and its row of the panel's weights.
__device__ constexpr int sum_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }
__device__ inline int row_of(int i) { return i / 2 * 8 + place_in_quad() * 2 + i % 2; }

// The channels of a warp's panels, as one lane sees them.
struct LaneChannels {
  int first;  // among the output's
  int count;  // from there to the end of the merged group
  int entry;  // the first's, in the prepared block's tables
  Entries entries;

  // `tables` start at `first_row`.
  __device__ LaneChannels(const Problem& problem, int merged_group, int first_row, Entries tables)
      : entries(tables + place_in_quad() * 4) {
    const Layout& layout = problem.layout;
    first = merged_group * layout.merged_outputs + first_row + place_in_quad() * kLaneChannels;
    count = min((merged_group + 1) * layout.merged_outputs, problem.output.channels) - first;
    entry = merged_group * layout.rows + first_row + place_in_quad() * 4;
  }

  // It reads the prepared block's own tables.
  __device__ LaneChannels(const Problem& problem, int merged_group, int first_row)
      : LaneChannels(problem, merged_group, first_row,
                     {problem.tables() + merged_group * problem.layout.rows + first_row,
                      problem.layout.all_rows()}) {}

  __device__ Entries of_panel(int panel) const { return entries + panel * kPanel; }
};

// The packed epilogue for one panel of kLines / 2 fragments. On entry, `vectors` holds the
// residual, if there is one. `offsets_of(line, word)` gives four offsets.
template <typename R, int kLines, typename OffsetsOf>
__device__ void pack_lines(const Problem& problem, const Constants& constants, const int* sums,
                           const Entries& entries, OffsetsOf offsets_of,
                           Vector128 (&vectors)[kLines]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const auto multipliers = entries.word<float>(kMultipliers, word);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const Vector<int, 4> offsets = offsets_of(line, word);
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int sum = sums[line / 2 * kFragmentSums + sum_index(line % 2, 4 * word + i)];
        values[i] = scale_sum(wrapping_sum(sum, offsets[i]), multipliers[i]);
      }
      if constexpr (R::kResidual != Residual::kNone) {
        add_residuals<R::kResidual>(values, vectors[line][word], problem.residual.type, constants);
      }
      vectors[line][word] = to_bytes<R::kRounding>(values, constants);
    }
  }
}

// Subtracts the weights' zero points times the window's sum.
__device__ inline Vector<int, 4> centred(Vector<int, 4> offsets, const Entries& entries, int word,
                                         uint32_t window_sum) {
  const auto zero_points = entries.word<uint32_t>(kWeightZeroPoints, word);
#pragma unroll
  for (int i = 0; i < 4; ++i) offsets[i] = offsets[i] - zero_points[i] * window_sum;
  return offsets;
}

// A lane's 16-byte vectors in a packed tensor.
template <int kLines>
class LaneVectors {
 public:
  __device__ LaneVectors(const TypedImages& images, const int (&pixels)[kLines],
                         const LaneChannels& channels) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      firsts_[line] = packed_address(images, pixels[line], channels.first);
      counts_[line] = pixels[line] == kNoPixel ? 0 : channels.count;
    }
  }

  __device__ bool has(int line, int panel) const { return panel * kPanel < counts_[line]; }
  __device__ Vector128& at(int line, int panel) const {
    return *reinterpret_cast<Vector128*>(firsts_[line] + panel * kPanel);
  }

  __device__ void store(int panel, const Vector128 (&vectors)[kLines]) const {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      ptx::st_global_if(has(line, panel), at(line, panel), vectors[line]);
    }
  }

 private:
  std::byte* firsts_[kLines];
  int counts_[kLines];
};

// Adds the sums of run number `run`, which is among the kRuns from kFirst on. Runs are numbered
// along a lane's channels, and then by half and by fragment. Registers cannot be indexed at run
// time, so this is a binary search.
template <int kFirst, int kRuns, int kRun>
__device__ __forceinline__ void add_run(const int* sums, int run, int (&totals)[kRun]) {
  if constexpr (kRuns == 1) {
    constexpr int kLine = kFirst * kRun / kLaneChannels, kStart = kFirst * kRun % kLaneChannels;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      asm volatile("add.s32 %0, %0, %1;"
                   : "+r"(totals[i])
                   : "r"(sums[kLine / 2 * kFragmentSums + sum_index(kLine % 2, kStart + i)]));
    }
  } else if (run < kFirst + kRuns / 2) {
    add_run<kFirst, kRuns / 2>(sums, run, totals);
  } else {
    add_run<kFirst + kRuns / 2, kRuns / 2>(sums, run, totals);
  }
}

// Returns the place of a lane's first run, in the output pixel with this index.
__device__ inline RunPlace place_of(const Problem& problem, int number,
                                    const LaneChannels& channels) {
  if (!problem.even) {
    return RunPlace::at(problem, Pixel::numbered(number, problem), channels.first, channels.count);
  }
  const auto address = [&](const TypedImages& images) {
    const int size = size_of(images.type);
    return ptx::mad_wide(images.data + channels.first * size, number,
                         static_cast<uint32_t>(images.column_stride) * size);
  };
  return {address(problem.output), address(problem.residual), channels.first, channels.count};
}

// Gives every pixel the same offsets, for the kernels that pad with the input's zero point.
struct PlainOffsets {
  __device__ const uint32_t* of_pixel(int, const LaneChannels& channels) const {
    return channels.entries.first;
  }
  __device__ bool are_tabulated() const { return true; }
  __device__ void correct(int, int, int (&)[kShortRun]) const {}
};

// The general epilogue for kFragments fragments down by kPanels across. Its loops are not unrolled,
// to keep the code short.
template <int kRun, int kFragments, int kPanels, typename Offsets>
__device__ void store_in_runs(const Problem& problem, const Constants& constants,
                              const int (&sums)[kFragments * kPanels * kFragmentSums],
                              const int (&pixels)[2 * kFragments], const LaneChannels& channels,
                              const Offsets& offsets) {
  constexpr int kRuns = kLaneChannels / kRun, kWords = kRun / 4;
#pragma unroll 1
  for (int line = 0; line < 2 * kFragments; ++line) {
    int number = pixels[0];
#pragma unroll
    for (int i = 1; i < 2 * kFragments; ++i) number = line == i ? pixels[i] : number;
    if (number == kNoPixel) continue;
    const RunPlace first = place_of(problem, number, channels);
    const Entries own{offsets.of_pixel(number, channels), 0};
#pragma unroll 1
    for (int run = 0; run < kPanels * kRuns; ++run) {
      const int panel = run / kRuns, start = run % kRuns * kRun;
      // Or else the compiler would load every entry ahead of the loops, and run out of registers.
      const int entry = ptx::opaque(panel * kPanel + start / 4 * kTableStep);
      const RunPlace place = first.further(problem, ptx::opaque(panel * kPanel + start));
      if (place.count <= 0) break;
      const Entries entries = channels.entries + entry;
      int totals[kRun];
      auto* const words = reinterpret_cast<Vector<int, 4>*>(totals);
#pragma unroll
      for (int word = 0; word < kWords; ++word)
        words[word] = (own + entry).word<int>(kOffsets, word);
      if (problem.window_sums) {
        const uint32_t window_sum = problem.window_sums[number];
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          words[word] = centred(words[word], entries, word, window_sum);
        }
      }
      if constexpr (kRun == kShortRun) offsets.correct(number, channels.entry + entry, totals);
      const int half = 2 * (line / 2 * kPanels + panel) + line % 2;
      add_run<0, 2 * kFragments * kPanels * kRuns>(sums, half * kRuns + run % kRuns, totals);
      finish_run(problem, constants, totals, entries, place);
    }
  }
}

// A packed kernel comes here only in the rare cases.
template <bool kPacked, int kFragments, int kPanels, typename Offsets>
__device__ void store_generally(const Problem& problem, const Constants& constants,
                                const int (&sums)[kFragments * kPanels * kFragmentSums],
                                const int (&pixels)[2 * kFragments], const LaneChannels& channels,
                                const Offsets& offsets) {
  if (kPacked || constants.sums_may_wrap || !offsets.are_tabulated() ||
      (problem.residual.data && !problem.loads_runs)) {
    return store_in_runs<kShortRun, kFragments, kPanels>(problem, constants, sums, pixels, channels,
                                                         offsets);
  }
  store_in_runs<kLaneChannels, kFragments, kPanels>(problem, constants, sums, pixels, channels,
                                                    offsets);
}

// Runs either epilogue on kFragments fragments of one panel. The residual is read from global
// memory. With kPacked, the problem must be packed and have no window sums.
template <bool kPacked, int kFragments>
__device__ void store_fragments(const Problem& problem, const Constants& constants,
                                const int (&sums)[kFragments * kFragmentSums],
                                const int (&pixels)[2 * kFragments], const LaneChannels& channels) {
  if (!kPacked || constants.sums_may_wrap) {
    return store_generally<kPacked, kFragments, 1>(problem, constants, sums, pixels, channels,
                                                   PlainOffsets{});
  }
  const auto store = [&](auto config) {
    using R = decltype(config);
    Vector128 vectors[2 * kFragments]{};
    if constexpr (R::kResidual != Residual::kNone) {
      const LaneVectors residual(problem.residual, pixels, channels);
#pragma unroll
      for (int line = 0; line < 2 * kFragments; ++line) {
        if (residual.has(line, 0)) vectors[line] = residual.at(line, 0);
      }
    }
    const auto offsets_of = [&](int, int word) {
      return channels.entries.word<int>(kOffsets, word);
    };
    pack_lines<R>(problem, constants, sums, channels.entries, offsets_of, vectors);
    LaneVectors(problem.output, pixels, channels).store(0, vectors);
  };
  problem.residual.data ? dispatch_rounding<Residual::kAny>(rounding_for(constants), store)
                        : dispatch_rounding<Residual::kNone>(rounding_for(constants), store);
}

}  // namespace highway_ext::int8::cuda
