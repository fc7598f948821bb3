#include "rnn/staging.h"

#include <algorithm>

#include "common/cpu/runtime.h"
#include "rnn/cpu/schedule.h"

namespace highway_ext::rnn::cpu {
namespace {

template <typename Scalar>
void copy_line(const Copy& job, int64_t line) {
  const int64_t plane = line / job.rows, row = line % job.rows;
  Scalar* to = static_cast<Scalar*>(job.to) + line * job.to_stride;
  const bool exists = row < job.from_rows && (job.lengths == nullptr || plane < job.lengths[row]);
  const int count = exists ? std::min(job.from_columns, job.columns) : 0;
  if (count > 0) {
    const Scalar* from = static_cast<const Scalar*>(job.from) +
                         (plane + job.rotation) % job.planes * job.from_strides[0] +
                         row * job.from_strides[1];
    for (int column = 0; column < count; ++column) to[column] = from[column * job.from_strides[2]];
  }
  std::fill(to + count, to + job.columns, Scalar{0});
}

constexpr int kSummedUnits = 128;

// Sums a run of units of one block, in order and in float64.
template <typename Scalar>
void sum_run(const BiasSums& job, int block, int first) {
  const CellShape& cell = job.cell;
  const int count = std::min(job.hidden - first, kSummedUnits);
  double sums[kSummedUnits] = {};
  for (int64_t row = 0; row < job.rows; ++row) {
    const Scalar* terms =
        static_cast<const Scalar*>(job.terms) + (row * cell.blocks + block) * job.padded + first;
    for (int unit = 0; unit < count; ++unit) sums[unit] += terms[unit];
  }
  const auto store = [&](void* bias, int64_t index) {
    if (bias == nullptr) return;
    std::copy_n(sums, count, static_cast<Scalar*>(bias) + index * job.hidden + first);
  };
  if (block >= cell.first_projection()) store(job.grad_bias_ih, block - cell.first_projection());
  if (block < cell.gates) store(job.grad_bias_hh, cell.gate_of(block));
}

template <typename Scalar>
void drop_token(const Dropout& job, int64_t token) {
  const auto* from = static_cast<const Scalar*>(job.from.row(token));
  auto* to = static_cast<Scalar*>(job.to.row(token));
  const auto* keep = reinterpret_cast<const uint8_t*>(job.keep) +
                     token / job.batch * job.keep_strides[0] +
                     token % job.batch * job.keep_strides[1];
  const auto scale = static_cast<Scalar>(job.scale);
  for (int64_t column = 0; column < job.to.columns; ++column) {
    const auto kept = static_cast<Scalar>(keep[column * job.keep_strides[2]] != 0);
    to[column] = from[column * job.from.column_stride] * (kept * scale);
  }
}

// Calls visit(a Scalar, item) for each item, of which each moves about `elements` values.
template <typename Visit>
void for_each_item(Dtype dtype, int64_t items, int64_t elements, Visit visit) {
  parallel_for(0, items, grain_for(std::max<int64_t>(elements, 1)), [&](int64_t item, int64_t end) {
    for (; item < end; ++item) dtype == Dtype::kFloat64 ? visit(0.0, item) : visit(0.0F, item);
  });
}

}  // namespace

void copy(const Copy& job) {
  for_each_item(job.to_dtype, int64_t{job.planes} * job.rows, job.columns,
                [&](auto scalar, int64_t line) { copy_line<decltype(scalar)>(job, line); });
}

void sum(const BiasSums& job) {
  const int64_t runs = ceil_div(job.hidden, kSummedUnits);
  for_each_item(job.terms_dtype, job.cell.blocks * runs, int64_t{job.rows} * kSummedUnits,
                [&](auto scalar, int64_t run) {
                  sum_run<decltype(scalar)>(job, static_cast<int>(run / runs),
                                            static_cast<int>(run % runs * kSummedUnits));
                });
}

void drop(const Dropout& job) {
  for_each_item(job.to.dtype, job.to.rows, job.to.columns,
                [&](auto scalar, int64_t token) { drop_token<decltype(scalar)>(job, token); });
}

}  // namespace highway_ext::rnn::cpu
