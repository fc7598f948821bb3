// Copies interleaved rows, as channels-last memory has them, into contiguous ones and back.
//
// A kernel that reads one row at a time would use a few bytes of each sector that it loads. For one
// that makes many passes, two transpositions cost less.
#pragma once

#include "common/cuda/numeric.cuh"
#include "histogram/args.h"
#include "histogram/cuda/paths.h"

namespace highway_ext::histogram::cuda {

inline constexpr int kSide = 4;

// Whether interleaved rows are made of aligned *squares*, of kSide rows by kSide samples.
bool has_squares(const Samples& interleaved);

// The compiler may split an assignment into a store for each element, but not these.
template <typename T>
__device__ __forceinline__ void store_whole(Vector<T, kSide>& global,
                                            const Vector<T, kSide>& side) {
  using Word = std::conditional_t<sizeof(side) == sizeof(uint2), uint2, uint4>;
  constexpr int kWords = sizeof(side) / sizeof(Word);
  const auto words = bit_cast<Vector<Word, kWords>>(side);
#pragma unroll
  for (int i = 0; i < kWords; ++i) __stwb(reinterpret_cast<Word*>(&global) + i, words[i]);
}

// Holds some rows in contiguous memory, if they are interleaved. Otherwise it only describes them.
class PlanarRows {
 public:
  // Without `fills`, the memory is left for results.
  PlanarRows(const Samples& given, const Context& context, bool fills = true);

  bool is_copy() const { return memory_ != nullptr; }

  Samples samples;

 private:
  std::shared_ptr<char> memory_;
};

// Copies between interleaved rows and contiguous ones of the same type.
void transpose(const Samples& interleaved, const View& planar, bool to_planar,
               const Context& context);

// Calls `match` with arguments whose input and output are not interleaved. Without `copies_back`,
// that output is only room to work in, and `match` writes the real one.
template <typename Match>
void with_planar_rows(MatchArgs args, const Context& context, Match match,
                      bool copies_back = true) {
  Samples output = args.input;
  output.values = args.output;
  const PlanarRows input(args.input, context);
  const bool in_place =
      input.is_copy() && output.interleaved() > 1 && output.values.type == args.input.values.type;
  const PlanarRows results = in_place ? input : PlanarRows(output, context, /*fills=*/false);
  args.input = input.samples;
  args.output = results.samples.values;
  match(args);
  if (results.is_copy() && copies_back)
    transpose(output, args.output, /*to_planar=*/false, context);
}

}  // namespace highway_ext::histogram::cuda
