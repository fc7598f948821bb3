#include "int8/joining_in_place.h"

#include <algorithm>

namespace highway_ext::int8 {
namespace {

using layers::JoinArgs;

// A buffer moves only by whole vectors, so that every kernel can treat it as before.
constexpr int kVector = 16;

JoinArgs* join_of(Call& call) {
  auto* layer = std::get_if<layers::Layer>(&call.work);
  return layer != nullptr ? std::get_if<JoinArgs>(layer) : nullptr;
}

const Operand& operand_of(Call& call, const TypedImages& images) {
  return *std::find_if(call.operands.begin(), call.operands.end(), [&](const Operand& operand) {
    return operand.is_images && &call.images(operand) == &images;
  });
}

class Placer {
 public:
  explicit Placer(Recording& recording) : recording_(recording) {
    for (size_t i = 0; i < recording.buffers.size(); ++i) {
      const Buffer& buffer = recording.buffers[i];
      homes_.push_back({i, 0});
      is_movable_.push_back(buffer.kind == Buffer::Kind::kInner && buffer.sizes.size() == 4 &&
                            pitch(i) % kVector == 0);
    }
    for (Call& call : recording.calls) {
      for (const Operand& operand : call.operands) {
        if (!is_movable_[operand.buffer] || covers(call, operand)) continue;
        is_movable_[operand.buffer] = false;
      }
    }
  }

  // A later concatenation comes first, so that the home of each one's result is already known.
  void place(Call& call, const JoinArgs& join) {
    const Operand& output = operand_of(call, join.output);
    if (!covers(call, output) || pitch(output.buffer) % kVector != 0 ||
        recording_.buffers[output.buffer].bytes > layers::kMaxElements) {
      return;
    }
    follow_inputs(call, join, output.buffer);
    for (int i = 0; i < join.count; ++i) {
      const Operand& input = operand_of(call, join.pieces[i].images);
      const int64_t start = join.pieces[i].first - input.offset;
      if (!can_move(input.buffer) || start % kVector != 0) continue;
      int64_t copied = 0;  // Chunks of one tensor may be joined again.
      for (int j = 0; j < join.count; ++j) {
        const layers::Piece& piece = join.pieces[j];
        const Operand& other = operand_of(call, piece.images);
        const bool is_alike = other.buffer == input.buffer && piece.first - other.offset == start;
        copied += is_alike && join.copies(piece) ? piece.images.channels : 0;
      }
      if (copied != pitch(input.buffer)) continue;
      homes_[input.buffer] = {homes_[output.buffer].buffer, homes_[output.buffer].channel + start};
    }
  }

  void move_operands(Call& call) const {
    for (Operand& operand : call.operands) {
      const Home home = homes_[operand.buffer];
      if (home.buffer == operand.buffer) continue;
      operand.buffer = home.buffer;
      operand.offset += home.channel;
      TypedImages& images = call.images(operand);
      images.column_stride = pitch(home.buffer);
      images.row_stride = images.column_stride * images.width;
      images.batch_stride = images.row_stride * images.height;
    }
  }

 private:
  struct Home {
    size_t buffer;
    int64_t channel;
  };

  int64_t pitch(size_t buffer) const { return recording_.buffers[buffer].sizes.back(); }
  bool can_move(size_t buffer) const {
    return is_movable_[buffer] && homes_[buffer].buffer == buffer;
  }

  // Whether the operand is some channels of every pixel of an 8-bit buffer, in order.
  bool covers(Call& call, const Operand& operand) const {
    if (!operand.is_images) return false;
    const TypedImages& images = call.images(operand);
    const int64_t pixel = pitch(operand.buffer), row = pixel * images.width,
                  image = row * images.height;
    return is_byte(images.type) && operand.offset + images.channels <= pixel &&
           image * images.batch == recording_.buffers[operand.buffer].bytes &&
           images.channel_stride == 1 && (images.width == 1 || images.column_stride == pixel) &&
           (images.height == 1 || images.row_stride == row) &&
           (images.batch == 1 || images.batch_stride == image);
  }

  // If all the inputs already lie side by side, as in a dense block, the result is those channels.
  void follow_inputs(Call& call, const JoinArgs& join, size_t result) {
    std::optional<Home> shared;
    int64_t channels = 0;
    for (int i = 0; i < join.count; ++i) {
      const layers::Piece& piece = join.pieces[i];
      const Operand& input = operand_of(call, piece.images);
      const Home home{homes_[input.buffer].buffer,
                      homes_[input.buffer].channel + input.offset - piece.first};
      if (!join.copies(piece) || home.buffer == input.buffer || home.channel % kVector != 0) return;
      if (shared && (shared->buffer != home.buffer || shared->channel != home.channel)) return;
      shared = home;
      channels += piece.images.channels;
    }
    if (shared && can_move(result) && channels == pitch(result)) homes_[result] = *shared;
  }

  Recording& recording_;
  std::vector<Home> homes_;
  std::vector<bool> is_movable_;
};

// Drops the pieces that would be copied onto themselves.
void drop_idle_pieces(Call& call, JoinArgs& join) {
  const Operand output = operand_of(call, join.output);
  for (int i = join.count - 1; i >= 0; --i) {
    layers::Piece &piece = join.pieces[i], &last = join.pieces[join.count - 1];
    const Operand& input = operand_of(call, piece.images);
    if (!join.copies(piece) || input.buffer != output.buffer ||
        input.offset != output.offset + piece.first) {
      continue;
    }
    // The last piece takes this one's place.
    const Operand& moved = operand_of(call, last.images);
    call.operands[&input - call.operands.data()] = {input.field, true, moved.buffer, moved.offset};
    call.operands.erase(call.operands.begin() + (&moved - call.operands.data()));
    piece = last;
    --join.count;
  }
}

}  // namespace

void join_in_place(Recording& recording) {
  std::vector<Call>& calls = recording.calls;
  Placer placer(recording);
  for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
    if (const JoinArgs* join = join_of(*call)) placer.place(*call, *join);
  }
  for (Call& call : calls) {
    placer.move_operands(call);
    if (JoinArgs* join = join_of(call)) drop_idle_pieces(call, *join);
  }
  const auto is_idle = [](Call& call) {
    return join_of(call) != nullptr && join_of(call)->count == 0;
  };
  calls.erase(std::remove_if(calls.begin(), calls.end(), is_idle), calls.end());
}

}  // namespace highway_ext::int8
