// Faults as the operators take them: the rows of an int64 tensor on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "faults/args.h"
#include "include/highway_ext/fault.h"

namespace highway_ext::faults {

using Site = Fault::Site;

inline constexpr int64_t kAbsent = -1;

struct Row {
  int64_t site, kind;
  int64_t image, step;  // or kAbsent
  int64_t index[4];     // as many as the site has, and then zeros
  int64_t operand;      // a mask of bits, or the bits of a float64 value

  Site where() const { return static_cast<Site>(site); }
  bool is_in_filter() const { return where() == Site::kWeight || where() == Site::kBias; }
  size_t rank() const { return where() == Site::kWeight ? 4 : where() == Site::kBias ? 1 : 3; }
};

// The further columns of a table that has slices. Along each axis a fault repeats `more` times. The
// last axis is that of the steps, and the others' strides are those of a contiguous tensor.
struct Repeats {
  static constexpr int kAxes = 5;
  int64_t more[kAxes], strides[kAxes];
};

// A checked axis of a slice. `dim` is a place in the index, or kStepDim.
struct Axis {
  int dim;
  int64_t count, stride;
};
inline constexpr int kStepDim = 4;

struct Checked {
  Row row;
  Corruption effect;       // with the position left at 0
  std::vector<Axis> axes;  // none for a single value

  bool is_slice() const { return !axes.empty(); }
};

inline constexpr int64_t kColumns = sizeof(Row) / sizeof(int64_t);
inline constexpr int64_t kColumnsWithSlices = kColumns + sizeof(Repeats) / sizeof(int64_t);
inline constexpr int64_t kMaxFaults = INT32_MAX;

// The range of valid coordinates for the faults of one site.
struct Space {
  at::IntArrayRef shape;  // of an index
  int64_t images;
  int64_t steps;  // 0 if a fault names none
  at::ScalarType format;
};

class Table {
 public:
  // Checks each row's site and kind.
  Table(std::string_view caller, const at::Tensor& faults);

  const std::vector<Row>& rows() const { return rows_; }

  // Checks the rest of one row.
  Checked checked(size_t number, const Space& space) const;

  // Returns the start of an error message, such as "conv2d: a weight fault's ".
  std::string about(const Row& row) const;

 private:
  Corruption effect(const Row& row, const Space& space) const;
  std::vector<Axis> axes(const Row& row, const Repeats& repeats, const Space& space) const;
  uint64_t bits_of_value(const Row& row, at::ScalarType format) const;

  std::string caller_;
  std::vector<Row> rows_;
  std::vector<Repeats> repeats_;  // for each row, or for none
};

// Converts a C++ caller's faults into a table. It checks whatever a Row cannot represent.
at::Tensor table_of(const std::vector<Fault>& faults);

}  // namespace highway_ext::faults
