#include "weights/average.hpp"

#include <cmath>
#include <ranges>

#include "base/fail.hpp"
#include "base/vectorised.hpp"
#include "format/dtype.hpp"
#include "policy/contract.hpp"
#include "tensor/convert.hpp"
#include "tensor/copy.hpp"
#include "weights/export_source.hpp"
#include "weights/export_values.hpp"

namespace stepkeep {
namespace {

/// The mean of tensors of one shape and dtype, as f64.
class Mean final : public TensorAccess {
 public:
  explicit Mean(std::vector<Tensor> terms) : terms_(std::move(terms)) {}

  void read(std::size_t offset, std::span<std::byte> out) const override {
    const auto first = offset / sizeof(double);
    const auto count = static_cast<double>(terms_.size());
    auto means = sum(first, out.size() / sizeof(double), std::identity());
    vectorised([count, all = std::span(means)] {
      for (auto& each : all) each /= count;
    });
    const auto is_finite = [](double value) { return std::isfinite(value); };
    // Only terms that are f64 themselves can be finite and overflow the sum.
    if (terms_[0].dtype == DType::f64 && !std::ranges::all_of(means, is_finite)) {
      constexpr double most = std::numeric_limits<double>::max();
      const auto halves = sum(first, means.size(), [=](double each) { return each / (2 * count); });
      for (std::size_t i = 0; i < means.size(); ++i) {
        if (!is_finite(means[i]) && is_finite(halves[i]))
          means[i] = std::clamp(2 * halves[i], -most, most);
      }
    }
    std::memcpy(out.data(), means.data(), out.size());
  }
  void write(std::size_t, std::span<const std::byte>) const override {
    fail(ErrorCode::invalid_use, "a mean can only be read");
  }

 private:
  /// Adds up `scale` of each term's `count` elements from the `first`.
  std::vector<double> sum(std::size_t first, std::size_t count, const auto& scale) const {
    const auto size = element_size(terms_[0].dtype);
    std::vector<double> sums(count, -0.0);
    std::vector<std::byte> bytes(count * size);
    std::vector<double> values;
    for (const auto& term : terms_) {
      term.read(first * size, bytes);
      for (std::size_t done = 0; done < count; done += elements_in_cache) {
        const auto some = std::min(elements_in_cache, count - done);
        widen(term.dtype, std::span(bytes).subspan(done * size, some * size), values);
        vectorised([scale, some, from = values.data(), to = &sums[done]] {
          for (std::size_t i = 0; i < some; ++i) to[i] += scale(from[i]);
        });
      }
    }
    return sums;
  }

  std::vector<Tensor> terms_;
};

/// The newest term comes last. Tied tensors are averaged once, and share the result.
std::shared_ptr<const TensorAccess> mean_of(std::vector<Tensor> terms) {
  const auto last = terms.back();
  if (is_convertible(last.dtype)) {
    const Tensor mean{.dtype = DType::f64,
                      .shape = last.shape,
                      .access = std::make_shared<Mean>(std::move(terms))};
    return std::make_shared<Converter>(mean, last.dtype);
  }
  const auto is_as_last = [&](const Tensor& term) { return have_equal_bytes(term, last); };
  if (!is_float(last.dtype) || std::ranges::all_of(terms, is_as_last)) return last.access;
  fail(ErrorCode::unsupported, "cannot average ", quote(last.name), ", which is ",
       to_string(last.dtype));
}

/// By item and name.
std::map<std::string, Tensor> tensors_of(const std::vector<CapturedItem>& items,
                                         const std::string& module) {
  std::map<std::string, Tensor> tensors;
  for (const auto& item : items) {
    for (const auto& tensor : item.state.tensors) {
      if (tensor.name.starts_with(ModulePath(module).prefix))
        tensors.emplace(cat(item.name, '.', tensor.name), tensor);
    }
  }
  return tensors;
}

/// What must be equal for two checkpoints' weights to be averaged.
Json outline(const std::map<std::string, Tensor>& tensors, const Entry& entry) {
  boost::json::object fields;
  for (const auto& [name, tensor] : tensors) fields[name] = describe_type(tensor);
  for (const auto& [name, item] : entry.manifest.items) {
    for (const auto& [layout, digest] : item.frozen_weights)
      fields[cat(name, ".frozen_weights.", layout)] = digest;
  }
  return fields;
}

}  // namespace

History last_with_weights(const History& history, std::size_t count) {
  History found;
  for (const auto& entry : std::views::reverse(history)) {
    if (entry.problem) throw Error(*entry.problem);  // It may be one of the last.
    if (found.size() < count && entry.is_healthy() &&
        entry.manifest.run_id == history.back().manifest.run_id &&
        !items_with_weights(entry.manifest).empty() &&
        (found.empty() || found.back().step() != entry.step())) {
      found.push_back(entry);
    }
  }
  if (found.size() < count) {
    fail(ErrorCode::not_found, "cannot average the last ", count, ": the run has only ",
         count_of(found.size(), "healthy checkpoint"),
         " with weights; keep_last decides how many stay");
  }
  std::ranges::reverse(found);
  return found;
}

void average_weights(ExportJob& job, const History& sources) {
  const auto newest = tensors_of(job.items, job.module);
  const auto expected = outline(newest, sources.back());
  std::map<std::string, std::vector<Tensor>> terms;
  for (const auto& source : std::span(sources).first(sources.size() - 1)) {
    ExportJob earlier{.module = job.module, .begin_stage = job.begin_stage};
    read_for_export(earlier, Environment().disk, source, [](const Event&) {});
    auto tensors = tensors_of(earlier.items, job.module);
    for (const auto& [name, own, other] : differences(outline(tensors, source), expected)) {
      fail(ErrorCode::state_mismatch, "cannot average: ", name, " is ", own, " in ", source.path,
           ", and ", other, " in ", sources.back().path);
    }
    for (auto& [name, tensor] : tensors) terms[name].push_back(std::move(tensor));
  }
  // By the terms, so that tensors stay tied only if they are in every checkpoint.
  std::map<std::vector<const TensorAccess*>, std::shared_ptr<const TensorAccess>> means;
  for (auto& item : job.items) {
    for (auto& tensor : item.state.tensors) {
      const auto name = cat(item.name, '.', tensor.name);
      if (!newest.contains(name) || had_nan_at_start(item, tensor.name)) continue;
      auto& own = terms[name];
      own.push_back(tensor);
      std::vector<const TensorAccess*> key;
      key.reserve(own.size());
      for (const auto& term : own) key.push_back(term.access.get());
      if (!means.contains(key)) means[key] = mean_of(own);
      tensor.access = means[key];
    }
  }
  job.manifest.metrics = {};  // They were measured on other weights.
}

}  // namespace stepkeep
