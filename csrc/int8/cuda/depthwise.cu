// Depthwise convolution with a square filter of 3, 5 or 7 and a stride of 1 or 2, on any card.
//
// A thread owns four channels of a few adjacent output columns, and walks down a tile of rows with
// its weights in registers. It regroups each input row so that a word holds four taps of one
// channel, ready for dp4a, and adds it to every output row that it belongs to. Lanes run along the
// channels, and share nothing.
#include "common/cuda/launch.cuh"
#include "int8/cuda/general_epilogue.cuh"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 4;  // channels

template <int kSizeOfFilter, int kStrideOfFilter, bool kCentresWeights>
struct Config {
  static constexpr bool kCentres = kCentresWeights;
  static constexpr int kSize = kSizeOfFilter, kStride = kStrideOfFilter;
  static constexpr int kColumns = kSize == 3 && kStride == 1 ? 4 : 2;
  static constexpr int kPixels = (kColumns - 1) * kStride + kSize;  // that a thread reads of a row
  static constexpr int kWords = ceil_div(kSize, 4);                 // in a row of taps
  static constexpr int kOpenRows = ceil_div(kSize, kStride);        // outputs under way at once
  static constexpr int kBlocksPerMultiprocessor = kSize == 3 ? 4 : kSize == 5 ? 3 : 2;
};

struct Params {
  Problem problem;
  Divisor row_blocks, row_tiles, runs;
  int tile_rows;
  bool is_general;
};

__device__ Entries entries_of(const Problem& problem, int channel) {
  return {problem.tables() + channel, problem.layout.rows};
}

// Packs four taps of one channel into a word, starting at `pixels`. Bytes past kTaps are garbage.
template <int kTaps>
__device__ uint32_t taps_of(const uint32_t* pixels, int channel) {
  if constexpr (kTaps == 1) return pixels[0] >> 8 * channel;
  const uint32_t interleave = channel < 2 ? 0x5140 : 0x7362;
  const uint32_t pair = __byte_perm(pixels[0], pixels[1], interleave);
  if constexpr (kTaps == 3) {
    return __byte_perm(pair, pixels[2], (channel % 2 ? 0x432 : 0x410) + (channel << 8));
  }
  return __byte_perm(pair, __byte_perm(pixels[2], pixels[3], interleave),
                     channel % 2 ? 0x7632 : 0x5410);
}

// The input rows that each new output row needs.
template <typename C>
struct Rows {
  uint32_t pixels[C::kStride][C::kPixels];
};

// Reads input rows. It has no branches, because where two branches meet the compiler copies
// registers, which waits for the loads into them.
template <typename C>
class Reader {
 public:
  __device__ Reader(const Problem& problem, Pixel first, int rows, int channel)
      : input_(problem.input), padding_(&problem.header().padding) {
    y_ = first.y * C::kStride - problem.padding.y;
    end_ = clamp(y_ + (rows - 1) * C::kStride + C::kSize, 0, input_.height);
    const int left = first.x * C::kStride - problem.padding.x;
    row_ = input_.data + input_.index(first.image, 0, y_, left) + channel;
#pragma unroll
    for (int i = 0; i < C::kPixels; ++i) {
      inside_[i] = static_cast<unsigned>(left + i) < input_.width;
    }
    // Neighbouring lanes prefetch different pixels, and so between them the whole row.
    const int own = left + C::kSize / 2 + threadIdx.x % (C::kColumns * C::kStride);
    ahead_ = kRowsAhead * input_.row_stride +
             (clamp(own, 0, input_.width - 1) - left) * input_.column_stride;
  }

  __device__ Rows<C> blank() const {
    Rows<C> rows;
#pragma unroll
    for (int i = 0; i < C::kStride * C::kPixels; ++i) {
      rows.pixels[i / C::kPixels][i % C::kPixels] = *padding_;
    }
    return rows;
  }

  // `rows` started as padding, so its columns outside the input need no writing. A row outside the
  // input is read from the header's padding word.
  __device__ void read_next(Rows<C>& rows) {
#pragma unroll
    for (int row = 0; row < C::kStride; ++row, ++y_, row_ += input_.row_stride) {
      const bool exists = static_cast<unsigned>(y_) < end_;
      const auto* first = exists ? row_ : reinterpret_cast<const std::byte*>(padding_);
      const uint32_t stride = exists ? static_cast<uint32_t>(input_.column_stride) : 0;
#pragma unroll
      for (int i = 0; i < C::kPixels; ++i) {
        ptx::ld_global_if(inside_[i], rows.pixels[row][i], first + i * stride);
      }
      if (static_cast<unsigned>(y_ + kRowsAhead) < end_) ptx::prefetch_l2(row_ + ahead_);
    }
  }

 private:
  static constexpr int kRowsAhead = 4;

  const TypedImages& input_;
  const uint32_t* padding_;
  int y_;
  unsigned end_;
  int64_t ahead_;
  const std::byte* row_;
  bool inside_[C::kPixels];
};

