// Where sizes and addresses are multiples of four, a thread turns a square of four rows by four
// samples in its registers, or the three rows of an RGB image. Otherwise a block moves a tile of
// adjacent rows by adjacent samples through shared memory. Either way, both layouts are read and
// written in whole sectors.
#include "histogram/cuda/planar.cuh"

#include <numeric>

#include "common/cuda/numeric.cuh"
#include "common/divisor.h"
#include "histogram/cuda/block.cuh"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTileElements = 4096, kMostTileRows = 64, kEach = kTileElements / kThreads;
constexpr int64_t kFewestSamples = 32;  // Shorter rows lie in few enough sectors as they are.

struct Tiling {
  Divisor rows;        // of a tile
  Divisor samples;     // likewise
  int pitch;           // of its rows in shared memory
  int tiles_in_group;  // across a group of interleaved rows
  int64_t first_tile;  // counting across the rows of the whole tensor
  int64_t row_tiles;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    histogram_transpose(const HIGHWAY_GRID_CONSTANT Samples interleaved, T* planar, Tiling tiling,
                        bool to_planar) {
  __shared__ T tile[kTileElements + kMostTileRows * kWarpSize / 2];
  const View& view = interleaved.values;
  const uint32_t group = view.rows.sizes[0], row_tiles = tiling.row_tiles;
  const uint32_t index = tiling.first_tile + blockIdx.x % row_tiles;
  const int in_group = index % tiling.tiles_in_group * tiling.rows.value();
  const int64_t first_row = int64_t{index / tiling.tiles_in_group} * group + in_group;
  const int64_t first_sample = int64_t{blockIdx.x / row_tiles} * tiling.samples.value();
  // A chunk of rows may start and end inside a tile.
  const int64_t own_rows = interleaved.first_row - first_row;
  const int low = max(own_rows, int64_t{0});
  const int high = min(min(own_rows + interleaved.rows, int64_t{group} - in_group),
                       int64_t{tiling.rows.value()});
  const int samples = min(interleaved.count - first_sample, int64_t{tiling.samples.value()});
  T* const across =
      static_cast<T*>(view.data) + view.rows(first_row) + first_sample * view.samples.strides[0];
  T* const along = planar + first_row * interleaved.count + first_sample;

  // Calls visit(i, element in global memory, element in the tile) in the order of one layout.
  const auto each = [&](bool is_planar, auto visit) {
    const Divisor line = is_planar ? tiling.samples : tiling.rows;
    const int64_t stride = is_planar ? interleaved.count : view.samples.strides[0];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const auto [outer, inner] = line.divide(i * kThreads + threadIdx.x);
      const int row = is_planar ? outer : inner, sample = is_planar ? inner : outer;
      if (row < low || row >= high || sample >= samples) continue;
      visit(i, (is_planar ? along : across)[outer * stride + inner],
            tile[row * tiling.pitch + sample]);
    }
  };
  T values[kEach];
  each(!to_planar, [&](int i, const T& global, T&) { values[i] = global; });
  each(!to_planar, [&](int i, const T&, T& shared) { shared = values[i]; });
  __syncthreads();
  each(to_planar, [&](int, T& global, const T& shared) { global = shared; });
}

constexpr int kSide = 4;           // of a square
constexpr int kSquaresAcross = 4;  // in a block
constexpr int kBandRows = 256;

// The compiler may split an assignment into a store for each element, but not these.
template <typename T>
__device__ __forceinline__ void store_whole(Vector<T, kSide>& global,
                                            const Vector<T, kSide>& side) {
  using Word = std::conditional_t<sizeof(side) == sizeof(uint2), uint2, uint4>;
  constexpr int kWords = sizeof(side) / sizeof(Word);
  const auto words = bit_cast<Vector<Word, kWords>>(side);
#pragma unroll
  for (int i = 0; i < kWords; ++i) __stwb(reinterpret_cast<Word*>(&global) + i, words[i]);
}

// A block's x runs across rows, and its y along them. The grid goes through *bands* of rows, each
// from its start to its end, so that both layouts are touched in long runs.
template <typename T, bool kToPlanar>
__global__ void __launch_bounds__(kThreads)
    histogram_transpose_squares(const HIGHWAY_GRID_CONSTANT Samples interleaved, T* planar,
                                Divisor tiles_across, Divisor tiles_along) {
  using Side = Vector<T, kSide>;
  const View& view = interleaved.values;
  const auto [line, in_band] = tiles_across.divide(blockIdx.x);
  const auto [band, along] = tiles_along.divide(line);
  const int64_t own_row =
      ((int64_t{band} * tiles_across.value() + in_band) * blockDim.x + threadIdx.x) * kSide;
  const int64_t sample = (int64_t{along} * blockDim.y + threadIdx.y) * kSide;
  if (own_row >= interleaved.rows || sample >= interleaved.count) return;
  const int64_t row = interleaved.first_row + own_row, pitch = view.samples.strides[0];
  const auto side = [&](bool is_planar, int i) {
    return reinterpret_cast<Side*>(is_planar ? planar + (row + i) * interleaved.count + sample
                                             : static_cast<T*>(view.data) + view.rows(row) +
                                                   (sample + i) * pitch);
  };
  Side loaded[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) loaded[i] = *side(!kToPlanar, i);
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    store_whole(*side(kToPlanar, i), {{loaded[0][i], loaded[1][i], loaded[2][i], loaded[3][i]}});
  }
}

// Three rows that fill their memory, as an RGB image does, are turned four samples at a time.
constexpr int kColours = 3;

