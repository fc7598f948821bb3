// The layout of sums in tensor core accumulators, and the code that stores them to the output.
//
// A fragment is a warp's 16 pixels by one panel. Lane 4g + q holds pixels g and g + 8, which are
// its two *halves*. Of each pixel it holds the 16 channels from 16q on. A *line* is one of the
// pixels that a lane holds, numbered across its fragments.
#pragma once

#include "int8/cuda/epilogue.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kFragmentPixels = 16;
inline constexpr int kFragmentSums = 32;  // in each lane
inline constexpr int kLaneChannels = 16;
inline constexpr int kGeneralRun = 8;
inline constexpr int kNoPixel = -1;

using Vector128 = Vector<uint32_t, 4>;

__device__ inline int lane_pixel() { return threadIdx.x % kWarpSize / 4; }
__device__ inline int place_in_quad() { return threadIdx.x % 4; }

// For the lane's i-th channel, these give the index of its sum and of its Requant in the panel.
__device__ constexpr int sum_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }
__device__ inline int requant_index(int i) { return i / 2 * 8 + place_in_quad() * 2 + i % 2; }

// The channels of a warp's panels, as one lane sees them.
struct LaneChannels {
  int first;  // among the output's
  int count;  // from there to the end of the merged group
  int row;    // `first`, counted with every merged group padded to whole panels
  const Requant* requants;

  // `panel_requants` are those from `first_row` on.
  __device__ LaneChannels(const Problem& problem, int merged_group, int first_row,
                          const Requant* panel_requants)
      : requants(panel_requants + requant_index(0)) {
    const Layout& layout = problem.layout;
    const int place = first_row + place_in_quad() * kLaneChannels;
    first = merged_group * layout.merged_outputs + place;
    count = min((merged_group + 1) * layout.merged_outputs, problem.output.channels) - first;
    row = merged_group * layout.rows + place;
  }

  __device__ bool exist(int panel) const { return panel * kPanel < count; }
  // Of the lane's channels i and i + 1.
  __device__ Vector<Requant, 2> requant_pair(int panel, int i) const {
    return *reinterpret_cast<const Vector<Requant, 2>*>(requants + panel * kPanel + i * 4);
  }
};

// The packed epilogue for one panel of kLines / 2 fragments. On entry, `vectors` holds the
// residual, if there is one.
template <typename R, int kLines>
__device__ void pack_lines(const Problem& problem, const Constants& constants, const int* sums,
                           const LaneChannels& channels, int panel, Vector128 (&vectors)[kLines]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const Vector<Requant, 2> requants[2]{channels.requant_pair(panel, 4 * word),
                                         channels.requant_pair(panel, 4 * word + 2)};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Requant requant = requants[i / 2][i % 2];
        const int sum = sums[line / 2 * kFragmentSums + sum_index(line % 2, 4 * word + i)];
        values[i] = scale_sum(wrapping_sum(sum, requant.offset), requant.multiplier);
      }
      if constexpr (R::kResidual != Residual::kNone) {
        add_residuals<R::kResidual>(values, vectors[line][word], problem.residual.type, constants);
      }
      vectors[line][word] = to_bytes<R::kRounding>(values, constants);
    }
  }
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

// Copies run number `run`, which is among the kRuns from kFirst on. Registers cannot be indexed at
// run time, so this is a binary search.
template <int kFirst, int kRuns>
__device__ __forceinline__ void pick_run(const int* sums, int run, int (&picked)[kGeneralRun]) {
  if constexpr (kRuns == 1) {
#pragma unroll
    for (int i = 0; i < kGeneralRun; ++i) {
      const int index = sum_index(kFirst / 2 % 2, kFirst % 2 * kGeneralRun + i);
      asm volatile("mov.b32 %0, %1;"
                   : "=r"(picked[i])
                   : "r"(sums[kFirst / 4 * kFragmentSums + index]));
    }
  } else if (run < kFirst + kRuns / 2) {
    pick_run<kFirst, kRuns / 2>(sums, run, picked);
  } else {
    pick_run<kFirst + kRuns / 2, kRuns / 2>(sums, run, picked);
  }
}