template <typename C>
class Window {
 public:
  int sums[C::kOpenRows][C::kColumns][kRun]{};  // the last row is the finished one
  Vector<float, kRun> multipliers;

  __device__ Window(const Problem& problem, int channel)
      : flip_(problem.has_signed_input() ? 0 : in_every_byte(128)) {
    const auto* weights =
        reinterpret_cast<const uint32_t*>(problem.prepared + problem.layout.weights_at);
#pragma unroll
    for (int step = 0; step < C::kSize * C::kWords; ++step) {
      weights_[step / C::kWords][step % C::kWords] =
          *reinterpret_cast<const Vector<uint32_t, kRun>*>(weights + step * problem.layout.rows +
                                                           channel);
    }
    if constexpr (C::kCentres)
      zero_points_ = entries_of(problem, channel).word<int>(kWeightZeroPoints, 0);
    offsets_ = entries_of(problem, channel).word<int>(kOffsets, 0);
    multipliers = entries_of(problem, channel).word<float>(kMultipliers, 0);
  }

  // Each unfinished output row moves up one place and adds its taps of `rows`. A new row starts.
  __device__ void advance(Rows<C> rows) {
#pragma unroll
    for (auto& row : rows.pixels) {
#pragma unroll
      for (uint32_t& pixel : row) pixel ^= flip_;
    }
#pragma unroll
    for (int column = 0; column < C::kColumns; ++column) {
#pragma unroll
      for (int c = 0; c < kRun; ++c) {
#pragma unroll
        for (int open = C::kOpenRows - 1; open >= 0; --open) {
          int sum = open == 0 ? offsets_[c] : sums[open - 1][column][c];
#pragma unroll
          for (int row = 0; row < C::kStride && open * C::kStride + row < C::kSize; ++row) {
            const uint32_t* pixels = rows.pixels[row] + column * C::kStride;
            const auto dot = [&](uint32_t first, uint32_t second, int start) {
              start = ptx::dp4a<true>(taps_of<std::min(C::kSize, 4)>(pixels, c), first, start);
              if constexpr (C::kWords == 1) return start;
              return ptx::dp4a<true>(taps_of<std::max(C::kSize - 4, 1)>(pixels + 4, c), second,
                                     start);
            };
            const auto& weights = weights_[open * C::kStride + row];
            sum = dot(weights[0][c], weights[C::kWords - 1][c], sum);
            if constexpr (C::kCentres) {
              constexpr uint32_t kOnes = 0x01010101,
                                 kLastOnes = kOnes >> 8 * (4 * C::kWords - C::kSize);
              const uint32_t taps = dot(C::kWords == 1 ? kLastOnes : kOnes, kLastOnes, 0);
              sum = static_cast<int>(sum - zero_points_[c] * taps);
            }
          }
          sums[open][column][c] = sum;
        }
      }
    }
  }

 private:
  uint32_t flip_;
  Vector<uint32_t, kRun> weights_[C::kSize][C::kWords];
  Vector<int, kRun> offsets_, zero_points_;
};

// Calls `store(y)` as each of `count` output rows is finished. Loads run two rows ahead.
template <typename C, typename Store>
__device__ __forceinline__ void walk(Reader<C>& reader, Window<C>& window, int count, Store store) {
  Rows<C> even = reader.blank(), odd = even;
  reader.read_next(even);
  reader.read_next(odd);
  const auto take = [&](Rows<C>& rows, int y) {
    window.advance(rows);
    reader.read_next(rows);
    if (static_cast<unsigned>(y) < count) store(y);
  };
#pragma unroll 1
  for (int y = 1 - C::kOpenRows; y < count; y += 2) {
    take(even, y);
    take(odd, y + 1);
  }
}

__device__ __noinline__ void finish_generally(const Problem& problem, int4 sums, Pixel pixel,
                                              int channel) {
  int run[]{sums.x, sums.y, sums.z, sums.w};
  finish_run(problem, problem.constants(), run, entries_of(problem, channel),
             RunPlace::at(problem, pixel, channel, problem.output.channels - channel));
}

// Finishes a row of a thread's outputs at once, which may be int32, floats or have a curve. `row`
// is the first one's address.
template <typename C>
__device__ __forceinline__ void finish_row(const Problem& problem, const Constants& constants,
                                           const Window<C>& window, int channel, std::byte* row,
                                           int columns) {
  float values[C::kColumns * kRun];
  scale_sums(
      problem.output.type, values,
      [&](int i) { return window.sums[C::kOpenRows - 1][i / kRun][i % kRun]; },
      [&](int i) { return window.multipliers[i % kRun]; });
  if (problem.filter.curved) {
    apply_curve<C::kColumns * kRun>(constants, values, [&](Table table, int) {
      return entries_of(problem, channel).word<float>(table, 0);
    });
  }
  round_values(problem.output.type, constants, values, [&](auto integer, const auto& words) {
    using Words = Vector<uint32_t, sizeof(integer)>;
#pragma unroll
    for (int x = 0; x < C::kColumns; ++x) {
      if (x >= columns) break;
      *reinterpret_cast<Words*>(row + x * sizeof(integer) * problem.output.column_stride) =
          reinterpret_cast<const Words&>(words[x * sizeof(integer)]);
    }
  });
}

