// Rows into a replay one at a time, and batches out of it ahead of time.
#include <cmath>
#include <deque>
#include <thread>

#include "client/cpp/outgoing.h"
#include "client/cpp/table_calls.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/replay.h"

namespace gradwire {

absl::Status ReplayWriter::Add(std::span<const TensorView> row, std::optional<double> priority) {
  // A batch that failed is sent again as it was, so that it counts once. One Put also has a
  // priority for every row or for none.
  if (!request_id_.empty() || (rows_ > 0 && priority.has_value() == priorities_.empty())) {
    GW_RETURN_IF_ERROR(Flush());
  }
  if (row_.empty()) {
    Layout layout;
    for (const TensorView& column : row) {
      GW_RETURN_IF_ERROR(
          internal::AddChecked(column.spec, column.bytes.size(), Encoding::kNone, layout));
    }
    for (const TensorView& column : row) row_.push_back({column.spec, column.bytes.size()});
  }
  if (row.size() != row_.size()) {
    return Error(Reason::kTensorMismatch, "the row has ", row.size(), " columns and the first had ",
                 row_.size());
  }
  for (size_t i = 0; i < row.size(); ++i) {
    if (row[i].spec == row_[i].spec && row[i].bytes.size() == row_[i].width) continue;
    return Error(Reason::kTensorMismatch, "column ", i, " is ", Quoted(row[i].spec.name), ", ",
                 FormatType(row[i].spec), " in ", row[i].bytes.size(),
                 " bytes, but the first row had ", Quoted(row_[i].spec.name), ", ",
                 FormatType(row_[i].spec), " in ", row_[i].width);
  }
  if (priority && (!std::isfinite(*priority) || *priority < 0)) {
    return Error(Reason::kInvalidRequest, "the priority is ", *priority,
                 ": it must be finite and not negative");
  }
  for (size_t i = 0; i < row.size(); ++i) {
    row_[i].bytes.insert(row_[i].bytes.end(), row[i].bytes.begin(), row[i].bytes.end());
  }
  if (priority) priorities_.push_back(*priority);
  return ++rows_ < batch_size_ ? absl::OkStatus() : Flush();
}

absl::Status ReplayWriter::Flush() {
  if (rows_ == 0 || !replay_.connection_) return absl::OkStatus();
  std::vector<TensorView> columns;
  for (const Column& column : row_) {
    Shape& shape = columns.emplace_back(column.spec, column.bytes).spec.shape;
    shape.insert(shape.begin(), rows_);
  }
  if (request_id_.empty()) request_id_ = replay_.connection_->NewRequestId();
  v1::PutHeader header;
  header.set_table(replay_.name_);
  header.set_request_id(request_id_);
  GW_RETURN_IF_ERROR(
      internal::Put(*replay_.connection_, std::move(header), columns, priorities_, compression_, {})
          .status());
  for (Column& column : row_) column.bytes.clear();
  priorities_.clear();
  request_id_.clear();
  rows_ = 0;
  return absl::OkStatus();
}

class Prefetcher::State {
 public:
  State(Replay replay, uint32_t batch_size, const SampleOptions& options, size_t depth)
      : replay_(std::move(replay)),
        batch_size_(batch_size),
        depth_(std::max<size_t>(depth, 1)),
        options_(options) {}

  ~State() {
    scope_.Cancel();
    absl::MutexLock lock(mutex_);
    stopping_ = true;
  }

  absl::StatusOr<Batch> Next() {
    absl::MutexLock lock(mutex_, absl::Condition(this, &State::HasBatch));
    absl::StatusOr<Batch> batch = std::move(ready_.front());
    ready_.pop_front();
    return batch;
  }

  void set_beta(double beta) {
    absl::MutexLock lock(mutex_);
    options_.beta = beta;
  }

 private:
  bool HasBatch() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !ready_.empty(); }
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    // After a failure, not until the caller has heard of it.
    return stopping_ || ready_.empty() || (ready_.size() < depth_ && ready_.back().ok());
  }

  void Work() {
    absl::MutexLock lock(mutex_);
    while (mutex_.Await(absl::Condition(this, &State::HasWork)), !stopping_) {
      const SampleOptions options = options_;
      if (options_.seed) ++*options_.seed;
      mutex_.unlock();
      absl::StatusOr<Batch> batch = replay_.Sample(batch_size_, options, &scope_);
      mutex_.lock();
      ready_.push_back(std::move(batch));
    }
  }

  const Replay replay_;
  const uint32_t batch_size_;
  const size_t depth_;
  internal::Scope scope_;
  absl::Mutex mutex_;
  SampleOptions options_ ABSL_GUARDED_BY(mutex_);
  std::deque<absl::StatusOr<Batch>> ready_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_{[this] { Work(); }};
};

Prefetcher::Prefetcher(Replay replay, uint32_t batch_size, const SampleOptions& options,
                       size_t depth)
    : state_(std::make_unique<State>(std::move(replay), batch_size, options, depth)) {}
Prefetcher::Prefetcher(Prefetcher&&) noexcept = default;
Prefetcher::~Prefetcher() = default;

absl::StatusOr<Batch> Prefetcher::Next() { return state_->Next(); }
void Prefetcher::set_beta(double beta) { state_->set_beta(beta); }

}  // namespace gradwire
