// Gathers and compares whole versions on the CPU.
#include "common/cpu/runtime.h"
#include "faults/rows/args.h"

namespace highway_ext::faults::rows::cpu {
namespace {

template <typename Visit>
void for_each_version(const Rows& rows, Visit visit) {
  constexpr int64_t kBytesForAThread = 1 << 17;
  parallel_for(0, rows.count, kBytesForAThread / rows.row_bytes + 1,
               [&](int64_t begin, int64_t end) {
                 for (auto number = static_cast<int>(begin); number < end; ++number) visit(number);
               });
}

}  // namespace

void gather(const GatherArgs& args) {
  const Rows& rows = args.rows;
  for_each_version(rows, [&](int number) {
    std::memcpy(args.output + number * rows.row_bytes, rows.row_of(number), rows.row_bytes);
  });
}

void compare(const CompareArgs& args) {
  const Rows& rows = args.rows;
  for_each_version(rows, [&](int number) {
    args.differs[number] =
        std::memcmp(rows.row_of(number), rows.clean_of(number), rows.row_bytes) != 0 ? 1 : 0;
  });
}

}  // namespace highway_ext::faults::rows::cpu
