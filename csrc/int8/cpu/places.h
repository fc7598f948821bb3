// Copies one panel's channels of a tile, as [pixels, kPanel], to the output or from the residual.
#pragma once

#include <cstring>
#include <type_traits>

#include "int8/cpu/tiling.h"
#include "int8/cpu/transpose.h"

namespace highway_ext::int8::cpu {

class Places {
 public:
  explicit Places(const TypedImages& images) : images_(images) {}

  void find(const Task& task) {
    pixels_ = task.pixels();
    columns_ = task.columns.count;
    int64_t* offset = offsets_;
    for (int image = task.images.first; image < task.images.end(); ++image) {
      for (int y = task.rows.first; y < task.rows.end(); ++y) {
        for (int x = task.columns.first; x < task.columns.end(); ++x) {
          *offset++ = images_.index(image, 0, y, x);
        }
      }
    }
  }

  template <typename T>
  HIGHWAY_INLINE void read(Range channels, T* tile) const {
    move</*kWrites=*/false, sizeof(T)>(channels, reinterpret_cast<std::byte*>(tile));
  }

  template <typename T>
  HIGHWAY_INLINE void write(Range channels, T* tile) const {
    move</*kWrites=*/true, sizeof(T)>(channels, reinterpret_cast<std::byte*>(tile));
  }

 private:
  template <bool kWrites>
  static HIGHWAY_INLINE void copy(void* ours, void* theirs, size_t size) {
    kWrites ? std::memcpy(theirs, ours, size) : std::memcpy(ours, theirs, size);
  }

  template <bool kWrites, int64_t kSize>
  HIGHWAY_INLINE void move(Range channels, std::byte* tile) const {
    const int64_t stride = images_.channel_stride * kSize, pixels = pixels_;
    std::byte* data = images_.data + channels.first * stride;
    if (channels.count == kPanel && stride == kSize) {
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        copy<kWrites>(tile + pixel * kPanel * kSize, data + offsets_[pixel] * kSize,
                      kPanel * kSize);
      }
    } else if (channels.count == kPanel && images_.column_stride == 1 && columns_ >= kRun) {
      for (int64_t row = 0; row < pixels; row += columns_) {
        for (int64_t next = 0; next < columns_; next += kRun) {
          const int64_t pixel = row + overlapped_start(next, kRun, columns_);
          move_block<kWrites, kSize>(tile + pixel * kPanel * kSize, data + offsets_[pixel] * kSize,
                                     stride);
        }
      }
    } else {
      for (int lane = 0; lane < channels.count; ++lane, data += stride, tile += kSize) {
        for (int64_t pixel = 0; pixel < pixels; ++pixel) {
          copy<kWrites>(tile + pixel * kPanel * kSize, data + offsets_[pixel] * kSize, kSize);
        }
      }
    }
  }

  template <bool kWrites, int64_t kSize>
  static HIGHWAY_INLINE void move_block(std::byte* tile, std::byte* data, int64_t stride) {
    using Bits =
        std::conditional_t<kSize == 1, uint8_t, std::conditional_t<kSize == 2, uint16_t, uint32_t>>;
    Bits block[kPanel * kRun];
    if constexpr (kWrites) {
      std::memcpy(block, tile, sizeof(block));
      transpose<kRun>(block);
    }
    for (int64_t lane = 0; lane < kPanel; ++lane) {
      copy<kWrites>(block + lane * kRun, data + lane * stride, kRun * kSize);
    }
    if constexpr (!kWrites) {
      transpose<kPanel>(block);
      std::memcpy(tile, block, sizeof(block));
    }
  }

  const TypedImages& images_;
  int pixels_ = 0, columns_ = 0;
  int64_t offsets_[kMaxTilePixels];
};

}  // namespace highway_ext::int8::cpu