// Unless kPacked, it finishes whole rows with `finish_row`. Either falls back on the general
// epilogue.
template <typename C, bool kPacked>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerMultiprocessor)
    depthwise_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  const Problem& problem = params.problem;
  const TypedImages& output = problem.output;
  const auto [image_tile, block] = params.row_blocks.divide(blockIdx.x);
  const auto [image, row_tile] = params.row_tiles.divide(image_tile);
  const auto [group, run] = params.runs.divide(block * kThreads + threadIdx.x);
  const Pixel first{image, row_tile * params.tile_rows, group * C::kColumns};
  const int channel = run * kRun;
  const int rows = min(params.tile_rows, output.height - first.y), columns = output.width - first.x;
  ptx::griddepcontrol_launch_and_wait();
  if (columns <= 0) return;

  const Constants constants = problem.constants();
  Window<C> window(problem, channel);
  Reader<C> reader(problem, first, rows, channel);
  const auto& finished = window.sums[C::kOpenRows - 1];
  const auto& multipliers = window.multipliers;
  if (params.is_general || constants.sums_may_wrap) {
    return walk(reader, window, rows, [&](int y) {
#pragma unroll
      for (int x = 0; x < C::kColumns; ++x) {
        if (x >= columns) break;
        finish_generally(problem, {finished[x][0], finished[x][1], finished[x][2], finished[x][3]},
                         {first.image, first.y + y, first.x + x}, channel);
      }
    });
  }
  const int size = kPacked ? 1 : size_of(output.type);
  std::byte* row = output.data + (output.index(first.image, 0, first.y, first.x) + channel) * size;
  if constexpr (!kPacked) {
    return walk(reader, window, rows, [&](int) {
      finish_row(problem, constants, window, channel, row, columns);
      row += output.row_stride * size;
    });
  }
  dispatch_rounding<Residual::kNone>(rounding_for(constants), [&](auto config) {
    walk(reader, window, rows, [&](int) {
      std::byte* pixel = row;
#pragma unroll
      for (int x = 0; x < C::kColumns; ++x, pixel += output.column_stride) {
        float values[kRun];
#pragma unroll
        for (int c = 0; c < kRun; ++c) values[c] = scale_sum(finished[x][c], multipliers[c]);
        const uint32_t bytes = to_bytes<decltype(config)::kRounding>(values, constants);
        if (x < columns) *reinterpret_cast<uint32_t*>(pixel) = bytes;
      }
      row += output.row_stride;
    });
  });
}

template <typename C>
void launch(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  const TypedImages& output = args.output;
  const int runs = ceil_div(output.channels, kRun);
  const int row_blocks = ceil_div(ceil_div(output.width, C::kColumns) * runs, kThreads);
  // A tile first reads rows that finish no output, so take the tallest that keeps the card busy.
  const int64_t resident = context.device.multiprocessors * C::kBlocksPerMultiprocessor;
  const auto cost = [&](int rows) {
    const int64_t blocks = int64_t{output.batch} * ceil_div(output.height, rows) * row_blocks;
    return ceil_div(blocks, static_cast<int>(resident)) * (rows + C::kOpenRows + 2);
  };
  int rows = 1;
  for (int taller = 2; taller <= std::min(output.height, 64); ++taller) {
    if (cost(taller) < cost(rows)) rows = taller;
  }
  const int row_tiles = ceil_div(output.height, rows);
  const Problem problem(args, layout, kRun);
  const bool is_general = !problem.stores_runs || args.residual.data || args.gain || args.shift;
  Launch(output.batch * row_tiles * row_blocks, kThreads, context.stream)
      .with_dependent_launch()
      .run(problem.packed ? depthwise_kernel<C, true> : depthwise_kernel<C, false>,
           Params{problem, Divisor(row_blocks), Divisor(row_tiles), Divisor(runs), rows,
                  is_general});
}

template <int kSize, int kStride>
void launch_stride(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  layout.centres() ? launch<Config<kSize, kStride, true>>(args, layout, context)
                   : launch<Config<kSize, kStride, false>>(args, layout, context);
}

template <int kSize>
void launch_size(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  args.filter.stride.x == 1 ? launch_stride<kSize, 1>(args, layout, context)
                            : launch_stride<kSize, 2>(args, layout, context);
}

}  // namespace

void convolve_depthwise(const ConvolveArgs& args, const Layout& layout, const Context& context) {
  if (args.filter.size.x == 3) return launch_size<3>(args, layout, context);
  if (args.filter.size.x == 5) return launch_size<5>(args, layout, context);
  launch_size<7>(args, layout, context);
}

}  // namespace highway_ext::int8::cuda
