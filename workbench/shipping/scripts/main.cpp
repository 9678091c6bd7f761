// Loads a .pte through ExecuTorch's Module, runs its check, and times it on ExecuTorch's default threads.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::extension::Module;
using executorch::extension::TensorPtr;

constexpr size_t kPadding = 16;  // XNNPACK may read this far past an input.

[[noreturn]] void fail(const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::exit(1);
}

std::vector<char> read_file(const std::string& path, size_t size) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
  if (!file.is_open() || bytes.size() != size) fail("The check failed: " + path + " is missing, or of another size.");
  bytes.resize(size + kPadding);
  return bytes;
}

template <typename T>
std::vector<float> widened(const Tensor& tensor) {
  return {tensor.const_data_ptr<T>(), tensor.const_data_ptr<T>() + tensor.numel()};
}

std::vector<float> values_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float: return widened<float>(tensor);
    case ScalarType::Half: return widened<executorch::aten::Half>(tensor);
    case ScalarType::Double: return widened<double>(tensor);
    case ScalarType::Long: return widened<int64_t>(tensor);
    case ScalarType::Int: return widened<int32_t>(tensor);
    case ScalarType::Byte:
    case ScalarType::Bool: return widened<uint8_t>(tensor);
    default: fail("An output has a type that this program does not read.");
  }
}

double mean_size(const std::vector<float>& values) {
  double mean = 0;
  for (float value : values) mean += std::isfinite(value) ? std::abs(value) / values.size() : 0;
  return mean;
}

// Most values agree in place, and all of them once sorted.
bool are_close(std::vector<float> found, std::vector<float> expected, double tolerance, double mean) {
  auto close = [&](double allowed) {
    size_t count = 0;
    for (size_t i = 0; i < found.size(); i++)
      count += found[i] == expected[i] || std::abs(found[i] - expected[i]) < allowed * (std::abs(expected[i]) + mean);
    return count;
  };
  if (close(tolerance) < 0.9 * found.size()) return false;
  if (std::any_of(found.begin(), found.end(), [](float value) { return std::isnan(value); })) return false;
  std::sort(found.begin(), found.end());
  std::sort(expected.begin(), expected.end());
  return close(5 * tolerance) == found.size();
}

// The rule of `agrees` in workbench/device/shipped/shipment.py: scores are judged apart from pixels in one output.
bool agrees(const std::vector<float>& found, const std::vector<float>& expected, size_t width, double tolerance) {
  auto column = [&](size_t i) { return expected.size() / width > width ? i % width : i / width; };
  std::vector<bool> is_score(expected.size(), true);
  for (size_t i = 0; i < expected.size(); i++)
    if (!(expected[i] >= 0 && expected[i] <= 1)) is_score[column(i)] = false;
  std::vector<float> own[2], wanted[2];
  for (size_t i = 0; i < expected.size(); i++) {
    own[is_score[column(i)]].push_back(found[i]);
    wanted[is_score[column(i)]].push_back(expected[i]);
  }
  return are_close(own[0], wanted[0], tolerance, mean_size(wanted[0])) &&
         are_close(own[1], wanted[1], tolerance, std::min(1.0, mean_size(expected)));
}

int main(int count, char** words) {
  if (count < 5) fail("Usage: run_pte FILE METHOD CHECK TOLERANCE [CALLS]. README.md has the line to copy.");
  const std::string method = words[2], check = words[3];
  const int calls = count > 5 ? std::atoi(words[5]) : 20;
  Module module(words[1]);
  const auto meta = module.method_meta(method);
  if (!meta.ok()) fail("Cannot load the method " + method + " of " + words[1] + ".");

  std::vector<std::vector<char>> buffers;
  std::vector<TensorPtr> tensors;
  std::vector<executorch::runtime::EValue> inputs;
  for (size_t i = 0; i < meta->num_inputs(); i++) {
    const auto input = meta->input_tensor_meta(i).get();
    buffers.push_back(read_file(check + ".input" + std::to_string(i), input.nbytes()));
    const std::vector<int32_t> sizes(input.sizes().begin(), input.sizes().end());
    tensors.push_back(executorch::extension::from_blob(buffers.back().data(), sizes, input.scalar_type()));
    inputs.emplace_back(*tensors.back());
  }

  const auto outputs = module.execute(method, inputs);
  if (!outputs.ok()) fail("The method did not run: error " + std::to_string(static_cast<int>(outputs.error())) + ".");
  for (size_t i = 0; i < outputs->size(); i++) {
    const auto& tensor = outputs->at(i).toTensor();
    const auto found = values_of(tensor);
    const size_t width = tensor.dim() ? tensor.size(tensor.dim() - 1) : 1;
    std::vector<float> expected(found.size());
    const size_t size = found.size() * sizeof(float);
    std::memcpy(expected.data(), read_file(check + ".output" + std::to_string(i), size).data(), size);
    if (!agrees(found, expected, width, std::atof(words[4])))
      fail("The check failed: output " + std::to_string(i) + " differs.");
  }
  std::puts("The check passed.");

  std::vector<double> times;
  for (int call = 0; call < calls; call++) {
    const auto start = std::chrono::steady_clock::now();
    if (!module.execute(method, inputs).ok()) fail("The method did not run again.");
    times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  if (calls > 0) std::printf("Median of %d calls: %.3f ms\n", calls, times[calls / 2]);
}
