// Batch rows are independent, so where there are enough, each thread takes bands of them through
// the whole sequence and waits for nobody. Otherwise the threads share each step by hidden units:
// they meet once a step, but each reads only its own part of the weights.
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
constexpr int kLoadBoundRows = 3;   // fewer rows take as long: they wait for the weights

// Every band reads all the weights. The larger they are, the slower the cache that holds them,
// and the more rows it takes to pay for that.
constexpr int64_t kWeightBytesPerRow = int64_t{128} << 10;
constexpr int64_t kAmpleBandRows = 32;
constexpr int kMaxBandRows = 72;  // so that a band's states stay in cache

// Batch rows, the longest first, so that those still running at any step are a prefix.
using Band = std::vector<int>;

class Schedule {
 public:
  Schedule(const Layer& layer, Pass pass, TileShape shape,
           c10::function_ref<void(const Tile&)> visit)
      : layer_(layer),
        pass_(pass),
        shape_(shape),
        visit_(visit),
        slices_(ceil_div(layer.hidden, shape.units)),
        unit_work_(int64_t{gate_count(layer.highway)} * layer.hidden + kCellWork) {}

  void run() const {
    const Band rows = sorted_rows();
    const int threads = useful_threads();
    if (threads > 1 && !suits_bands(threads)) return sweep(rows, /*share_steps=*/true);
    const int bands =
        std::min(round_up(ceil_div(layer_.batch, kMaxBandRows), threads), layer_.batch);
    parallel_for(0, bands, ceil_div(bands, threads), [&](int64_t begin, int64_t end) {
      for (int64_t band = begin; band < end; ++band) {
        sweep(deal(rows, band, bands), /*share_steps=*/false);
      }
    });
  }

 private:
  Band sorted_rows() const {
    Band rows(layer_.batch);
    std::iota(rows.begin(), rows.end(), 0);
    std::stable_sort(rows.begin(), rows.end(),
                     [&](int a, int b) { return layer_.length_of(a) > layer_.length_of(b); });
    return rows;
  }

  // Dealt like cards, the bands get nearly equal numbers of tokens.
  static Band deal(const Band& rows, size_t band, size_t bands) {
    Band hand;
    for (size_t i = band; i < rows.size(); i += bands) hand.push_back(rows[i]);
    return hand;
  }

  int useful_threads() const {
    const int64_t tokens = int64_t{layer_.steps} * std::max(layer_.batch, kLoadBoundRows);
    const int64_t units_per_thread = kWorkPerThread / unit_work_ + 1;
    const int64_t shares = tokens * layer_.hidden / units_per_thread;
    return threads_worth(static_cast<double>(shares));
  }

  bool suits_bands(int threads) const {
    const int64_t weight_bytes =
        int64_t{size_of(layer_.dtype)} * gate_count(layer_.highway) * layer_.hidden * layer_.hidden;
    return layer_.batch / threads >= std::min(weight_bytes / kWeightBytesPerRow, kAmpleBandRows);
  }

  void sweep(const Band& band, bool share_steps) const {
    const int steps = layer_.length_of(band.front());
    if (pass_ == Pass::kForward) {
      for (int step = 0; step < steps; ++step) take_step(band, step, share_steps);
    } else {
      for (int step = steps - 1; step >= -1; --step) take_step(band, step, share_steps);
    }
  }

  void take_step(const Band& band, int step, bool share) const {
    const auto runs = [&](int row) { return layer_.length_of(row) > step; };
    const int rows =
        static_cast<int>(std::partition_point(band.begin(), band.end(), runs) - band.begin());
    const int64_t tiles_per_slice = ceil_div(rows, shape_.rows);
    const auto visit_tiles = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        // Going back and forth, a step starts with the weights that the last one left in cache.
        const int64_t tile = step % 2 == 0 ? i : begin + end - 1 - i;
        const int first = static_cast<int>(tile % tiles_per_slice) * shape_.rows;
        const int slice = static_cast<int>(tile / tiles_per_slice);
        visit_({&band[first], std::min(rows - first, shape_.rows), slice, step});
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