// TMA pads with 0 where the input zero point belongs. This adds the correction for each tap that
// fell in the padding.
template <int kRun>
__device__ void correct_border(const Problem& problem, Pixel pixel, int row, int (&sums)[kRun]) {
  const Filter& filter = problem.filter;
  const int top = pixel.y * filter.stride.y - problem.padding.y;
  const int left = pixel.x * filter.stride.x - problem.padding.x;
  const auto is_inside = [&](unsigned y, unsigned x) {
    return y < problem.input.height && x < problem.input.width;
  };
  if (is_inside(top, left) && is_inside(top + filter.span().y - 1, left + filter.span().x - 1)) {
    return;
  }
  const int* corrections =
      reinterpret_cast<const int*>(problem.prepared + problem.layout.corrections_at) + row;
#pragma unroll 1
  for (int y = 0; y < filter.size.y; ++y) {
#pragma unroll 1
    for (int x = 0; x < filter.size.x; ++x, corrections += problem.layout.all_rows()) {
      if (is_inside(top + y * filter.dilation.y, left + x * filter.dilation.x)) continue;
      const auto correction = *reinterpret_cast<const Vector<int, kRun>*>(corrections);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] = wrapping_sum(sums[i], correction[i]);
    }
  }
}

// The general epilogue for kFragments fragments down by kPanels across. Its loops are not unrolled,
// to keep the code short.
template <int kFragments, int kPanels>
__device__ void store_generally(const Problem& problem, const Constants& constants,
                                const int (&sums)[kFragments * kPanels * kFragmentSums],
                                const int (&pixels)[2 * kFragments], const LaneChannels& channels,
                                bool corrects_border) {
#pragma unroll 1
  for (int line = 0; line < 2 * kFragments; ++line) {
    int number = pixels[0];
#pragma unroll
    for (int i = 1; i < 2 * kFragments; ++i) number = line == i ? pixels[i] : number;
    if (number == kNoPixel) continue;
    const Pixel pixel = Pixel::numbered(number, problem);
#pragma unroll 1
    for (int run = 0; run < 2 * kPanels; ++run) {
      const int panel = run / 2, start = run % 2 * kGeneralRun;
      const int place = panel * kPanel + start;
      if (place >= channels.count) break;
      int picked[kGeneralRun];
      float multipliers[kGeneralRun];
      const int fragment = line / 2 * kPanels + panel;
      pick_run<0, 4 * kFragments * kPanels>(sums, 4 * fragment + line % 2 * 2 + run % 2, picked);
      if (corrects_border) correct_border(problem, pixel, channels.row + place, picked);
#pragma unroll
      for (int i = 0; i < kGeneralRun; ++i) {
        const Requant requant = channels.requant_pair(panel, start + i / 2 * 2)[i % 2];
        picked[i] = wrapping_sum(picked[i], requant.offset);
        multipliers[i] = requant.multiplier;
      }
      finish_run(problem, constants, picked, multipliers, pixel, channels.first + place,
                 channels.count - place);
    }
  }
}

// Runs either epilogue on kFragments fragments of one panel. The residual is read from global
// memory.
template <int kFragments>
__device__ void store_fragments(const Problem& problem, const Constants& constants,
                                const int (&sums)[kFragments * kFragmentSums],
                                const int (&pixels)[2 * kFragments], const LaneChannels& channels) {
  if (!problem.packs(constants)) {
    return store_generally<kFragments, 1>(problem, constants, sums, pixels, channels, false);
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
    pack_lines<R>(problem, constants, sums, channels, 0, vectors);
    LaneVectors(problem.output, pixels, channels).store(0, vectors);
  };
  problem.residual.data ? dispatch_rounding<Residual::kAny>(rounding_for(constants), store)
                        : dispatch_rounding<Residual::kNone>(rounding_for(constants), store);
}

}  // namespace highway_ext::int8::cuda