template <typename T, bool kToPlanar>
__global__ void __launch_bounds__(kThreads)
    histogram_transpose_colours(const HIGHWAY_GRID_CONSTANT Samples interleaved, T* planar) {
  using Side = Vector<T, kSide>;
  const int64_t row = interleaved.first_row + blockIdx.y * kColours;
  const int64_t sample = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSide;
  if (sample >= interleaved.count) return;
  T* const pixels =
      static_cast<T*>(interleaved.values.data) + interleaved.values.rows(row) + sample * kColours;
  const auto side = [&](bool is_planar, int i) {
    return reinterpret_cast<Side*>(is_planar ? planar + (row + i) * interleaved.count + sample
                                             : pixels + i * kSide);
  };
  Side loaded[kColours], turned[kColours];
#pragma unroll
  for (int i = 0; i < kColours; ++i) loaded[i] = *side(!kToPlanar, i);
#pragma unroll
  for (int i = 0; i < kColours * kSide; ++i) {
    if (kToPlanar) turned[i % kColours][i / kColours] = loaded[i / kSide][i % kSide];
    if (!kToPlanar) turned[i / kSide][i % kSide] = loaded[i % kColours][i / kColours];
  }
#pragma unroll
  for (int i = 0; i < kColours; ++i) store_whole(*side(kToPlanar, i), turned[i]);
}

// Whether each group of rows starts on a side's boundary, and is whole sides long.
bool is_aligned(const Samples& interleaved) {
  const View& view = interleaved.values;
  int64_t offsets =
      interleaved.count | reinterpret_cast<uintptr_t>(view.data) / bytes_in(view.type);
  for (int dim = 1; dim < view.rows.dims; ++dim) offsets |= view.rows.strides[dim];
  return offsets % kSide == 0;
}

bool has_squares(const Samples& interleaved) {
  const int64_t sizes = interleaved.first_row | interleaved.rows | interleaved.interleaved() |
                        interleaved.values.samples.strides[0];
  return sizes % kSide == 0 && is_aligned(interleaved);
}

bool has_colours(const Samples& interleaved) {
  return interleaved.interleaved() == kColours &&
         interleaved.values.samples.strides[0] == kColours &&
         interleaved.first_row % kColours == 0 && interleaved.rows % kColours == 0 &&
         interleaved.rows <= kColours * kMaxGridRows && interleaved.count >= kThreads * kSide &&
         is_aligned(interleaved);
}

template <typename T>
void transpose_squares(const Samples& interleaved, T* planar, bool to_planar,
                       const Context& context) {
  const int across = std::gcd<int64_t>(interleaved.interleaved() / kSide, kSquaresAcross);
  const dim3 threads(across, kThreads / across);
  const int64_t row_tiles = ceil_div(interleaved.rows / kSide, across);
  const int in_band = std::min<int64_t>(row_tiles, ceil_div(kBandRows, across * kSide));
  const int along = ceil_div(interleaved.count / kSide, threads.y);
  Launch(round_up(row_tiles, in_band) * along, threads, context.stream)
      .run(to_planar ? histogram_transpose_squares<T, true> : histogram_transpose_squares<T, false>,
           interleaved, planar, Divisor(in_band), Divisor(along));
}

}  // namespace

PlanarRows::PlanarRows(const Samples& given, const Context& context, bool fills) : samples(given) {
  if (given.interleaved() == 1 || given.count < kFewestSamples) return;
  const int64_t row_bytes = given.count * bytes_in(given.values.type);
  memory_ = context.allocate<char>(given.rows * row_bytes);
  // Rows keep their numbers, which the mask and the reference go by.
  samples.values = {memory_.get() - given.first_row * row_bytes,
                    given.values.type,
                    {1, {}, {given.count}},
                    {1, {}, {1}}};
  if (fills) transpose(given, samples.values, /*to_planar=*/true, context);
}

void transpose(const Samples& interleaved, const View& planar, bool to_planar,
               const Context& context) {
  const int64_t group = interleaved.interleaved();
  const int rows = std::min<int64_t>(group, kMostTileRows);
  const int samples = kTileElements / rows / kWarpSize * kWarpSize;
  const int tiles_in_group = ceil_div(group, rows);
  const auto tile_of = [&](int64_t row) {
    return row / group * tiles_in_group + row % group / rows;
  };
  const int64_t first = tile_of(interleaved.first_row);
  const int64_t row_tiles = tile_of(interleaved.first_row + interleaved.rows - 1) - first + 1;
  // With this padding, a warp meets each bank about once in either order.
  const Tiling tiling{
      Divisor(rows), Divisor(samples), samples + ceil_div(kWarpSize, rows), tiles_in_group,
      first,         row_tiles};
  const auto run = [&](auto* typed) {
    if constexpr (sizeof(*typed) > 1) {
      using T = std::decay_t<decltype(*typed)>;
      if (has_squares(interleaved)) {
        return transpose_squares(interleaved, typed, to_planar, context);
      }
      if (has_colours(interleaved)) {
        const dim3 blocks(ceil_div(interleaved.count, kThreads * kSide),
                          interleaved.rows / kColours);
        return Launch(blocks, kThreads, context.stream)
            .run(to_planar ? histogram_transpose_colours<T, true>
                           : histogram_transpose_colours<T, false>,
                 interleaved, typed);
      }
    }
    Launch(row_tiles * ceil_div(interleaved.count, samples), kThreads, context.stream)
        .run(histogram_transpose<std::decay_t<decltype(*typed)>>, interleaved, typed, tiling,
             to_planar);
  };
  const int bytes = bytes_in(planar.type);
  if (bytes == 1) run(static_cast<uint8_t*>(planar.data));
  if (bytes == 2) run(static_cast<uint16_t*>(planar.data));
  if (bytes == 4) run(static_cast<uint32_t*>(planar.data));
  if (bytes == 8) run(static_cast<uint64_t*>(planar.data));
}

}  // namespace highway_ext::histogram::cuda
