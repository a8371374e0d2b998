#include "server/reduce/round/outliers.h"

#include <algorithm>
#include <cmath>

#include "absl/hash/hash.h"

namespace gradwire::server {
namespace {

constexpr double kNormFactor = 10;
// Honest weights differ more than norms do, as when one worker has the last, short batch.
constexpr double kWeightFactor = 100;
constexpr double kFactorOnAGuess = 100;
// With small batches, an honest norm is often many times its peers', but seldom many times the
// largest of this many.
constexpr size_t kRecentSamples = 256;
constexpr size_t kFewestSamples = 3;

struct Largest {
  void Add(double each) {
    value = std::max(value, each);
    ++count;
  }

  double value = 0;
  size_t count = 0;
};

}  // namespace

bool OutlierFinder::IsFarAbove(const Sample& sample, double Sample::* field,
                               const std::vector<double>& sorted, double factor) const {
  const double value = sample.*field;
  if (value == 0 || std::isinf(value)) return value > 0;
  // This is the other workers' median whenever `value` is above it, which is all that matters.
  const size_t peers = sorted.size() - 1;
  const double median = peers > 0 ? sorted[peers / 2] : 0;
  if (value <= factor * median) return false;
  const auto is_of_another = [&](const Sample& each) { return each.worker != sample.worker; };
  const bool is_alone = peers == 0 && std::ranges::none_of(recent_, is_of_another);
  Largest of_any;
  Largest of_same_tensors;
  for (const Sample& earlier : recent_) {
    if (earlier.*field == 0 || !(is_alone || is_of_another(earlier))) continue;
    of_any.Add(earlier.*field);
    if (earlier.tensors == sample.tensors) of_same_tensors.Add(earlier.*field);
  }
  if (of_same_tensors.count >= kFewestSamples) return value > factor * of_same_tensors.value;
  const double guess = peers > 0 ? median : of_any.value;
  return guess > 0 && value > kFactorOnAGuess * guess;
}

void OutlierFinder::Complete(const std::vector<Round::Seat>& seats, RoundRecord& record) {
  std::vector<Sample> samples;
  std::vector<double> norms;
  std::vector<double> weights;
  samples.reserve(seats.size());
  for (std::vector<double>* list : {&norms, &weights, &record.norms, &record.weights})
    list->reserve(seats.size());
  for (const Round::Seat& seat : seats) {
    const Contribution& sent = seat.contribution;
    // A NaN that was caught has done no harm, and its outcome names the worker already. With
    // overlap, though, the slices before it have counted.
    const bool was_caught = seat.disposition.outcome == Outcome::kNotFinite && seat.squares == 0;
    const double norm = was_caught || std::isnan(seat.squares) ? INFINITY : std::sqrt(seat.squares);
    record.norms.push_back(norm);
    record.weights.push_back(sent.counts() ? sent.who.weight : 0);
    const Sample& sample =
        samples.emplace_back(absl::HashOf(sent.who.worker), seat.tensors_hash,
                             was_caught ? 0 : norm, sent.counts() ? seat.claimed_weight : 0);
    if (sample.norm > 0) norms.push_back(sample.norm);
    if (sample.weight > 0) weights.push_back(sample.weight);
  }
  std::ranges::sort(norms);
  std::ranges::sort(weights);
  for (size_t i = 0; i < seats.size(); ++i) {
    if (!seats[i].opposes && !IsFarAbove(samples[i], &Sample::norm, norms, kNormFactor) &&
        !IsFarAbove(samples[i], &Sample::weight, weights, kWeightFactor)) {
      continue;
    }
    const std::string& worker = seats[i].contribution.who.worker;
    if (record.outliers.empty() || record.outliers.back() != worker)
      record.outliers.push_back(worker);
    samples[i].norm = samples[i].weight = 0;
  }
  for (const Sample& sample : samples) {
    if (sample.weight > 0) {
      recent_.push_back(sample);
      continue;
    }
    // An outlier loses one of its own samples, so that a lasting change in all workers becomes
    // usual. It cannot push out the others', however often it comes.
    const auto own = std::ranges::find(recent_, sample.worker, &Sample::worker);
    if (own != recent_.end()) recent_.erase(own);
  }
  while (recent_.size() > kRecentSamples) recent_.pop_front();
}

}  // namespace gradwire::server
