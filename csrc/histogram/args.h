// What the histogram kernels take, on the CPU and on the GPU. A tensor is seen as rows of samples.
#pragma once

#include <cstdint>

#include "common/kernel.h"
#include "common/portable.h"

namespace highway_ext::histogram {

// Positions, counts and row numbers are 32-bit.
inline constexpr int64_t kMaxCount = 0xffffffff;
inline constexpr int kMaxBins = 1 << 24;
inline constexpr int kUsualBins = 256;
inline constexpr int kMaxPanelRows = 16;

enum class Element : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kInt32,
  kInt64
};

// Whether float cannot hold every value.
HIGHWAY_INLINE bool is_wide(Element type) {
  return type == Element::kFloat64 || type == Element::kInt32 || type == Element::kInt64;
}

HIGHWAY_INLINE bool is_integer(Element type) { return type >= Element::kUInt8; }

HIGHWAY_INLINE bool is_byte(Element type) {
  return type == Element::kUInt8 || type == Element::kInt8;
}

HIGHWAY_INLINE int bytes_in(Element type) {
  constexpr uint64_t kSizes = 0x8422118422;  // a hexadecimal digit for each type, from the right
  return static_cast<int>(kSizes >> 4 * static_cast<int>(type) & 15);
}

// Turns the number of a row, or of a sample in its row, into an offset in elements.
struct Indexer {
  static constexpr int kMaxDims = 8;

  int dims;  // at least one; the fastest comes first
  uint32_t sizes[kMaxDims];
  int64_t strides[kMaxDims];

  HIGHWAY_INLINE int64_t operator()(uint32_t index) const {
    if (dims == 1) return index * strides[0];
    int64_t offset = 0;
    HIGHWAY_NO_UNROLL
    for (int dim = 0; dim < dims - 1; ++dim) {
      offset += index % sizes[dim] * strides[dim];
      index /= sizes[dim];
    }
    return offset + index * strides[dims - 1];
  }

  HIGHWAY_INLINE bool contiguous() const { return dims == 1 && strides[0] == 1; }
};

struct View {
  void* data;
  Element type;
  Indexer rows;
  Indexer samples;
};

// Some adjacent rows of a tensor. A kernel numbers them from zero.
struct Samples {
  View values;
  View mask;      // of bytes; null data if every sample takes part
  double nodata;  // as the dtype would hold it; NaN if there is none
  int64_t first_row;
  int64_t rows;   // at least one
  int64_t count;  // in each row, at least one

  Samples chunk(int64_t first, int64_t most) const {
    Samples part = *this;
    part.first_row += first;
    part.rows = rows - first < most ? rows - first : most;
    return part;
  }

  // Returns how many adjacent rows are interleaved, as channels-last memory has them, or else 1.
  int64_t interleaved() const {
    const bool is_fastest = values.rows.strides[0] == 1 && values.samples.dims == 1 &&
                            values.samples.strides[0] >= values.rows.sizes[0];
    return is_fastest ? values.rows.sizes[0] : 1;
  }

  // Rounds a number of rows so that chunks of that many do not cut through a panel (panels.cuh).
  int64_t in_whole_panels(int64_t most) const {
    const int64_t panel = interleaved() < kMaxPanelRows ? interleaved() : kMaxPanelRows;
    return most > panel ? most / panel * panel : panel;
  }
};

// How a prepared reference describes a row's distribution. Stored references hold these numbers.
enum class Form : uint8_t {
  // The table holds the samples in order, then NaN. The summary starts with their number.
  kSorted = 0,
  // The table holds the running count at each edge of equal bins, between the summary's low and
  // high. What is counted at the first edge lies exactly on it.
  kBinned = 1,
  // The same, but every sample lies on an edge: a value of a type of up to 16 bits (levels.h).
  kLevels = 2,
  // As kBinned, but a quantile gives the lower edge of its bin.
  kSteps = 3,
};

struct Reference {
  Form form;
  bool wide;              // whether the table is double, as it is in every form but kSorted
  bool whole;             // whether a bin stands for the integers in it
  int64_t length;         // of a row of the table
  const void* table;      // [rows, length]
  const double* summary;  // [rows, 2]
  Indexer rows;           // from the input's row to the reference's
  int64_t first_row;      // the reference's row that the table starts with
};

struct Interval {
  double low;
  double high;
};

// The results that the output's dtype would turn into nodata, and the values that replace them.
struct Hole {
  Interval results;  // NaN if there are none
  double nodata;
  double below;
  double above;
  float narrow_low;  // the ends of `results` among floats
  float narrow_high;
};

