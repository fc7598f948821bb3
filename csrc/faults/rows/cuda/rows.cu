// A block takes one piece of one row. The first pieces of all the rows come before any second one,
// so a comparison skips most of a row in which a difference has been found. Blocks share only that
// flag.
#include "common/cuda/context.h"
#include "common/cuda/launch.cuh"
#include "faults/rows/args.h"

namespace highway_ext::faults::rows::cuda {
namespace {

constexpr int kThreads = 256, kWordsAThread = 8, kPieceWords = kThreads * kWordsAThread;

template <typename Word>
class Piece {
 public:
  __device__ explicit Piece(const Rows& rows)
      : number(blockIdx.x % rows.count),
        first_(int64_t{blockIdx.x / rows.count} * kPieceWords + threadIdx.x),
        words_(rows.row_bytes / sizeof(Word)) {}

  __device__ void load(const std::byte* row, Word (&words)[kWordsAThread]) const {
#pragma unroll
    for (int i = 0; i < kWordsAThread; ++i) {
      words[i] = place(i) < words_ ? reinterpret_cast<const Word*>(row)[place(i)] : Word{};
    }
  }

  __device__ void store(std::byte* row, const Word (&words)[kWordsAThread]) const {
#pragma unroll
    for (int i = 0; i < kWordsAThread; ++i) {
      if (place(i) < words_) reinterpret_cast<Word*>(row)[place(i)] = words[i];
    }
  }

  const int number;

 private:
  __device__ int64_t place(int i) const { return first_ + i * kThreads; }

  int64_t first_, words_;
};

__device__ uint32_t changed_bits(uint32_t a, uint32_t b) { return a ^ b; }
__device__ uint32_t changed_bits(uint4 a, uint4 b) {
  return (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
}

template <typename Word>
__global__ void __launch_bounds__(kThreads) gather_rows(const GatherArgs args) {
  const Piece<Word> piece(args.rows);
  Word words[kWordsAThread];
  piece.load(args.rows.row_of(piece.number), words);
  piece.store(args.output + piece.number * args.rows.row_bytes, words);
}

template <typename Word>
__global__ void __launch_bounds__(kThreads) compare_rows(const CompareArgs args) {
  const Piece<Word> piece(args.rows);
  if (__ldcg(args.differs + piece.number) != 0) return;
  Word found[kWordsAThread], clean[kWordsAThread];
  piece.load(args.rows.row_of(piece.number), found);
  piece.load(args.rows.clean_of(piece.number), clean);
  uint32_t changed = 0;
#pragma unroll
  for (int i = 0; i < kWordsAThread; ++i) changed |= changed_bits(found[i], clean[i]);
  if (changed != 0) args.differs[piece.number] = 1;
}

// Calls `launch(word, blocks)` with the widest word that every row starts on.
template <typename Function>
void with_word(const Rows& rows, Function launch) {
  const auto run = [&](auto word) {
    launch(word, ceil_div(rows.row_bytes, kPieceWords * sizeof(word)) * rows.count);
  };
  const uintptr_t bits = reinterpret_cast<uintptr_t>(rows.clean) |
                         reinterpret_cast<uintptr_t>(rows.rows) | rows.row_bytes;
  if (bits % 16 == 0) return run(uint4{});
  if (bits % 4 == 0) return run(uint32_t{});
  run(uint8_t{});
}

}  // namespace

void gather(const GatherArgs& args, const CudaContext& context) {
  with_word(args.rows, [&](auto word, int64_t blocks) {
    Launch(blocks, kThreads, context.stream).run(gather_rows<decltype(word)>, args);
  });
}

void compare(const CompareArgs& args, const CudaContext& context) {
  with_word(args.rows, [&](auto word, int64_t blocks) {
    Launch(blocks, kThreads, context.stream).run(compare_rows<decltype(word)>, args);
  });
}

}  // namespace highway_ext::faults::rows::cuda
