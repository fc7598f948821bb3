// The C++ interface, as a program sees it. It is one file, since libtorch's headers take most of
// the time to compile.
#include <ATen/core/dispatch/Dispatcher.h>
#include <highway_ext/highway_ext.h>
#include <torch/autograd.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/rnn.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <sstream>

#include "harness.h"

namespace {

using harness::close;
using highway_ext::Conv2dCuda;
using torch::Tensor;
using torch::nn::Conv2dOptions;

Tensor noise(at::IntArrayRef shape, torch::Device device) {
  return torch::randn(shape, torch::kDouble).to(device);
}

Tensor random_bytes(at::IntArrayRef shape, at::ScalarType dtype, torch::Device device) {
  return torch::randint(256, shape, torch::kByte).view(dtype).to(device);
}

Conv2dCuda on(torch::Device device, Conv2dCuda conv) {
  conv->to(device, torch::kDouble);
  return conv;
}

TEST(the_operators_are_registered) {
  for (const std::string name : {"rnn", "histogram_match", "int8_conv2d"}) {
    EXPECT(c10::Dispatcher::singleton().findSchema({"highway_ext::" + name, ""}).has_value());
  }
}

TEST(the_argument_list_has_its_order_and_defaults) {
  EXPECT(c10::str(Conv2dCuda(3, 4, 6, 0)) ==
         "highway_ext::Conv2dCuda(4, 6, kernel_size=[3, 3], stride=[1, 1])");
  EXPECT(c10::str(Conv2dCuda(3, 14, 21, 1, 2, 5, 7, "ReFlect", false)) ==
         "highway_ext::Conv2dCuda(14, 21, kernel_size=[3, 3], stride=[5, 5], padding=[1, 1], "
         "dilation=[2, 2], groups=7, bias=false, padding_mode=kReflect)");
}

TEST(every_padding_gives_the_output_and_gradients_of_a_padded_convolution) {
  struct Case {
    Conv2dOptions::padding_t padding;
    std::vector<int64_t> sides;  // left, right, top, bottom
    int64_t stride;
  };
  const torch::ExpandingArray<2> kernel{2, 3}, dilation{1, 2}, uneven{2, 1};
  for (const std::string mode : {"zeros", "reflect", "replicate", "circular"}) {
    for (const Case& given : {Case{uneven, {1, 1, 2, 2}, 2}, Case{torch::kSame, {2, 2, 0, 1}, 1},
                              Case{torch::kValid, {0, 0, 0, 0}, 1}}) {
      Conv2dCuda conv =
          on(device, Conv2dCuda(kernel, 4, 6, given.padding, dilation, given.stride, 2, mode));
      const Tensor input = noise({2, 4, 7, 9}, device).requires_grad_();
      const Tensor padded = at::pad(input, given.sides, mode == "zeros" ? "constant" : mode);
      const Tensor expected =
          at::conv2d(padded, conv->weight, conv->bias, given.stride, "valid", dilation, 2);
      const Tensor output = conv(input), grad = torch::randn_like(expected);
      EXPECT(close(output, expected));
      EXPECT(close(conv(input[1]), expected[1]));
      const std::vector<Tensor> leaves{input, conv->weight, conv->bias};
      const auto ours = torch::autograd::grad({output}, leaves, {grad});
      const auto theirs = torch::autograd::grad({expected}, leaves, {grad});
      for (size_t i = 0; i < leaves.size(); ++i) EXPECT(close(ours[i], theirs[i]));
    }
  }
}

TEST(the_module_gives_the_bits_of_our_convolution_on_the_cpu) {
  Conv2dCuda conv(Conv2dOptions(40, 8, 3).bias(false));
  const Tensor input = torch::randn({2, 40, 9, 9});
  const Tensor expected = highway_ext::conv2d(input, conv->weight);
  conv->to(device);
  EXPECT(conv(input.to(device)).cpu().equal(expected));
}

TEST(faults_strike_the_bits_that_they_name) {
  using highway_ext::Fault;
  using Site = Fault::Site;
  const Tensor input = torch::ones({4, 3, 1, 1}, device),
               weight = torch::ones({1, 3, 1, 1}, device);
  const auto struck = [&](const std::vector<Fault>& faults) {
    return highway_ext::conv2d(input, weight, {}, 1, "Valid", 1, 1, faults).flatten();
  };
  // Clean, the sum is 1, 2 and 3 after the three steps.
  const std::vector<Fault> faults{
      {Site::kAccumulator, {0, 0, 0}, {31}, Fault::Kind::kFlip, {}, /*step=*/1, /*image=*/0},
      {Site::kWeight, {0, 2, 0, 0}, {23}, Fault::Kind::kStuckAt0, {}, {}, /*image=*/1},
      {Site::kInputOperand, {0, 0, 0}, {}, Fault::Kind::kValue, 10, /*step=*/0, /*image=*/2}};
  EXPECT(struck(faults).cpu().equal(torch::tensor({-1.0F, 2.5F, 12.0F, 3.0F})));
  EXPECT(struck({{Site::kOutput, {0, 0, 0}, {31}}}).eq(-3).all().item<bool>());
  EXPECT(struck({}).eq(3).all().item<bool>());
  EXPECT_ERROR("inside the shape [1, 1, 1]", struck({{Site::kOutput, {0, 0, 1}, {0}}}));
  EXPECT_ERROR("has bits 0 to 31", struck({{Site::kOutput, {0, 0, 0}, {32}}}));
  EXPECT_ERROR("expects 4 numbers", struck({{Site::kWeight, {0}, {0}}}));
  EXPECT_ERROR("expects only bits", struck({{Site::kOutput, {0, 0, 0}, {}}}));
}

TEST(an_optimizer_steps_the_weight) {
  Conv2dCuda conv = on(device, Conv2dCuda(1, 1, 1, 0));
  const Tensor input = noise({2, 1, 3, 3}, device), before = conv->weight.clone();
  torch::optim::SGD optimizer(conv->parameters(), 0.5);
  conv(input).sum().backward();
  optimizer.step();
  EXPECT(close(conv->weight, before - 0.5 * input.sum()));
}

TEST(an_archive_loads_into_either_kind_of_convolution) {
  const Conv2dOptions options(2, 3, 3);
  const Conv2dCuda saved = on(device, Conv2dCuda(options));
  std::stringstream archive;
  torch::save(saved, archive);
  Conv2dCuda ours = on(device, Conv2dCuda(options));
  torch::load(ours, archive);
  EXPECT(close(ours->weight, saved->weight) && close(ours->bias, saved->bias));
  torch::nn::Conv2d theirs(options);
  theirs->to(device, torch::kDouble);
  torch::load(theirs, archive.seekg(0));
  EXPECT(close(theirs->weight, saved->weight));
}

TEST(a_clone_is_a_conv2dcuda_with_parameters_of_its_own) {
  for (const bool bias : {true, false}) {
    Conv2dCuda conv = on(torch::kCPU, Conv2dCuda(3, 2, 4, 1, 1, 1, 1, "circular", bias));
    Conv2dCuda copy(std::dynamic_pointer_cast<highway_ext::Conv2dCudaImpl>(conv->clone(device)));
    EXPECT(!copy.is_empty() && copy->weight.device() == device && conv->weight.is_cpu());
    EXPECT(copy->weight.is_same(copy->parameters()[0]) && !copy->weight.is_alias_of(conv->weight));
    const Tensor input = noise({1, 2, 5, 5}, torch::kCPU), output = copy(input.to(device));
    EXPECT(close(output, conv(input)));
    output.sum().backward();
    EXPECT(copy->weight.grad().defined() && !conv->weight.grad().defined());
  }
}

struct Parent : torch::nn::Cloneable<Parent> {
  Parent() { Parent::reset(); }
  void reset() override { conv = register_module("conv", Conv2dCuda(3, 2, 4, 1)); }
  Conv2dCuda conv{nullptr};
};

TEST(a_container_clones_it) {
  torch::nn::Sequential model(Conv2dCuda(3, 2, 4, 1), torch::nn::ReLU());
  model->to(device, torch::kDouble);
  const auto copy = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(model->clone());
  const Tensor input = noise({1, 2, 5, 5}, device);
  EXPECT(copy->ptr(0)->as<Conv2dCuda>() != nullptr);
  EXPECT(close(copy->forward(input), model->forward(input)));
  EXPECT(!copy->parameters()[0].is_alias_of(model->parameters()[0]));

  const Parent parent;
  const auto other = std::dynamic_pointer_cast<Parent>(parent.clone(device));
  EXPECT(close(other->conv->weight, parent.conv->weight));
  EXPECT(other->conv->weight.device() == device);
  EXPECT(other->conv->weight.is_same(other->parameters()[0]));
}

TEST(bad_options_of_the_module_are_named) {
  EXPECT_ERROR("kernel_size is 0 x 0, but at least 1", Conv2dCuda(0, 2, 4, 1));
  EXPECT_ERROR("in_channels is -2", Conv2dCuda(3, -2, 4, 1));
  EXPECT_ERROR("out_channels is 0", Conv2dCuda(3, 2, 0, 1));
  EXPECT_ERROR("padding is -1 x -1, but at least 0", Conv2dCuda(3, 2, 4, -1));
  EXPECT_ERROR("dilation is 0 x 0", Conv2dCuda(3, 2, 4, 1, 0));
  EXPECT_ERROR("stride is 0 x 0", Conv2dCuda(3, 2, 4, 1, 1, 0));
  EXPECT_ERROR("groups is 4, but a divisor of both", Conv2dCuda(3, 2, 4, 1, 1, 1, 4));
  EXPECT_ERROR("stride is 2 x 2, but padding 'same'", Conv2dCuda(3, 2, 4, torch::kSame, 1, 2));
  EXPECT_ERROR("padding_mode is 'wrap', but one of 'zeros', 'reflect'",
               Conv2dCuda(3, 2, 4, 1, 1, 1, 1, "wrap"));
  Conv2dCuda conv = on(device, Conv2dCuda(3, 2, 4, 1, 1, 1, 1, "reflect"));
  EXPECT_ERROR("input is undefined", conv(Tensor()));
  EXPECT_ERROR("[5, 7]", conv(noise({5, 7}, device)));
}

TEST(a_highway_layer_follows_the_formula_in_both_directions) {
  const int64_t hidden = 5;
  const Tensor input = noise({4, 2, 3}, device), lengths = torch::tensor({4, 2});
  const Tensor weight_ih = noise({6 * hidden, 3}, device), bias_ih = noise(6 * hidden, device);
  const Tensor weight_hh = noise({5 * hidden, hidden}, device), bias_hh = noise(5 * hidden, device);
  const Tensor h_0 = noise({2, hidden}, device), c_0 = noise({2, hidden}, device);
  for (const std::string direction : {"forward", "backward"}) {
    auto options = highway_ext::HighwayLSTMOptions().bias_ih(bias_ih).bias_hh(bias_hh);
    options.h_0(h_0).c_0(c_0).lengths(lengths).direction(direction);
    const auto [output, h_n, c_n] = highway_ext::highway_lstm(input, weight_ih, weight_hh, options);

    const Tensor expected = torch::zeros_like(output);
    for (int64_t row = 0; row < 2; ++row) {
      Tensor h = h_0[row], c = c_0[row];
      const auto length = lengths[row].item<int64_t>();
      for (int64_t i = 0; i < length; ++i) {
        const int64_t step = direction == "forward" ? i : length - 1 - i;
        const Tensor projected = (weight_ih.mv(input[step][row]) + bias_ih).view({6, hidden});
        const Tensor gates = projected.slice(0, 0, 5) + (weight_hh.mv(h) + bias_hh).view({5, -1});
        const Tensor open = gates.sigmoid();
        c = open[1] * c + open[0] * gates[2].tanh();
        h = open[4] * open[3] * c.tanh() + (1 - open[4]) * projected[5];
        expected[step][row].copy_(h);
      }
      EXPECT(close(h_n[row], h) && close(c_n[row], c));
    }
    EXPECT(close(output, expected));
  }
}

TEST(without_the_highway_a_step_is_that_of_an_lstm) {
  const Tensor input = noise({1, 2, 3}, device), zeros = input.new_zeros({2, 5});
  const Tensor weight_ih = noise({20, 3}, device), weight_hh = noise({20, 5}, device);
  const auto result = highway_ext::highway_lstm(input, weight_ih, weight_hh,
                                                highway_ext::HighwayLSTMOptions().highway(false));
  const auto [h, c] = at::lstm_cell(input[0], {zeros, zeros}, weight_ih, weight_hh);
  EXPECT(close(result.h_n, h) && close(result.c_n, c));
}

TEST(a_recurrent_stack_trains_as_libtorchs_layers_do) {
  const Tensor input = noise({5, 3, 4}, device).requires_grad_();
  const auto expect_same = [&](auto layer, const char* cell) {
    layer->to(device, torch::kDouble);
    std::vector<Tensor> sources = layer->parameters();
    const auto options = highway_ext::RecurrentStackOptions().cell(cell).direction("bidirectional");
    const Tensor found = highway_ext::recurrent_stack(input, sources, options).output;
    const Tensor expected = std::get<0>(layer->forward(input));
    EXPECT(close(found, expected));
    sources.push_back(input);
    const auto grads = torch::autograd::grad({found.square().sum()}, sources);
    const auto wanted = torch::autograd::grad({expected.square().sum()}, sources);
    EXPECT(std::equal(grads.begin(), grads.end(), wanted.begin(),
                      [](const Tensor& a, const Tensor& b) { return close(a, b); }));
  };
  using namespace torch::nn;
  expect_same(LSTM(LSTMOptions(4, 6).num_layers(2).bidirectional(true)), "lstm");
  expect_same(GRU(GRUOptions(4, 6).num_layers(2).bidirectional(true)), "gru");
}

TEST(a_highway_layer_has_a_first_derivative_and_refuses_a_second) {
  const Tensor input = noise({4, 2, 3}, device), weight_ih = noise({12, 3}, device);
  const Tensor weight_hh = noise({10, 2}, device).requires_grad_(), step = noise({10, 2}, device);
  const auto loss = [&](const Tensor& weight) {
    return highway_ext::highway_lstm(input, weight_ih, weight).output.sum();
  };
  const Tensor grad = torch::autograd::grad({loss(weight_hh)}, {weight_hh}, {}, true, true)[0];
  const Tensor rise = loss(weight_hh + 1e-6 * step) - loss(weight_hh - 1e-6 * step);
  EXPECT(torch::allclose((grad * step).sum(), rise / 2e-6, 1e-5, 1e-7));
  EXPECT_ERROR("not implemented", grad.sum().backward());
}

TEST(a_histogram_counts_by_its_options) {
  const Tensor x = torch::tensor({{1., 2., 3.}, {0., 0., 8.}}, device);
  EXPECT(highway_ext::histogram(x).counts.sizes() == at::IntArrayRef({256}));

  const auto [counts, low, high] =
      highway_ext::histogram(x, highway_ext::HistogramOptions().bins(4).dim({-1}));

  EXPECT(close(counts, torch::tensor({{1, 0, 1, 1}, {2, 0, 0, 1}})));
  EXPECT(close(low, x.amin(1).to(torch::kDouble)) && close(high, x.amax(1).to(torch::kDouble)));
  const auto options = highway_ext::HistogramOptions().bins(2).range({{0, 4}}).mask(x != 2);
  EXPECT(close(highway_ext::histogram(x, options).counts, torch::tensor({3, 1})));
  const auto without_zeros = highway_ext::HistogramOptions().bins(1).nodata(0);
  EXPECT(close(highway_ext::histogram(x, without_zeros).counts, torch::tensor({4})));
}

TEST(matching_follows_its_options) {
  using Options = highway_ext::MatchHistogramsOptions;
  const auto floats = [&](at::ArrayRef<float> values) { return torch::tensor(values).to(device); };
  const Tensor x = floats({4, 2, 2, 1}), reference = floats({10, 20, 30, 40});
  const auto gives = [&](const Options& options, at::ArrayRef<float> expected) {
    return close(highway_ext::match_histograms(x, reference, options), floats(expected));
  };
  EXPECT(gives({}, {40, 30, 30, 10}));
  EXPECT(gives(Options().strength(0.5), {22, 16, 16, 5.5}));
  EXPECT(gives(Options().nodata(2), {40, 2, 2, 20}));
  EXPECT(gives(Options().mask(x != 2), {40, 2, 2, 20}));
  EXPECT(gives(Options().reference_mask(reference == 20), {20, 20, 20, 20}));
  EXPECT(!gives(Options().bins(2), {40, 30, 30, 10}));
  const Tensor split = highway_ext::match_histograms(x, reference, Options().ties("split"));
  EXPECT(close(split.msort(), reference));
  const Tensor rows = highway_ext::match_histograms(floats({2, 1, 3, 4}).view({2, 2}),
                                                    reference.view({2, 2}), Options().dim({1}));
  EXPECT(close(rows.flatten(), floats({20, 10, 30, 40})));
}

TEST(matching_refuses_what_has_no_answer_unless_an_option_gives_one) {
  using Options = highway_ext::MatchHistogramsOptions;
  const Tensor x = torch::tensor({7, 3}, device);
  const Tensor fractions = torch::tensor({0.25F, 0.5F}, device), blank = fractions * NAN;
  EXPECT(close(highway_ext::match_histograms(x, fractions, Options().dtype(torch::kFloat)),
               fractions.flip(0)));
  EXPECT(close(highway_ext::match_histograms(x, blank, Options().empty("keep")), x));
  EXPECT_ERROR("empty is 'drop'", highway_ext::match_histograms(x, x, Options().empty("drop")));
  EXPECT_ERROR("dtype=", highway_ext::match_histograms(x.cpu(), fractions.cpu()));
  EXPECT_ERROR("every sample of reference", highway_ext::match_histograms(x.cpu(), blank.cpu()));
}

TEST(long_rows_of_bytes_match_as_wider_integers_do) {
  const Tensor x = random_bytes(700, torch::kByte, device);
  const Tensor reference = random_bytes(900, torch::kByte, device).floor_divide(3);
  EXPECT(close(highway_ext::match_histograms(x, reference).to(torch::kInt),
               highway_ext::match_histograms(x.to(torch::kInt), reference.to(torch::kInt))));
}

TEST(an_integer_convolution_is_exact_for_every_form_of_padding) {
  const Tensor input = random_bytes({2, 4, 7, 8}, torch::kByte, device);
  const Tensor weight = random_bytes({6, 2, 2, 3}, torch::kChar, device);
  const Tensor bias = torch::arange(6, device).to(torch::kInt), zero_points = bias.to(torch::kChar);
  const auto agrees = [&](const highway_ext::Int8Padding& padding, at::IntArrayRef sides,
                          int64_t stride) {
    auto options = highway_ext::Int8Conv2dOptions().bias(bias).padding(padding).stride(stride);
    options.dilation({1, 2}).groups(2).input_zero_point(7).weight_zero_point(zero_points);
    const Tensor expected =
        at::conv2d(at::pad(input.cpu().to(torch::kDouble) - 7, sides),
                   (weight.to(torch::kDouble) - zero_points.view({6, 1, 1, 1})).cpu(),
                   bias.cpu().to(torch::kDouble), stride, "valid", {1, 2}, 2);
    return close(highway_ext::int8_conv2d(input, weight, options), expected.to(torch::kInt));
  };
  EXPECT(agrees(0, {0, 0, 0, 0}, 1) && agrees("valid", {0, 0, 0, 0}, 2));
  EXPECT(agrees(1, {1, 1, 1, 1}, 2) && agrees("same", {2, 2, 0, 1}, 1));
  EXPECT(agrees({1, 2}, {2, 2, 1, 1}, 1) && agrees({0, 1, 2, 3}, {1, 3, 0, 2}, 1));
}

TEST(a_quantized_convolution_follows_its_options) {
  const Tensor image = torch::tensor({{{-8, 2, 4, 8}}}, device).to(torch::kChar);
  const Tensor one = image.new_ones({1, 1, 1, 1});

  auto options = highway_ext::QuantizedConv2dOptions(/*input_scale=*/0.5, /*weight_scale=*/4);
  const Tensor floats = highway_ext::quantized_conv2d(image, one, options.activation("relu"));
  const Tensor bytes = highway_ext::quantized_conv2d(image, one, options.output_scale(4));

  EXPECT(close(floats, torch::tensor({{{0., 4., 8., 16.}}})));
  EXPECT(close(bytes, torch::tensor({{{0, 1, 2, 4}}}, torch::kChar)));
  options.output_zero_point(torch::tensor(200, torch::kByte));
  options.residual(image).residual_scale(2).residual_zero_point(-2);
  EXPECT(close(highway_ext::quantized_conv2d(image, one, options),
               torch::tensor({{{200, 203, 205, 209}}}, torch::kByte)));
  const auto half = highway_ext::QuantizedConv2dOptions(1, 1).out_dtype(torch::kHalf);
  EXPECT(close(highway_ext::quantized_conv2d(image, one, half), image.to(torch::kHalf)));
}

TEST(a_function_without_a_derivative_refuses_to_lose_a_gradient) {
  const Tensor input = noise({4, 2, 3}, device), tracked = noise({10, 2}, device).requires_grad_();
  const Tensor one = input.new_ones({1, 1, 1, 1}, torch::kChar);
  const auto residual =
      highway_ext::QuantizedConv2dOptions(1, 1).residual(one.to(torch::kFloat).requires_grad_());
  EXPECT_ERROR("x requires grad", highway_ext::histogram(tracked));
  EXPECT_ERROR("x requires grad", highway_ext::match_histograms(tracked, input));
  EXPECT_ERROR("reference requires grad", highway_ext::match_histograms(input, tracked));
  EXPECT_ERROR("residual requires grad", highway_ext::quantized_conv2d(one, one, residual));

  const Tensor expected = highway_ext::match_histograms(tracked.detach(), input);
  const torch::NoGradGuard no_grad;
  EXPECT(close(highway_ext::match_histograms(tracked, input), expected));
}

TEST(a_forward_mode_tangent_is_refused) {
  const Tensor x = noise(4, device);
  const auto level = static_cast<int64_t>(torch::autograd::forward_ad::enter_dual_level());
  const Tensor dual = at::_make_dual(x, x.clone(), level);
  const std::string message = harness::error_of([&] { highway_ext::match_histograms(dual, x); });
  torch::autograd::forward_ad::exit_dual_level(level);
  EXPECT(message.find("x has a forward-mode tangent") != std::string::npos);
}

TEST(a_lazily_negated_view_is_read_by_its_values) {
  const Tensor x = noise(4, device);
  EXPECT(close(highway_ext::histogram(x._neg_view()).low, -x.max()));
}

TEST(bad_arguments_of_the_functions_are_named) {
  const Tensor x = noise({4, 2, 3}, device), one = x.new_ones({1, 1, 1, 1}, torch::kChar);
  const Tensor weight_ih = noise({12, 3}, device), weight_hh = noise({10, 2}, device);
  using Layer = highway_ext::HighwayLSTMOptions;
  EXPECT_ERROR("direction is 'up', but one of 'forward', 'backward'",
               highway_ext::highway_lstm(x, weight_ih, weight_hh, Layer().direction("up")));
  EXPECT_ERROR(
      "lengths[1] is 9, but the input has 4 steps",
      highway_ext::highway_lstm(x, weight_ih, weight_hh, Layer().lengths(torch::tensor({1, 9}))));
  EXPECT_ERROR("reference is undefined", highway_ext::match_histograms(x, Tensor()));
  EXPECT_ERROR("x's layout is Sparse", highway_ext::histogram(x.to_sparse()));
  EXPECT_ERROR("bins is 0", highway_ext::histogram(x, highway_ext::HistogramOptions().bins(0)));
  EXPECT_ERROR(
      "padding is [1, 2, 3]",
      highway_ext::int8_conv2d(one, one, highway_ext::Int8Conv2dOptions().padding({1, 2, 3})));
  EXPECT_ERROR("input's dtype is torch.float64", highway_ext::int8_conv2d(x, one));
}

}  // namespace

int main() { return harness::run_all(); }