struct MatchArgs {
  Samples input;
  Reference reference;
  Reference source;  // where quantiles come from. With a null table, that is the input.
  View output;       // the input itself, or something that does not overlap it
  bool split;
  bool keep_empty;   // whether a row may have an empty reference, which leaves it as it is
  bool refuses_nan;  // whether x may hold NaN, and the output has no value to stand for it
  bool adjusts;      // whether a strength may be below 1, or there is a hole
  bool
      truncates;  // whether integer results are rounded towards zero; only for cpu::match_by_levels
  double strength;
  const double* strengths;  // [the input's rows], or null if all have `strength`
  Hole hole;

  HIGHWAY_INLINE bool has_source() const { return source.table != nullptr; }
  HIGHWAY_INLINE double strength_of(int64_t row) const {
    return strengths != nullptr ? strengths[input.first_row + row] : strength;
  }
};
// Ranks each row, or looks each sample up in the source.
HIGHWAY_DECLARE_KERNEL(match_exactly, MatchArgs);

// Counts each row, whose type has at most 16 bits. Ties are kept.
struct LevelMatchArgs {
  MatchArgs match;
};
HIGHWAY_DECLARE_KERNEL(match_by_levels, LevelMatchArgs);

// Stores rows of at most 16 bits in Form::kLevels.
struct LevelCountArgs {
  Samples samples;
  double* table;
  double* summary;
};
HIGHWAY_DECLARE_KERNEL(count_levels, LevelCountArgs);

// What every row of a reference must meet. NaN asks nothing.
struct Demands {
  Interval integers;  // the range of the output's dtype
  double nodata;      // a value that the row must not hold
  bool cautious;      // whether a bin is taken to hold every value in it, unless it is empty
};

// How a row is cut into bins.
struct BinRule {
  int bins;
  bool levels;  // a bin for each value of an 8-bit type; low and high are then its limits
  bool given;   // whether low and high are, or each row takes its own finite extremes
  double low;
  double high;
};

// Where counting leaves its results. One of the first two is null.
struct Tally {
  int64_t* counts;     // [rows, bins]
  double* cumulative;  // [rows, bins + 1], as in Form::kBinned
  double* summary;     // [rows, 2]: low and high

  Tally from_row(int64_t row, int bins) const {
    return {counts != nullptr ? counts + row * bins : nullptr,
            cumulative != nullptr ? cumulative + row * (bins + 1) : nullptr, summary + 2 * row};
  }
};

// Where sorting leaves its results, as in Form::kSorted.
struct Sorted {
  void* table;  // [rows, count] of double if the samples are wide, and otherwise of float
  double* summary;
};

struct SortArgs {
  Samples samples;
  Sorted sorted;
};
HIGHWAY_DECLARE_KERNEL(sort, SortArgs);

struct CountArgs {
  Samples samples;
  BinRule rule;
  Tally tally;
};
HIGHWAY_DECLARE_KERNEL(count, CountArgs);

// There is no source.
struct BinnedMatchArgs {
  MatchArgs match;
  BinRule rule;  // for the input
};
HIGHWAY_DECLARE_KERNEL(match_by_bins, BinnedMatchArgs);

// Turns counts into the table of Form::kBinned.
struct AccumulateArgs {
  const double* counts;  // [rows, bins]
  int64_t rows;
  int64_t bins;
  double* cumulative;  // [rows, bins + 1]
};
HIGHWAY_DECLARE_KERNEL(accumulate, AccumulateArgs);

struct DistanceArgs {
  const float* x;       // [count]
  const float* target;  // [count]
  int64_t count;        // at least one
  const float* grad;    // [1], or null to find the distance and not its gradient
  float* result;        // [count] with a `grad`, and otherwise [1]
};

namespace cpu {

// Returns whether a row has any sample that is not masked, NaN or nodata.
bool any_takes_part(const Samples& samples, int64_t row);

// Returns whether that is so for every sample of every row.
bool all_take_part(const Samples& samples);

}  // namespace cpu

namespace cuda {

void distance(const DistanceArgs& args, const CudaContext& context);

// These assert on the GPU what values.cpp checks on the CPU. Each has at least one item to check.
void assert_int64(const Samples& samples, bool is_reference, const CudaContext& context);
void assert_holds_no_nan(const Samples& unmasked, const CudaContext& context);
void assert_counts(const double* counts, int64_t rows, int64_t bins, const double* summary,
                   const CudaContext& context);
void assert_demands(const Reference& reference, int64_t rows, const Demands& demands,
                    const CudaContext& context);

}  // namespace cuda

}  // namespace highway_ext::histogram
