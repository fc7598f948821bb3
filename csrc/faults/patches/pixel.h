// The work for a few channels of one wanted pixel, on either device. Values are copied as bits.
#pragma once

#include "faults/patches/args.h"

namespace highway_ext::faults::patches {

// The loads of this many channels are in flight together.
inline constexpr int kRun = 8;

struct Channels {
  int first, end;
};

// One pixel's channels.
template <typename Bits>
struct Column {
  Bits* data;
  int64_t stride;

  HIGHWAY_INLINE Bits& operator[](int channel) const { return data[channel * stride]; }
};

template <typename Bits>
HIGHWAY_INLINE Column<Bits> column_of(const Images& images, int image, Pair place) {
  return {reinterpret_cast<Bits*>(images.data) + images.index(image, 0, place.y, place.x),
          images.channel_stride};
}

template <typename Bits>
HIGHWAY_INLINE Column<Bits> column_of(const Images& blocks, int pixel) {
  return column_of<Bits>(blocks, pixel / blocks.width, {0, pixel % blocks.width});
}

// Returns a version's pixel, from its box or from the clean image. Outside the image, data is null.
template <typename Bits>
HIGHWAY_INLINE Column<Bits> find(const Patches& patches, const Version& version, Pair place) {
  const auto is_within = [](int y, int x, int height, int width) {
    return y >= 0 && y < height && x >= 0 && x < width;
  };
  if (!is_within(place.y, place.x, patches.clean.height, patches.clean.width)) return {nullptr, 0};
  const Box& box = version.held;
  const int y = place.y - box.top, x = place.x - box.left;
  return is_within(y, x, box.height, box.width)
             ? column_of<Bits>(patches.pixels, box.first_pixel + y * box.width + x)
             : column_of<Bits>(patches.clean, version.image, place);
}

// Gathers one window. A spare pixel at the end of the output is filled with the padding value.
template <typename Bits>
HIGHWAY_INLINE void gather_pixel(const GatherArgs& args, int pixel, Channels channels) {
  const Window& window = args.window;
  const Version version = args.patches.versions[args.patches.owner_of(pixel)];
  const bool is_wanted = version.wanted.holds(pixel);
  const Pair place = is_wanted ? version.wanted.place_of(pixel) : Pair{0, 0};
  const Column<Bits> taps = column_of<Bits>(args.output, pixel);
  Column<Bits> target{taps.data, taps.stride * window.taps()};
  for (int y = 0; y < window.size.y; ++y) {
    for (int x = 0; x < window.size.x; ++x, target.data += taps.stride) {
      const Column<Bits> source =
          find<Bits>(args.patches, version,
                     {place.y * window.stride.y - window.padding.y + y * window.dilation.y,
                      place.x * window.stride.x - window.padding.x + x * window.dilation.x});
      const auto read = [&](int channel) {
        return is_wanted && source.data ? source[channel] : static_cast<Bits>(window.outside);
      };
      int channel = channels.first;
      for (; channel + kRun <= channels.end; channel += kRun) {
        Bits values[kRun];
        HIGHWAY_UNROLL
        for (int i = 0; i < kRun; ++i) values[i] = read(channel + i);
        HIGHWAY_UNROLL
        for (int i = 0; i < kRun; ++i) target[channel + i] = values[i];
      }
      for (; channel < channels.end; ++channel) target[channel] = read(channel);
    }
  }
}

// If the pixel differs from the clean one, calls `raise(extent, value)` for each side of the box.
template <typename Bits, typename Raise>
HIGHWAY_INLINE void compare_pixel(const CompareArgs& args, int pixel, Channels channels,
                                  Raise raise) {
  const Patches& patches = args.patches;
  const int owner = patches.owner_of(pixel);
  const Version version = patches.versions[owner];
  if (!version.wanted.holds(pixel)) return;
  const Pair place = version.wanted.place_of(pixel);
  const Column<Bits> found = find<Bits>(patches, version, place);
  const Column<Bits> clean = column_of<Bits>(patches.clean, version.image, place);

  // A fault that has spread shows in the first few channels.
  Bits changed = 0;
  int channel = channels.first;
  for (; changed == 0 && channel + kRun <= channels.end; channel += kRun) {
    HIGHWAY_UNROLL
    for (int i = 0; i < kRun; ++i) changed |= found[channel + i] ^ clean[channel + i];
  }
  for (; changed == 0 && channel < channels.end; ++channel) {
    changed = found[channel] ^ clean[channel];
  }
  if (changed == 0) return;

  int* extents = args.extents + int64_t{owner} * 4;
  raise(extents[0], patches.clean.height - place.y);
  raise(extents[1], patches.clean.width - place.x);
  raise(extents[2], place.y + 1);
  raise(extents[3], place.x + 1);
}

// Calls `function` with an unsigned integer of 2, 4 or 8 bytes.
template <typename Function>
void with_bits(int bytes, Function function) {
  if (bytes == 2) return function(uint16_t{});
  if (bytes == 4) return function(uint32_t{});
  function(uint64_t{});
}

}  // namespace highway_ext::faults::patches
