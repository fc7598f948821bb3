// Gathers the inputs that a tile's pixels multiply in a chunk of steps: one row for each step.
#pragma once

#include "conv/cpu/sums.h"

namespace highway_ext::conv::cpu {

template <typename T, typename Sum>
class Operands {
 public:
  explicit Operands(const ConvolveArgs& args)
      : args_(args),
        taps_(args.weight.height * args.weight.width),
        pixel_stride_(args.input.column_stride * args.stride.x) {}

  const Row<Sum>* rows() const { return rows_; }

  // Starts a tile. Its rows will be `padded` long, with zeros past the last pixel.
  void begin(Range pixels, int padded) {
    const Images& output = args_.output;
    padded_ = padded;
    line_count_ = 0;
    for (int pixel = pixels.first; pixel < pixels.end;) {
      const int row = pixel / output.width, x = pixel % output.width;
      const int count = std::min(output.width - x, pixels.end - pixel);
      lines_[line_count_++] = {
          row / output.height, row % output.height, {x, x + count}, pixel - pixels.first - x};
      pixel += count;
    }
  }

  // Here the steps are numbered across all groups, so that one chunk may hold several groups.
  HIGHWAY_INLINE void gather(Range steps) {
    for (int row = 0; row < std::min(taps_, steps.size()); ++row) {
      const int step = steps.first + row;
      gather_tap(step % taps_, {reinterpret_cast<const T*>(args_.input.data) +
                                    step / taps_ * args_.input.channel_stride,
                                rows_ + row, ceil_div(steps.size() - row, taps_)});
    }
  }

 private:
  // The tile's part of one row of the output.
  struct Line {
    int image, y;
    Range columns;
    int origin;  // where column 0 would be in the tile

    HIGHWAY_INLINE Range in_tile(Range part) const {
      return {origin + part.first, origin + part.end};
    }
  };

  // The chunk's input channels at one tap. Their rows are as far apart as the filter has taps.
  struct Planes {
    const T* input;
    Row<Sum>* rows;
    int count;
  };

  // Pixels of the tile whose inputs are evenly spaced, from `offset`.
  struct Run {
    Range pixels;
    int64_t offset;
  };

  HIGHWAY_INLINE void gather_tap(int tap, const Planes& planes) {
    const Images& input = args_.input;
    const Pair shift{tap / args_.weight.width * args_.dilation.y - args_.padding.y,
                     tap % args_.weight.width * args_.dilation.x - args_.padding.x};
    const Range inside{ceil_div(std::max(-shift.x, 0), args_.stride.x),
                       ceil_div(std::max(input.width - shift.x, 0), args_.stride.x)};

    // Lines that continue each other in memory are copied as one, and the padding between them is
    // cleared afterwards.
    Range gaps[kTilePixels<Sum> + 1];
    int gap_count = 0;
    Run run{};
    for (int i = 0; i < line_count_; ++i) {
      const Line& line = lines_[i];
      const int y = line.y * args_.stride.y + shift.y;
      const Range columns = line.columns.within(inside);
      if (y < 0 || y >= input.height || columns.size() <= 0) continue;
      const Run next{line.in_tile(columns),
                     input.index(line.image, 0, y, columns.first * args_.stride.x + shift.x)};
      if (next.pixels.first > run.pixels.end) {
        gaps[gap_count++] = {run.pixels.end, next.pixels.first};
      }
      if (run.pixels.size() > 0 &&
          next.offset == run.offset + (next.pixels.first - run.pixels.first) * pixel_stride_) {
        run.pixels.end = next.pixels.end;
      } else {
        copy(run, planes);
        run = next;
      }
    }
    copy(run, planes);
    gaps[gap_count++] = {run.pixels.end, padded_};
    for (int i = 0; i < gap_count; ++i) clear(gaps[i], planes);
  }

  HIGHWAY_INLINE void copy(const Run& run, const Planes& planes) const {
    const int64_t count = run.pixels.size(), channel_stride = args_.input.channel_stride;
    if (count == 0) return;
    if (pixel_stride_ == 1) return copy_rows(run, planes, 1);
    if (pixel_stride_ == 2) return copy_rows(run, planes, 2);
    if (channel_stride > pixel_stride_ || planes.count < 8) {
      return copy_rows(run, planes, pixel_stride_);
    }
    for (int64_t i = 0; i < count; ++i) {
      const T* source = planes.input + run.offset + i * pixel_stride_;
      for (int64_t plane = 0; plane < planes.count; ++plane) {
        planes.rows[plane * taps_].pixels[run.pixels.first + i] = source[plane * channel_stride];
      }
    }
  }

  // A constant stride lets the compiler vectorize.
  HIGHWAY_INLINE void copy_rows(const Run& run, const Planes& planes, int64_t stride) const {
    const int64_t count = run.pixels.size();
    for (int64_t plane = 0; plane < planes.count; ++plane) {
      const T* __restrict source = planes.input + run.offset + plane * args_.input.channel_stride;
      Sum* __restrict row = planes.rows[plane * taps_].pixels + run.pixels.first;
      for (int64_t i = 0; i < count; ++i) row[i] = source[i * stride];
    }
  }

  HIGHWAY_INLINE void clear(Range pixels, const Planes& planes) const {
    for (int pixel = pixels.first; pixel < pixels.end; ++pixel) {
      for (int64_t plane = 0; plane < planes.count; ++plane) {
        planes.rows[plane * taps_].pixels[pixel] = 0;
      }
    }
  }

  Row<Sum> rows_[kChunkSteps];
  Line lines_[kTilePixels<Sum>];
  const ConvolveArgs& args_;
  int taps_;
  int64_t pixel_stride_;
  int line_count_ = 0;
  int padded_ = 0;
};

}  // namespace highway_ext::conv::cpu
