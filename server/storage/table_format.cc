#include "server/storage/table_format.h"

#include <cstring>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "server/storage/json.h"
#include "spdlog/spdlog.h"

namespace gradwire::server::table_format {
namespace {

// A key consists of the table's name, a slash, one of these letters, and any big-endian numbers.
// Reader depends on the letters' alphabetical order.
enum Kind : char {
  kSettings = 'a',
  kAdded = 'b',
  kRemoved = 'c',
  kDropped = 'd',
  kPut = 'e',
  kAside = 'f',
  kMass = 'm',
  kHorizon = 'q',
  kFormat1Receipt = 'r',
  kReceipt = 's'
};
constexpr std::array kKindKeys = {"queue", "replay"};
// A Put's tensor data is split into values of at most this size, called pieces.
constexpr size_t kPieceBytes = 2 * kMiB;
// In a kPut key, this takes the place of a piece's number to mark the item's additions, which
// therefore directly follow the item.
constexpr uint64_t kAdditions = UINT64_MAX;

std::string Extended(std::string key, std::initializer_list<uint64_t> numbers) {
  for (const uint64_t number : numbers) {
    for (int shift = 56; shift >= 0; shift -= 8) key += static_cast<char>(number >> shift);
  }
  return key;
}

std::string Key(const std::string& table, char kind, std::initializer_list<uint64_t> numbers = {}) {
  return Extended(table + '/' + kind, numbers);
}

// These two return a record's key, to which each piece appends its number.
std::string PutKey(const std::string& table, uint64_t put) { return Key(table, kPut, {put}); }
std::string AdditionKey(const std::string& table, uint64_t id, uint64_t number) {
  return Key(table, kPut, {id, kAdditions, number});
}

uint64_t NumberInKey(std::string_view key, size_t index) {
  uint64_t number = 0;
  for (const char byte : key.substr(key.find('/') + 2 + 8 * index, 8))
    number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

// Returns the bytes of `value` as they are in memory, which is little-endian.
template <typename T>
std::string Bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Removes and returns the first `size` bytes of `bytes`. Throws if there are fewer.
std::string_view Take(std::string_view& bytes, size_t size) {
  if (size > bytes.size()) throw std::runtime_error("a record is cut short");
  const std::string_view taken = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return taken;
}

template <typename T>
T Take(std::string_view& bytes) {
  T value;
  Take(bytes, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

void PutReceipt(Batch& batch, const std::string& table, const Journal::Receipts::Entry& receipt) {
  if (receipt.key.empty()) return;
  batch.Put(Key(table, kReceipt, {receipt.value.serial}),
            absl::StrCat(Bytes(receipt.value.first_id), Bytes(receipt.sequence),
                         Bytes<uint64_t>(receipt.sender.size()), receipt.sender, receipt.key));
}

Json SpecsOf(const Bundle& bundle) {
  Json specs = Json::array();
  for (const Layout::Entry& entry : *bundle.layout) specs.push_back(entry.spec);
  return specs;
}

// One value, as the parts to concatenate.
using Piece = std::vector<rocksdb::Slice>;

// Cuts the bundle's bytes into pieces. There is always at least one.
std::vector<Piece> PiecesOf(const Bundle& bundle) {
  std::vector<Piece> pieces(1);
  size_t room = kPieceBytes;
  for (size_t i = 0; i < bundle.tensors.size(); ++i) {
    std::string_view bytes(reinterpret_cast<const char*>(bundle.tensors[i].get()),
                           (*bundle.layout)[i].plain_bytes());
    while (!bytes.empty()) {
      if (room == 0) {
        pieces.emplace_back();
        room = kPieceBytes;
      }
      room -= pieces.back().emplace_back(Take(bytes, std::min(room, bytes.size()))).size();
    }
  }
  return pieces;
}

// Returns how many pieces PiecesOf makes of a bundle of this size.
uint64_t PieceCount(uint64_t size_bytes) {
  return std::max<uint64_t>((size_bytes + kPieceBytes - 1) / kPieceBytes, 1);
}

void PutPiece(Batch& batch, const std::string& record, uint64_t number, const Piece& piece) {
  const std::string key = Extended(record, {number});
  const rocksdb::Slice key_slice(key);
  batch.Put({&key_slice, 1}, {piece.data(), static_cast<int>(piece.size())});
}

void DeletePieces(Batch& batch, const std::string& record, uint64_t count) {
  for (uint64_t piece = 0; piece < count; ++piece) batch.Delete(Extended(record, {piece}));
}

// Restores all tables in one pass over the database, in key order.
class Reader {
 public:
  Reader(rocksdb::DB& database, Batch& leftovers)
      : next_(database.NewIterator(Options())), leftovers_(leftovers) {
    next_->SeekToFirst();
  }

  absl::Status ReadAll(TableStore& tables) {
    while (next_->Valid()) {
      table_ = key().substr(0, key().find('/'));
      if (absl::Status status = ReadTable(tables); !status.ok()) {
        return {status.code(),
                absl::StrCat("cannot restore table ", Quoted(table_), ": ", status.message())};
      }
    }
    return next_->status().ok() ? absl::OkStatus()
                                : absl::DataLossError(next_->status().ToString());
  }

 private:
  static rocksdb::ReadOptions Options() {
    rocksdb::ReadOptions options;
    options.fill_cache = false;
    return options;
  }

  std::string_view key() const { return next_->key().ToStringView(); }
  std::string_view value() const { return next_->value().ToStringView(); }
  bool At(Kind kind) const { return next_->Valid() && key().starts_with(Key(table_, kind)); }

  // Consumes the counter of this kind and returns it. Returns 0 if the table has no such key.
  uint64_t Count(Kind kind) {
    if (!At(kind)) return 0;
    std::string_view bytes = value();
    const auto count = Take<uint64_t>(bytes);
    next_->Next();
    return count;
  }

  Journal::Departures ReadDepartures() {
    Journal::Departures departures{.removed = Count(kRemoved)};
    if (!At(kDropped)) return departures;
    std::string_view bytes = value();
    departures.stale = Take<uint64_t>(bytes);
    departures.expired = Take<uint64_t>(bytes);
    next_->Next();
    return departures;
  }

  absl::Status ReadTable(TableStore& tables) try {
    const Json json = Json::parse(At(kSettings) ? value() : "");
    next_->Next();
    TableSettings settings{json.at("capacity"), json.at("max_bytes"),
                           Untagged<decltype(TableSettings::kind)>(json.at("kind"), kKindKeys),
                           true};
    if (json.contains("group_timeout")) {
      std::get<QueueSettings>(settings.kind).group_timeout =
          Seconds(json.at("group_timeout").get<double>());
    }
    const uint64_t added = Count(kAdded);
    const Journal::Departures departures = ReadDepartures();
    GW_ASSIGN_OR_RETURN(
        const std::shared_ptr<Table> table,
        tables.Restore(table_, settings, json.at("first_id").get<uint64_t>() + added));
    while (At(kPut)) {
      if (NumberInKey(key(), 1) > 0) {
        leftovers_.Delete(key());
        next_->Next();
        continue;
      }
      GW_ASSIGN_OR_RETURN(const PutRecord record, ReadPut());
      GW_RETURN_IF_ERROR(table->Restore(record));
    }
    for (; At(kAside); next_->Next())
      dynamic_cast<Queue&>(*table).RestoreAside(NumberInKey(key(), 0));
    for (; At(kMass); next_->Next()) {
      std::string_view bytes = value();
      dynamic_cast<Replay&>(*table).RestoreMass(
          {NumberInKey(key(), 0), Take<uint64_t>(bytes), Take<double>(bytes)});
    }
    table->RestoreCounts(added, departures, ReadReceipts());
    spdlog::info("table {}: resumed with size {} and capacity {}", table_, table->info().size,
                 settings.capacity);
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return absl::DataLossError(next_->status().ok() ? error.what() : next_->status().ToString());
  }

  Journal::Receipts::Saved ReadReceipts() {
    Journal::Receipts::Saved receipts{.horizon = Count(kHorizon)};
    auto& entries = receipts.entries;
    // Format 1 stored its receipts in a ring, so their keys are not chronological. Sort them by
    // first id, and rewrite them in the current format.
    for (; At(kFormat1Receipt); next_->Next()) {
      std::string_view bytes = value();
      const auto first_id = Take<uint64_t>(bytes);
      entries.push_back({.key = std::string(bytes), .value = {.first_id = first_id}});
      leftovers_.Delete(key());
    }
    std::ranges::sort(entries, {}, [](const auto& entry) { return entry.value.first_id; });
    for (size_t serial = 0; serial < entries.size(); ++serial) {
      entries[serial].value.serial = serial;
      PutReceipt(leftovers_, table_, entries[serial]);
    }
    for (; At(kReceipt); next_->Next()) {
      std::string_view bytes = value();
      Journal::Receipts::Entry& entry = entries.emplace_back();
      entry.value = {NumberInKey(key(), 0), Take<uint64_t>(bytes)};
      entry.sequence = Take<uint64_t>(bytes);
      entry.sender = Take(bytes, Take<uint64_t>(bytes));
      entry.key = bytes;
    }
    return receipts;
  }

  bool AtPiece(const std::string& record, uint64_t piece) const {
    return next_->Valid() && key() == Extended(record, {piece});
  }

  // Consumes the Put whose piece 0 is at the iterator, and its additions.
  absl::StatusOr<PutRecord> ReadPut() {
    PutRecord record{.key = NumberInKey(key(), 0)};
    std::string_view bytes = value();
    const Json json = Json::parse(Take(bytes, Take<uint64_t>(bytes)));
    record.item = {.id = record.key,
                   .metadata = json.at("metadata"),
                   .produced_by = json.at("produced_by").get<std::optional<Version>>()};
    if (json.contains("group")) {
      record.item.group = json.at("group").get<std::string>();
      record.item.group_size = json.at("group_size").get<uint64_t>();
    }
    for (uint64_t left = json.at("masses"); left > 0; --left)
      record.masses.push_back(Take<double>(bytes));
    GW_ASSIGN_OR_RETURN(record.tensors,
                        ReadBundle(json.at("tensors"), PutKey(table_, record.key), 0, bytes));
    while (true) {
      const std::string addition = AdditionKey(table_, record.key, record.additions.size());
      if (!AtPiece(addition, 0)) return record;
      const Json specs = Json::parse(value());
      next_->Next();
      if (!AtPiece(addition, 1)) throw std::runtime_error("a piece is missing");
      GW_ASSIGN_OR_RETURN(record.additions.emplace_back(), ReadBundle(specs, addition, 1, value()));
    }
  }

  // Consumes the tensors of `record`. They start with `bytes`, which is what remains of the piece
  // at the iterator, whose number is `piece`.
  absl::StatusOr<Bundle> ReadBundle(const Json& specs, const std::string& record, uint64_t piece,
                                    std::string_view bytes) {
    const auto layout = std::make_shared<Layout>();
    for (const Json& spec : specs) GW_RETURN_IF_ERROR(layout->Add(spec));
    Bundle bundle{layout};
    for (const Layout::Entry& entry : *layout) {
      std::byte* to = bundle.tensors.emplace_back(pool_.Allocate(entry.plain_bytes())).get();
      for (uint64_t done = 0; done < entry.plain_bytes();) {
        if (bytes.empty()) {
          next_->Next();
          if (!AtPiece(record, ++piece)) throw std::runtime_error("a piece is missing");
          bytes = value();
        }
        const std::string_view part =
            Take(bytes, std::min(bytes.size(), entry.plain_bytes() - done));
        std::memcpy(to + done, part.data(), part.size());
        done += part.size();
      }
    }
    next_->Next();
    return bundle;
  }

  const std::unique_ptr<rocksdb::Iterator> next_;
  Batch& leftovers_;
  const BufferPool pool_;
  std::string table_;
};

}  // namespace

void Create(Batch& batch, const std::string& table, const TableSettings& settings,
            uint64_t first_id) {
  Json json = {{"capacity", settings.capacity},
               {"max_bytes", settings.max_bytes},
               {"kind", Tagged(settings.kind, kKindKeys)},
               {"first_id", first_id}};
  if (const auto* queue = std::get_if<QueueSettings>(&settings.kind))
    json["group_timeout"] = queue->group_timeout.count();
  batch.Put(Key(table, kSettings), json.dump());
}

void Append(Batch& batch, const std::string& table, const PutRecord& record,
            const Journal::Receipts::Entry& receipt, uint64_t added,
            absl::FunctionRef<void()> spill) {
  Json json = {{"metadata", record.item.metadata},
               {"produced_by", record.item.produced_by},
               {"masses", record.masses.size()},
               {"tensors", SpecsOf(record.tensors)}};
  if (record.item.group_size > 0) {
    json["group"] = record.item.group;
    json["group_size"] = record.item.group_size;
  }
  std::vector<Piece> pieces = PiecesOf(record.tensors);
  const std::string text = json.dump();
  const std::string head = Bytes<uint64_t>(text.size()) + text;
  const rocksdb::Slice masses(reinterpret_cast<const char*>(record.masses.data()),
                              record.masses.size() * sizeof(double));
  pieces[0].insert(pieces[0].begin(), {head, masses});
  // Write piece 0 last, in the same batch as the count and the receipt. Reader ignores the other
  // pieces without it, so the Put is atomic even if `spill` splits it across batches.
  for (size_t piece = pieces.size(); piece-- > 0;) {
    PutPiece(batch, PutKey(table, record.key), piece, pieces[piece]);
    if (piece > 0) spill();
  }
  batch.Put(Key(table, kAdded), Bytes(added));
  PutReceipt(batch, table, receipt);
}

void AddFields(Batch& batch, const std::string& table, std::span<const Journal::Addition> additions,
               absl::FunctionRef<void()> spill) {
  for (const auto& [id, number, tensors] : additions) {
    const std::vector<Piece> pieces = PiecesOf(tensors);
    for (size_t piece = 0; piece < pieces.size(); ++piece) {
      PutPiece(batch, AdditionKey(table, id, number), piece + 1, pieces[piece]);
      spill();
    }
  }
  // Piece 0 has only the specs, so that those of a whole group fit in one batch. Reader ignores the
  // other pieces without it, and a crash therefore leaves all of the additions or none.
  for (const auto& [id, number, tensors] : additions)
    batch.Put(Extended(AdditionKey(table, id, number), {0}), SpecsOf(tensors).dump());
}

void ForgetReceipt(Batch& batch, const std::string& table, uint64_t serial, uint64_t horizon) {
  batch.Delete(Key(table, kReceipt, {serial}));
  if (horizon > 0) batch.Put(Key(table, kHorizon), Bytes(horizon));
}

void MarkAside(Batch& batch, const std::string& table, uint64_t id, bool aside) {
  const std::string key = Key(table, kAside, {id});
  aside ? batch.Put(key, "") : batch.Delete(key);
}

void Erase(Batch& batch, const std::string& table, std::span<const Journal::Erasure> records,
           Journal::Departures departures) {
  for (const auto& [key, size_bytes, addition_bytes] : records) {
    DeletePieces(batch, PutKey(table, key), PieceCount(size_bytes));
    for (size_t number = 0; number < addition_bytes.size(); ++number)
      DeletePieces(batch, AdditionKey(table, key, number), 1 + PieceCount(addition_bytes[number]));
  }
  batch.Put(Key(table, kRemoved), Bytes(departures.removed));
  if (departures.stale > 0 || departures.expired > 0)
    batch.Put(Key(table, kDropped), Bytes(departures.stale) + Bytes(departures.expired));
}

void SetMasses(Batch& batch, const std::string& table, std::span<const Journal::Mass> masses) {
  for (const auto& [slot, row, mass] : masses)
    batch.Put(Key(table, kMass, {slot}), Bytes(row) + Bytes(mass));
}

void Drop(Batch& batch, const std::string& table) {
  batch.DeleteRange(Key(table, 'a'), Key(table, 'z' + 1));
}

absl::Status RestoreAll(rocksdb::DB& database, TableStore& tables, Batch& leftovers) {
  return Reader(database, leftovers).ReadAll(tables);
}

}  // namespace gradwire::server::table_format
