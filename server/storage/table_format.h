// Encodes durable tables as RocksDB keys and values, and reads them back. rocks_journal.cc calls
// these functions. docs/state-format.md describes the format.
#pragma once

#include "absl/functional/function_ref.h"
#include "rocksdb/db.h"
#include "server/data/table_store.h"

namespace gradwire::server::table_format {

using Batch = rocksdb::WriteBatch;

// Each of these functions adds to `batch` the change that the Journal method of the same name
// describes. Append and AddFields call `spill` between the pieces of a large record. `spill` may
// write out and clear the batch, to keep it small.
void Create(Batch& batch, const std::string& table, const TableSettings& settings,
            uint64_t first_id);
void Append(Batch& batch, const std::string& table, const PutRecord& record,
            const Journal::Receipts::Entry& receipt, uint64_t added,
            absl::FunctionRef<void()> spill);
void AddFields(Batch& batch, const std::string& table, std::span<const Journal::Addition> additions,
               absl::FunctionRef<void()> spill);
void Erase(Batch& batch, const std::string& table, std::span<const Journal::Erasure> records,
           Journal::Departures departures);
void SetMasses(Batch& batch, const std::string& table, std::span<const Journal::Mass> masses);
void ForgetReceipt(Batch& batch, const std::string& table, uint64_t serial, uint64_t horizon);
void MarkAside(Batch& batch, const std::string& table, uint64_t id, bool aside);
void Drop(Batch& batch, const std::string& table);

// Loads every table in `database` into `tables`. Adds cleanup changes to `leftovers`, which the
// caller must write: they delete the pieces of records that a crash interrupted, and migrate the
// keys of format 1.
absl::Status RestoreAll(rocksdb::DB& database, TableStore& tables, Batch& leftovers);

}  // namespace gradwire::server::table_format
