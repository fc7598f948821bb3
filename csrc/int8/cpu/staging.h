// Copies the input that a task reads into a staging buffer: channels-last, centred, and with the
// padding written out. Because of this copy, the input may have any strides.
#pragma once

#include <algorithm>
#include <vector>

#include "int8/cpu/layout.h"
#include "int8/cpu/tiling.h"
#include "int8/cpu/transpose.h"

namespace highway_ext::int8::cpu {

// `Staged` is int16_t for a dense layer, int32_t for a depthwise one, and uint8_t for quads. Those
// are only made unsigned, so a zero is not staged as 0.
template <typename Staged>
class Stage {
 public:
  Stage(const ConvolveArgs& args, const Layout& layout, const Tiling& tiling, int zero_point)
      : args_(args),
        layout_(layout),
        tiling_(tiling),
        center_(args.input.type, layout.quads ? lowest(args.input.type) : zero_point),
        zero_(center_(static_cast<std::byte>(zero_point))),
        repeats_(layout.depthwise ? layout.group_outputs : 1),
        // A tap's last step may read a few channels too many, whose weights are zero.
        lines_(ceil_div(tiling.images * tiling.image_pitch + layout.step_inputs, kLine)) {}

  Staged* values() { return reinterpret_cast<Staged*>(lines_.data()); }

  HIGHWAY_INLINE void fill(const Task& task) {
    const TypedImages& input = args_.input;
    const int first = task.merged_groups.first * layout_.merged_inputs;
    const int count = task.merged_groups.count * layout_.merged_inputs;
    const Range channels{first, std::min(count, input.channels * repeats_ - first)};
    find_columns(task.columns);
    const bool whole_panels = repeats_ == 1 && channels.count >= kPanel;
    const bool whole_runs =
        input.column_stride == 1 && tiling_.horizontal.gapless() && columns_.size() >= kRun;
    for (int image = 0; image < task.images.count; ++image) {
      Staged* row = values() + image * tiling_.image_pitch;
      const int slots = tiling_.vertical.slots(task.rows.count);
      for (int slot = 0; slot < slots; ++slot, row += tiling_.row_pitch) {
        const int y = tiling_.vertical.coordinate(task.rows.first, slot) - args_.padding.y;
        if (y < 0 || y >= input.height) {
          std::fill_n(row, tiling_.row_pitch, zero_);
          continue;
        }
        for (const int64_t at : padding_) std::fill_n(row + at, tiling_.pixel_pitch, zero_);
        const std::byte* source = input.data + input.index(task.images.first + image, 0, y, 0);
        if (whole_panels && input.channel_stride == 1) {
          copy_by_pixel(source + first, channels.count, row);
        } else if (whole_panels && whole_runs) {
          copy_by_block(source + first * input.channel_stride, channels.count, row);
        } else {
          copy_by_channel(source, channels, row);
        }
      }
    }
  }

 private:
  // Aligned, so that no vector of a depthwise layer lies across two cache lines.
  static constexpr int kLine = 64 / sizeof(Staged);
  struct alignas(64) Line {
    Staged values[kLine];
  };

  // A slot that is not padding: its offsets in a row of the input, and in a staged one.
  struct Column {
    int64_t source, staged;
  };

  HIGHWAY_INLINE void find_columns(Range outputs) {
    const int slots = tiling_.horizontal.slots(outputs.count);
    columns_.clear();
    padding_.clear();
    for (int slot = 0; slot < slots; ++slot) {
      const int x = tiling_.horizontal.coordinate(outputs.first, slot) - args_.padding.x;
      if (x >= 0 && x < args_.input.width) {
        columns_.push_back({x * args_.input.column_stride, slot * tiling_.pixel_pitch});
      } else {
        padding_.push_back(slot * tiling_.pixel_pitch);
      }
    }
  }

  static HIGHWAY_INLINE void copy_panel(Centering center, const std::byte* from, Staged* to) {
#pragma omp simd
    for (int lane = 0; lane < kPanel; ++lane) to[lane] = center(from[lane]);
  }

  HIGHWAY_INLINE void copy_by_pixel(const std::byte* source, int count, Staged* row) const {
    const Centering center = center_;
    for (const Column column : columns_) {
      for (int next = 0; next < count; next += kPanel) {
        const int64_t channel = overlapped_start(next, kPanel, count);
        copy_panel(center, source + column.source + channel, row + column.staged + channel);
      }
    }
  }

  HIGHWAY_INLINE void copy_by_block(const std::byte* source, int count, Staged* row) const {
    const Centering center = center_;
    const int64_t stride = args_.input.channel_stride, pitch = tiling_.pixel_pitch;
    const auto width = static_cast<int64_t>(columns_.size());
    for (int next_channel = 0; next_channel < count; next_channel += kPanel) {
      const int64_t channel = overlapped_start(next_channel, kPanel, count);
      for (int64_t next = 0; next < width; next += kRun) {
        const Column column = columns_[overlapped_start(next, kRun, width)];
        std::byte block[kPanel * kRun];
        for (int64_t lane = 0; lane < kPanel; ++lane) {
          std::memcpy(block + lane * kRun, source + (channel + lane) * stride + column.source,
                      kRun);
        }
        transpose<kPanel>(block);
        for (int64_t x = 0; x < kRun; ++x) {
          copy_panel(center, block + x * kPanel, row + column.staged + x * pitch + channel);
        }
      }
    }
  }

  HIGHWAY_INLINE void copy_by_channel(const std::byte* source, Range channels, Staged* row) const {
    const Centering center = center_;
    for (int channel = channels.first; channel < channels.end(); ++channel, ++row) {
      const std::byte* from = source + channel / repeats_ * args_.input.channel_stride;
      for (const Column column : columns_) row[column.staged] = center(from[column.source]);
    }
  }

  const ConvolveArgs& args_;
  const Layout& layout_;
  const Tiling& tiling_;
  Centering center_;
  Staged zero_;
  int repeats_;
  std::vector<Line> lines_;
  std::vector<Column> columns_;
  std::vector<int64_t> padding_;  // the other slots' offsets in a staged row
};

}  // namespace highway_ext::int8::cpu
