// Defines Replay, the kind of table that serves as a replay buffer. The Data service's Put, Sample
// and UpdatePriorities handlers call it.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/data/sum_tree.h"
#include "server/data/table.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// A ring buffer of rows, stored column by column, and sampled uniformly or by priority. A row's id
// determines its slot in the ring, so ids are not stored. A row's mass is its priority^alpha, and
// the row is drawn with a probability proportional to its mass. Thread-safe.
class Replay final : public Table {
 public:
  // The id and the importance weight of each sampled row.
  struct Draw {
    std::vector<uint64_t> ids;
    std::vector<double> weights;
  };

  using Table::Table;

  // Checks a Put's specs before its data is uploaded. Returns the number of rows that they
  // describe, or the error that refuses them.
  absl::StatusOr<uint64_t> CountRows(const Layout& sent) const;
  // Adds rows, overwriting the oldest if the ring is full. If `priorities` is empty, the rows get
  // the highest priority seen so far.
  absl::StatusOr<PutResult> Add(const RequestId& request, const Bundle& rows,
                                std::span<const double> priorities);

  // Returns the layout of a sample of `batch_size` rows. Fails with TOO_FEW_ROWS while the replay
  // holds fewer than `min_size` rows. `min_size` must be at least 1.
  absl::StatusOr<std::shared_ptr<const Layout>> BatchLayout(uint64_t batch_size,
                                                            uint64_t min_size) const;
  // Draws rows with replacement into `batch`, whose layout must come from BatchLayout. `beta` is
  // the exponent of the importance weights.
  absl::StatusOr<Draw> Sample(const Bundle& batch, double beta, uint64_t seed) const;
  // Sets the rows' priorities. Returns how many ids were skipped because their rows are
  // overwritten.
  absl::StatusOr<uint64_t> UpdatePriorities(std::span<const uint64_t> ids,
                                            std::span<const double> priorities);

  bool HasRoom(uint64_t /*size_bytes*/, uint64_t /*group_size*/) override { return true; }
  absl::Status Restore(const PutRecord& record) override;
  // Reapplies a journaled priority update at startup, unless its row has been overwritten.
  void RestoreMass(const Journal::Mass& mass);

 private:
  double alpha() const { return std::get<ReplaySettings>(settings().kind).alpha; }

  void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) override;
  absl::StatusOr<uint64_t> CountRowsLocked(const Layout& sent) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status CheckColumns(const Layout& row) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Returns the memory that a full ring of such rows needs, or TOO_LARGE if that can never fit.
  absl::StatusOr<uint64_t> BytesToHold(const Layout& row) const;
  // Takes the columns from the first Put, and allocates the whole ring.
  absl::Status FixColumns(const Layout& sent, bool restoring) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Checks that there is one valid priority for each of `rows` rows, and converts them to masses.
  absl::StatusOr<std::vector<double>> MassesOf(std::span<const double> priorities,
                                               uint64_t rows) const;
  // Copies rows and their masses into the ring. The caller must then advance `info_.added`.
  void Write(const Bundle& rows, std::span<const double> masses)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Erases the journal's records of the Puts whose rows have all been overwritten.
  void EraseOverwritten() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetMasses(std::span<const uint64_t> slots, std::span<const double> masses)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The specs of one row. Empty until the first Put.
  Layout row_ ABSL_GUARDED_BY(mutex_);
  std::vector<Buffer> columns_ ABSL_GUARDED_BY(mutex_);
  // Each row's priority^alpha. Null when alpha is 0.
  std::unique_ptr<SumTree> masses_ ABSL_GUARDED_BY(mutex_);
  // The keys of this replay's PutRecords in the journal, oldest first.
  std::deque<uint64_t> records_ ABSL_GUARDED_BY(mutex_);
  double highest_mass_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
