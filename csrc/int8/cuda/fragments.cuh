// Sums as tensor cores hold them, and their way to the output.
//
// A fragment is a warp's 16 pixels by one panel. Lane 4g + q has pixels g and g + 8, which are its
// two halves, and of each the 16 channels from 16q on.
#pragma once

#include "int8/cuda/epilogue.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kFragmentPixels = 16;
inline constexpr int kFragmentSums = 32;  // in each lane
inline constexpr int kLaneChannels = 16;
inline constexpr int kGeneralRun = 8;
inline constexpr int kNoPixel = -1;

using Piece = Vector<uint32_t, 4>;

__device__ inline int lane_pixel() { return threadIdx.x % kWarpSize / 4; }
__device__ inline int place_in_quad() { return threadIdx.x % 4; }

// Where a lane keeps the sum, and where a panel keeps the Term, of the lane's i-th channel.
__device__ constexpr int sum_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }
__device__ inline int term_index(int i) { return i / 2 * 8 + place_in_quad() * 2 + i % 2; }

// The channels of a warp's panels, as one lane sees them.
struct LaneChannels {
  int first;  // among the output's
  int count;  // from there to the end of the bundle
  int row;    // `first`, counted with every bundle padded to whole panels
  const Term* terms;

  // `panel_terms` are those from `first_row` on.
  __device__ LaneChannels(const Problem& problem, int bundle, int first_row,
                          const Term* panel_terms)
      : terms(panel_terms + term_index(0)) {
    const Layout& layout = problem.layout;
    const int place = first_row + place_in_quad() * kLaneChannels;
    first = bundle * layout.bundle_outputs + place;
    count = min((bundle + 1) * layout.bundle_outputs, problem.output.channels) - first;
    row = bundle * layout.rows + place;
  }

  __device__ bool exist(int panel) const { return panel * kPanel < count; }
  // Of the lane's channels i and i + 1.
  __device__ Vector<Term, 2> term_pair(int panel, int i) const {
    return *reinterpret_cast<const Vector<Term, 2>*>(terms + panel * kPanel + i * 4);
  }
};

// The packed way for one panel of kLines / 2 fragments. Any residual is in `pieces` to start with.
template <typename R, int kLines>
__device__ void pack_lines(const Problem& problem, const Constants& constants, const int* sums,
                           const LaneChannels& channels, int panel, Piece (&pieces)[kLines]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const Vector<Term, 2> terms[2]{channels.term_pair(panel, 4 * word),
                                   channels.term_pair(panel, 4 * word + 2)};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Term term = terms[i / 2][i % 2];
        const int sum = sums[line / 2 * kFragmentSums + sum_index(line % 2, 4 * word + i)];
        values[i] = scale_sum(wrapping_sum(sum, term.offset), term.multiplier);
      }
      if constexpr (R::kResidual != Residual::kNone) {
        add_residuals<R::kResidual>(values, pieces[line][word], problem.residual.type, constants);
      }
      pieces[line][word] = to_bytes<R::kRounding>(values, constants);
    }
  }
}

// A lane's pieces of a packed tensor.
template <int kLines>
class LanePieces {
 public:
  __device__ LanePieces(const TypedImages& images, const int (&pixels)[kLines],
                        const LaneChannels& channels) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      firsts_[line] = packed_address(images, pixels[line], channels.first);
      counts_[line] = pixels[line] == kNoPixel ? 0 : channels.count;
    }
  }

  __device__ bool has(int line, int panel) const { return panel * kPanel < counts_[line]; }
  __device__ Piece& at(int line, int panel) const {
    return *reinterpret_cast<Piece*>(firsts_[line] + panel * kPanel);
  }

  __device__ void store(int panel, const Piece (&pieces)[kLines]) const {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      ptx::store_if(has(line, panel), at(line, panel), pieces[line]);
    }
  }

 private:
  std::byte* firsts_[kLines];
  int counts_[kLines];
};

// Copies out run number `run` of the kRuns from kFirst on. Registers cannot be indexed, so this is
// a search.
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

// The copy engine pads with 0 where the zero point belongs. This gives those taps' shares back.
template <int kRun>
__device__ void mend_border(const Problem& problem, Pixel pixel, int row, int (&sums)[kRun]) {
  const Filter& filter = problem.filter;
  const int top = pixel.y * filter.stride.y - problem.padding.y;
  const int left = pixel.x * filter.stride.x - problem.padding.x;
  const auto is_inside = [&](unsigned y, unsigned x) {
    return y < problem.input.height && x < problem.input.width;
  };
  if (is_inside(top, left) && is_inside(top + filter.span().y - 1, left + filter.span().x - 1)) {
    return;
  }
  const int* shares =
      reinterpret_cast<const int*>(problem.prepared + problem.layout.shares_at) + row;
#pragma unroll 1
  for (int y = 0; y < filter.size.y; ++y) {
#pragma unroll 1
    for (int x = 0; x < filter.size.x; ++x, shares += problem.layout.all_rows()) {
      if (is_inside(top + y * filter.dilation.y, left + x * filter.dilation.x)) continue;
      const auto share = *reinterpret_cast<const Vector<int, kRun>*>(shares);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] = wrapping_sum(sums[i], share[i]);
    }
  }
}

// The general way for kBands fragments down by kPanels across. The loop is kept, for short code.
template <int kBands, int kPanels>
__device__ void store_generally(const Problem& problem, const Constants& constants,
                                const int (&sums)[kBands * kPanels * kFragmentSums],
                                const int (&pixels)[2 * kBands], const LaneChannels& channels,
                                bool mends_border) {
#pragma unroll 1
  for (int line = 0; line < 2 * kBands; ++line) {
    int number = pixels[0];
#pragma unroll
    for (int i = 1; i < 2 * kBands; ++i) number = line == i ? pixels[i] : number;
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
      pick_run<0, 4 * kBands * kPanels>(sums, 4 * fragment + line % 2 * 2 + run % 2, picked);
      if (mends_border) mend_border(problem, pixel, channels.row + place, picked);
#pragma unroll
      for (int i = 0; i < kGeneralRun; ++i) {
        const Term term = channels.term_pair(panel, start + i / 2 * 2)[i % 2];
        picked[i] = wrapping_sum(picked[i], term.offset);
        multipliers[i] = term.multiplier;
      }
      finish_run(problem, constants, picked, multipliers, pixel, channels.first + place,
                 channels.count - place);
    }
  }
}

// Either way, for kBands fragments of one panel, with the residual read straight from memory.
template <int kBands>
__device__ void store_bands(const Problem& problem, const Constants& constants,
                            const int (&sums)[kBands * kFragmentSums],
                            const int (&pixels)[2 * kBands], const LaneChannels& channels) {
  if (!problem.packs(constants)) {
    return store_generally<kBands, 1>(problem, constants, sums, pixels, channels, false);
  }
  const auto store = [&](auto recipe) {
    using R = decltype(recipe);
    Piece pieces[2 * kBands]{};
    if constexpr (R::kResidual != Residual::kNone) {
      const LanePieces residual(problem.residual, pixels, channels);
#pragma unroll
      for (int line = 0; line < 2 * kBands; ++line) {
        if (residual.has(line, 0)) pieces[line] = residual.at(line, 0);
      }
    }
    pack_lines<R>(problem, constants, sums, channels, 0, pieces);
    LanePieces(problem.output, pixels, channels).store(0, pieces);
  };
  problem.residual.data ? dispatch_rounding<Residual::kAny>(rounding_for(constants), store)
                        : dispatch_rounding<Residual::kNone>(rounding_for(constants), store);
}

}  // namespace highway_ext::int8::cuda
