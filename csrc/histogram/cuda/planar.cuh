// Copies interleaved rows, as channels-last memory has them, into contiguous ones and back.
//
// A kernel that reads one row at a time would use a few bytes of each sector that it loads. For one
// that makes many passes, two transpositions cost less.
#pragma once

#include "histogram/args.h"
#include "histogram/cuda/paths.h"

namespace highway_ext::histogram::cuda {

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

// Calls `match` with arguments whose input and output are not interleaved.
template <typename Match>
void with_planar_rows(MatchArgs args, const Context& context, Match match) {
  Samples output = args.input;
  output.values = args.output;
  const PlanarRows input(args.input, context);
  const bool in_place =
      input.is_copy() && output.interleaved() > 1 && output.values.type == args.input.values.type;
  const PlanarRows results = in_place ? input : PlanarRows(output, context, /*fills=*/false);
  args.input = input.samples;
  args.output = results.samples.values;
  match(args);
  if (results.is_copy()) transpose(output, args.output, /*to_planar=*/false, context);
}

}  // namespace highway_ext::histogram::cuda
