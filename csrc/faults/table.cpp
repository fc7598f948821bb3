#include "faults/table.h"

#include <ATen/ops/empty.h>

#include <array>
#include <cmath>

#include "common/checks.h"
#include "common/tensors.h"

namespace highway_ext::faults {
namespace {

using Kind = Fault::Kind;

constexpr std::array kSites{"a weight",       "a bias",           "an input",        "an output",
                            "an accumulator", "an input_operand", "a weight_operand"};
constexpr int kMostBits = 64;

template <typename Item>
std::vector<Item> items_of(const at::Tensor& table, int64_t first_column) {
  const at::Tensor columns =
      materialized(table).narrow(1, first_column, sizeof(Item) / sizeof(int64_t)).contiguous();
  const auto* first = static_cast<const Item*>(columns.const_data_ptr());
  return {first, first + table.size(0)};
}

}  // namespace

Table::Table(std::string_view caller, const at::Tensor& faults) : caller_(caller) {
  TORCH_CHECK_VALUE(faults.defined() && faults.is_cpu() && faults.layout() == at::kStrided &&
                        faults.scalar_type() == at::kLong && faults.dim() == 2 &&
                        (faults.size(1) == kColumns || faults.size(1) == kColumnsWithSlices),
                    caller_, ": faults is a ", faults.toString(), " of shape ", faults.sizes(),
                    ", but an int64 tensor on the CPU, of shape [n, ", kColumns, "] or [n, ",
                    kColumnsWithSlices, "], is expected");
  TORCH_CHECK_VALUE(faults.size(0) <= kMaxFaults, caller_, ": there are ", faults.size(0),
                    " faults, but at most ", kMaxFaults, " in one call are expected");
  rows_ = items_of<Row>(faults, 0);
  if (faults.size(1) > kColumns) repeats_ = items_of<Repeats>(faults, kColumns);
  for (const Row& row : rows_) {
    TORCH_CHECK_VALUE(row.site >= 0 && row.site < int64_t{kSites.size()}, caller_,
                      ": a fault's site is ", row.site, ", but one from 0 to ", kSites.size() - 1,
                      " is expected");
    TORCH_CHECK_VALUE(row.kind >= 0 && row.kind <= static_cast<int>(Kind::kValue), about(row),
                      "kind is ", row.kind, ", but one from 0 to 3 is expected");
  }
}

std::string Table::about(const Row& row) const {
  return c10::str(caller_, ": ", kSites.at(row.site), " fault's ");
}

Checked Table::checked(size_t number, const Space& space) const {
  Checked fault{rows_[number], effect(rows_[number], space), {}};
  if (!repeats_.empty()) fault.axes = axes(fault.row, repeats_[number], space);
  return fault;
}

std::vector<Axis> Table::axes(const Row& row, const Repeats& repeats, const Space& space) const {
  const auto require = [&](bool holds) {
    TORCH_CHECK_VALUE(holds, about(row), "repeats are ", at::IntArrayRef(repeats.more),
                      " with strides ", at::IntArrayRef(repeats.strides),
                      ", but a box inside the shape ", space.shape, " and ", space.steps,
                      " steps is expected");
  };
  // For each dimension: the distance between its neighbours, and how many places are left in it.
  std::array<int64_t, kStepDim + 1> unit{1, 1, 1, 1, 1}, room{};
  for (int dim = static_cast<int>(row.rank()) - 1; dim >= 0; --dim) {
    room.at(dim) = space.shape[dim] - 1 - row.index[dim];
    if (dim > 0) unit.at(dim - 1) = unit.at(dim) * space.shape[dim];
  }
  room[kStepDim] = space.steps - 1 - row.step;

  std::vector<Axis> found;
  Lattice places = Lattice::of_one(0);
  for (int axis = 0; axis < Repeats::kAxes; ++axis) {
    const int64_t more = repeats.more[axis], stride = repeats.strides[axis];
    if (more == 0) continue;
    require(more > 0 && stride > 0);
    int dim = axis == kStepDim ? kStepDim : 0;
    while (stride < unit.at(dim)) ++dim;
    const int64_t along = stride / unit.at(dim);
    require(stride % unit.at(dim) == 0 && more <= room.at(dim) / along);
    room.at(dim) -= more * along;
    found.push_back({dim, more + 1, along});
    if (dim != kStepDim) places.add_axis(more + 1, stride);
  }
  require(places.is_nested());
  return found;
}

Corruption Table::effect(const Row& row, const Space& space) const {
  const at::IntArrayRef index(row.index, row.rank());
  TORCH_CHECK_VALUE(std::equal(index.begin(), index.end(), space.shape.begin(), space.shape.end(),
                               [](int64_t at, int64_t size) { return at >= 0 && at < size; }),
                    about(row), "index is ", index, ", but one inside the shape ", space.shape,
                    " is expected");
  TORCH_CHECK_VALUE(row.image >= kAbsent && row.image < space.images, about(row), "image is ",
                    row.image, ", but the batch has ", space.images, " images");
  if (space.steps == 0) {
    TORCH_CHECK_VALUE(row.step == kAbsent, about(row), "step is ", row.step,
                      ", but none is expected");
  } else {
    TORCH_CHECK_VALUE(row.step >= 0 && row.step < space.steps, about(row), "step is ",
                      row.step == kAbsent ? "absent" : std::to_string(row.step),
                      ", but one from 0 to ", space.steps - 1, " is expected");
  }

  const auto kind = static_cast<Kind>(row.kind);
  if (kind == Kind::kValue) return {0, 0, bits_of_value(row, space.format)};
  const auto mask = static_cast<uint64_t>(row.operand);
  const auto width = static_cast<int>(8 * c10::elementSize(space.format));
  const int highest = mask == 0 ? 0 : kMostBits - 1 - __builtin_clzll(mask);
  TORCH_CHECK_VALUE(highest < width, about(row), "bit is ", highest, ", but ",
                    name_of(space.format), " has bits 0 to ", width - 1);
  return {0, kind == Kind::kFlip ? ~uint64_t{0} : ~mask, kind == Kind::kStuckAt0 ? 0 : mask};
}

uint64_t Table::bits_of_value(const Row& row, at::ScalarType format) const {
  const auto value = bit_cast<double>(row.operand);
  if (format == at::kDouble) return row.operand;
  if (format == at::kFloat) return bit_cast<uint32_t>(static_cast<float>(value));
  if (format == at::kHalf) return c10::Half(static_cast<float>(value)).x;
  if (format == at::kBFloat16) return c10::BFloat16(static_cast<float>(value)).x;
  const int64_t count = int64_t{1} << 8 * c10::elementSize(format);
  const int64_t low = format == at::kByte ? 0 : -count / 2, high = low + count - 1;
  TORCH_CHECK_VALUE(value >= static_cast<double>(low) && value <= static_cast<double>(high) &&
                        value == std::trunc(value),
                    about(row), "value is ", value, ", but ", name_of(format),
                    " holds integers from ", low, " to ", high);
  return static_cast<int64_t>(value);
}

at::Tensor table_of(const std::vector<Fault>& faults) {
  at::Tensor table = at::empty({static_cast<int64_t>(faults.size()), kColumns}, at::kLong);
  auto* rows = static_cast<Row*>(table.data_ptr());
  for (size_t i = 0; i < faults.size(); ++i) {
    const Fault& fault = faults[i];
    const auto about = [&] { return c10::str("conv2d: faults[", i, "]"); };
    Row& row = rows[i] = {.site = static_cast<int64_t>(fault.site),
                          .kind = static_cast<int64_t>(fault.kind),
                          .image = fault.image.value_or(kAbsent),
                          .step = fault.step.value_or(kAbsent),
                          .index = {},
                          .operand = bit_cast<int64_t>(fault.value.value_or(0))};
    TORCH_CHECK_VALUE(fault.index.size() == row.rank(), about(), ".index is ",
                      at::IntArrayRef(fault.index), ", but its site expects ", row.rank(),
                      " numbers");
    std::copy(fault.index.begin(), fault.index.end(), row.index);
    TORCH_CHECK_VALUE(fault.image.value_or(0) >= 0 && fault.step.value_or(0) >= 0, about(),
                      " has image ", fault.image.value_or(0), " and step ", fault.step.value_or(0),
                      ", but neither may be negative");
    const bool is_value = fault.kind == Kind::kValue;
    TORCH_CHECK_VALUE(fault.value.has_value() == is_value && fault.bits.empty() == is_value,
                      about(), " has ", fault.bits.size(), " bits and ",
                      fault.value ? "a value" : "no value", ", but its kind expects ",
                      is_value ? "only a value" : "only bits");
    for (const int bit : fault.bits) {
      TORCH_CHECK_VALUE(bit >= 0 && bit < kMostBits, about(), ".bits holds ", bit,
                        ", but no format has bits outside 0 to ", kMostBits - 1);
      row.operand |= static_cast<int64_t>(uint64_t{1} << bit);
    }
  }
  return table;
}

}  // namespace highway_ext::faults
