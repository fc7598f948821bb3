#include "int8/cpu/tiling.h"

#include <algorithm>
#include <numeric>

namespace highway_ext::int8::cpu {
namespace {

// Every panel reads all of the staged input, so it should stay in the second-level cache.
constexpr int64_t kMaxStaged = 1 << 16;
// A tile this small is not cut again even so, since it would reuse the weights too little.
constexpr int kFewestPixels = 12;
// A wider tile would be so flat that most of what it staged were its neighbours' rows.
constexpr int kMaxColumns = 32;
// Small merged groups are staged together, to use whole cache lines of a channels-last input.
constexpr int kStagedChannels = 64;
// With this many tasks for each thread, an uneven division matters little.
constexpr int kTasksForAThread = 4;

// Cuts `whole` into the fewest equal parts of at most `most`, and returns the size of a part.
int part_of(int whole, int most) { return ceil_div(whole, ceil_div(whole, std::max(most, 1))); }

// Treats `index` as a mixed-radix number. Removes its last digit, and returns the part of `whole`
// that the digit selects.
Range take_part(int64_t& index, int whole, int part) {
  const int parts = ceil_div(whole, part);
  const int first = static_cast<int>(index % parts) * part;
  index /= parts;
  return {first, std::min(part, whole - first)};
}

}  // namespace

Tiling::Tiling(const ConvolveArgs& args, const Layout& layout, int threads)
    : columns(part_of(args.output.width, kMaxColumns)),
      merged_groups(part_of(layout.merged_groups, kStagedChannels / layout.merged_inputs)),
      pixel_pitch(int64_t{merged_groups} * layout.merged_inputs),
      output_(args.output),
      layout_(layout) {
  rows = part_of(output_.height, kMaxTilePixels / columns);
  for (fit(args.filter); image_pitch > kMaxStaged && rows * columns > kFewestPixels;
       fit(args.filter)) {
    int& longer = rows > columns ? rows : columns;
    longer = ceil_div(longer, 2);
  }
  if (rows == output_.height && columns == output_.width) {
    const int64_t room =
        std::max<int64_t>(kMaxStaged / image_pitch, kFewestPixels / rows / columns);
    const int most = static_cast<int>(std::min<int64_t>(room, kMaxTilePixels / rows / columns));
    images = part_of(output_.batch, most);
  }
  // Each share stages the same input again, so there are only enough to balance the threads.
  if (const int64_t tiles = tasks(); tiles < int64_t{threads} * kTasksForAThread) {
    shares_ = std::min(threads / std::gcd(threads, static_cast<int>(tiles)), layout.merged_panels);
  }
}

void Tiling::fit(const Filter& filter) {
  vertical = {rows, filter.size.y, filter.stride.y, filter.dilation.y};
  horizontal = {columns, filter.size.x, filter.stride.x, filter.dilation.x};
  row_pitch = horizontal.slots(columns) * pixel_pitch;
  image_pitch = vertical.slots(rows) * row_pitch;
}

int64_t Tiling::tasks() const {
  return int64_t{ceil_div(output_.batch, images)} * ceil_div(output_.height, rows) *
         ceil_div(output_.width, columns) * ceil_div(layout_.merged_groups, merged_groups) *
         shares_;
}

Task Tiling::task(int64_t index) const {
  Task task{};
  const int64_t share = take_part(index, shares_, 1).first;
  task.merged_groups = take_part(index, layout_.merged_groups, merged_groups);
  task.columns = take_part(index, output_.width, columns);
  task.rows = take_part(index, output_.height, rows);
  task.images = take_part(index, output_.batch, images);
  const int panels = task.merged_groups.count * layout_.merged_panels;
  const auto begin = static_cast<int>(share * panels / shares_);
  const auto end = static_cast<int>((share + 1) * panels / shares_);
  task.panels = {task.merged_groups.first * layout_.merged_panels + begin, end - begin};
  return task;
}

}  // namespace highway_ext::int8::cpu
