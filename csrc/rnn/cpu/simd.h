// The vectors that a kernel computes with, and how they move to and from rows of any length.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "common/cpu/vectors.h"
#include "common/portable.h"
#include "rnn/args.h"

namespace highway_ext::rnn::cpu {

// The compile-time parameters of one instance of the kernels.
template <typename InstructionSet, typename ScalarType, typename CellType>
struct KernelConfig {
  using Target = InstructionSet;
  using Scalar = ScalarType;
  using Vector = typename VectorOf<Scalar, Target::kVectorBytes>::Type;

  using Cell = CellType;
  static constexpr CellShape kShape = Cell::shape();

  static constexpr int kLanes = Target::kVectorBytes / sizeof(Scalar);
  // Twelve vectors of sums fit in sixteen registers. Past eight rows, their addresses would spill.
  static constexpr int kTileRows = Target::kVectorBytes == 64 ? 8 : 6;
  static constexpr int kSliceVectors = 2;
  static constexpr int kSliceUnits = kSliceVectors * kLanes;
};

// The hidden units of one tile.
template <typename Config>
struct Slice {
  HIGHWAY_INLINE Slice(const Layer& layer, int index)
      : first(index * Config::kSliceUnits),
        width(std::min(layer.hidden - first, Config::kSliceUnits)) {}

  // A tile's cache lines are too scattered for the hardware prefetcher.
  HIGHWAY_INLINE void prefetch(const typename Config::Scalar* row, int64_t stride = 1) const {
    __builtin_prefetch(row + first * stride);
    __builtin_prefetch(row + (first + width - 1) * stride);
  }

  int first;
  int width;
};

// One vector's worth of hidden units, from `first`. Lanes past the layer's last unit are never
// stored.
template <typename Config>
class Units {
  using Scalar = typename Config::Scalar;
  using Vector = typename Config::Vector;

 public:
  HIGHWAY_INLINE Units(const Layer& layer, int first)
      : first_(first),
        count_(std::min(layer.hidden - first, Config::kLanes)),
        padding_(first + count_ == layer.hidden ? layer.padded - layer.hidden : 0) {}

  HIGHWAY_INLINE Vector load(const Scalar* row, int64_t stride = 1) const {
    if (whole() && stride == 1) return load_vector<Vector>(row + first_);
    Scalar lanes[Config::kLanes] = {};
    gather(row + first_ * stride, stride, count_, lanes);
    return load_vector<Vector>(lanes);
  }

  // Loads from a row of `padded` units, which usually has room for the whole of its last vector.
  HIGHWAY_INLINE Vector load_padded(const Scalar* row) const {
    return count_ + padding_ >= Config::kLanes ? load_vector<Vector>(row + first_) : load(row);
  }

  HIGHWAY_INLINE void store(Scalar* row, const Vector& vector) const { store(row, vector, 0); }

  // The call that stores the last unit also clears the padding.
  HIGHWAY_INLINE void store_padded(Scalar* row, const Vector& vector) const {
    store(row, vector, padding_);
  }

 private:
  HIGHWAY_INLINE bool whole() const { return __builtin_expect(count_ == Config::kLanes, 1); }

  HIGHWAY_INLINE void store(Scalar* row, const Vector& vector, int padding) const {
    if (whole() && padding == 0) return store_vector(row + first_, vector);
    Scalar lanes[Config::kLanes];
    store_vector(lanes, vector);
    copy_and_pad(lanes, count_, padding, row + first_);
  }

  // The rare cases are not inlined, because a copy at every use would outgrow the kernels.
  [[gnu::noinline]] static void gather(const Scalar* source, int64_t stride, int count,
                                       Scalar* lanes) {
    for (int lane = 0; lane < count; ++lane) lanes[lane] = source[lane * stride];
  }

  [[gnu::noinline]] static void copy_and_pad(const Scalar* lanes, int count, int padding,
                                             Scalar* destination) {
    std::fill_n(std::copy_n(lanes, count, destination), padding, Scalar{0});
  }

  int first_;
  int count_;
  int padding_;
};

}  // namespace highway_ext::rnn::cpu
