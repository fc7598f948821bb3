#include "rnn/lanes_cuda.h"

#include <mutex>
#include <unordered_map>
#include <vector>

namespace highway_ext::rnn::on_gpu {
namespace {

// Each stream keeps its partners, so that a layer meets no more of the user's streams than those.
c10::cuda::CUDAStream partner_of(c10::cuda::CUDAStream stream, size_t index) {
  static std::unordered_map<c10::cuda::CUDAStream, std::vector<c10::cuda::CUDAStream>> partners;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::vector<c10::cuda::CUDAStream>& own = partners[stream];
  while (own.size() <= index) {
    own.push_back(c10::cuda::getStreamFromPool(stream.priority(), stream.device_index()));
  }
  return own[index];
}

}  // namespace

Lanes::~Lanes() {
  try {
    join();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the first error is on its way.
  }
}

void Lanes::fork(int count) {
  event_.record(streams_[0]);
  for (int lane = 1; lane < count; ++lane) {
    streams_.push_back(partner_of(streams_[0], lane - 1));
    event_.block(streams_.back());
  }
}

void Lanes::join() {
  lane_ = 0;
  for (; is_forked(); streams_.pop_back()) wait(0, streams_.size() - 1);
}

void Lanes::wait(size_t waiting, size_t awaited) {
  event_.record(streams_[awaited]);
  event_.block(streams_[waiting]);
}

}  // namespace highway_ext::rnn::on_gpu
