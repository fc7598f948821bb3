// Batch rows are independent. If there are enough of them, each thread takes shards of the batch
// through the whole sequence, and never waits. Otherwise the threads divide each step by hidden
// units. They then synchronise once a step, but each reads only its own part of the weights.
#include "rnn/cpu/schedule.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu/runtime.h"

namespace highway_ext::rnn::cpu {
namespace {

// Work is counted in multiply-adds. A thread is woken only for some microseconds of it.
constexpr int64_t kWorkPerThread = int64_t{1} << 18;
constexpr int64_t kCopyWork = 16;   // of moving one value
constexpr int64_t kCellWork = 256;  // of one unit's activations
constexpr int kLoadBoundRows = 3;   // with fewer rows, loading the weights sets the time

// Every shard reads all the weights. Larger weights sit in a slower cache, so a shard needs more
// rows to make up for reading them.
constexpr int64_t kWeightBytesPerRow = int64_t{128} << 10;
constexpr int64_t kAmpleShardRows = 32;
constexpr int kMaxShardRows = 72;  // so that a shard's states stay in cache

// Some batch rows, sorted with the longest first, so that those still running are always a prefix.
using Shard = std::vector<int>;

class Schedule {
 public:
  Schedule(const Layer& layer, Pass pass, TileShape shape,
           c10::function_ref<void(const Tile&)> visit)
      : layer_(layer),
        pass_(pass),
        shape_(shape),
        visit_(visit),
        slices_(ceil_div(layer.hidden, shape.units)),
        unit_work_(int64_t{layer.cell.gates} * layer.hidden + kCellWork) {}

  void run() const {
    const Shard rows = sorted_rows();
    const int threads = useful_threads();
    if (threads > 1 && !suits_shards(threads)) return run_sequence(rows, /*share_steps=*/true);
    const int shards =
        std::min(round_up(ceil_div(layer_.batch, kMaxShardRows), threads), layer_.batch);
    parallel_for(0, shards, ceil_div(shards, threads), [&](int64_t begin, int64_t end) {
      for (int64_t shard = begin; shard < end; ++shard) {
        run_sequence(take_shard(rows, shard, shards), /*share_steps=*/false);
      }
    });
  }

 private:
  Shard sorted_rows() const {
    Shard rows(layer_.batch);
    std::iota(rows.begin(), rows.end(), 0);
    std::stable_sort(rows.begin(), rows.end(),
                     [&](int a, int b) { return layer_.length_of(a) > layer_.length_of(b); });
    return rows;
  }

  // Takes the sorted rows round-robin, so that the shards get nearly equal numbers of tokens.
  static Shard take_shard(const Shard& rows, size_t shard, size_t shards) {
    Shard taken;
    for (size_t i = shard; i < rows.size(); i += shards) taken.push_back(rows[i]);
    return taken;
  }

  int useful_threads() const {
    const int64_t tokens = int64_t{layer_.steps} * std::max(layer_.batch, kLoadBoundRows);
    const int64_t units_per_thread = kWorkPerThread / unit_work_ + 1;
    const int64_t shares = tokens * layer_.hidden / units_per_thread;
    return threads_worth(static_cast<double>(shares));
  }

  bool suits_shards(int threads) const {
    const int64_t weight_bytes =
        int64_t{size_of(layer_.dtype)} * layer_.cell.gates * layer_.hidden * layer_.hidden;
    return layer_.batch / threads >= std::min(weight_bytes / kWeightBytesPerRow, kAmpleShardRows);
  }

  void run_sequence(const Shard& shard, bool share_steps) const {
    const int steps = layer_.length_of(shard.front());
    if (pass_ == Pass::kForward) {
      for (int step = 0; step < steps; ++step) take_step(shard, step, share_steps);
    } else {
      for (int step = steps - 1; step >= -1; --step) take_step(shard, step, share_steps);
    }
  }

  void take_step(const Shard& shard, int step, bool share) const {
    const auto runs = [&](int row) { return layer_.length_of(row) > step; };
    const int rows =
        static_cast<int>(std::partition_point(shard.begin(), shard.end(), runs) - shard.begin());
    const int64_t tiles_per_slice = ceil_div(rows, shape_.rows);
    const auto visit_tiles = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        // Steps alternate in direction, so that each starts with the weights that are still cached.
        const int64_t tile = step % 2 == 0 ? i : begin + end - 1 - i;
        const int first = static_cast<int>(tile % tiles_per_slice) * shape_.rows;
        const int slice = static_cast<int>(tile / tiles_per_slice);
        visit_({&shard[first], std::min(rows - first, shape_.rows), slice, step});
      }
    };
    if (!share) return visit_tiles(0, slices_ * tiles_per_slice);
    const int64_t tile_work =
        unit_work_ * shape_.units * std::clamp(rows, kLoadBoundRows, shape_.rows);
    parallel_for(0, slices_ * tiles_per_slice, kWorkPerThread / tile_work + 1, visit_tiles);
  }

  Layer layer_;
  Pass pass_;
  TileShape shape_;
  c10::function_ref<void(const Tile&)> visit_;
  int slices_;
  int64_t unit_work_;  // of one unit of one token
};

}  // namespace

void for_each_tile(const Layer& layer, Pass pass, TileShape shape,
                   c10::function_ref<void(const Tile&)> visit) {
  Schedule(layer, pass, shape, visit).run();
}

void for_each_row(const Layer& layer, int64_t elements, c10::function_ref<void(int)> visit) {
  parallel_for(0, layer.batch, grain_for(elements), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) visit(static_cast<int>(row));
  });
}

int64_t grain_for(int64_t elements) { return kWorkPerThread / kCopyWork / elements + 1; }

}  // namespace highway_ext::rnn::cpu
