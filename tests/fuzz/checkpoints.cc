// The input is a checkpoint's three files with "\n--\n" between, and gets a manifest that fits.
// A server refuses it, or can describe it, save it, and start again from what it saved.
#include "absl/crc/crc32c.h"
#include "absl/log/check.h"
#include "absl/strings/str_split.h"
#include "server/aggregator/torch_aggregator.h"
#include "server/storage/checkpointer.h"
#include "server/storage/json.h"
#include "spdlog/spdlog.h"
#include "tests/fuzz/targets.h"
#include "tests/unit/server/failing_disk.h"

namespace gradwire::fuzz {
namespace {

void LayOut(server::FileSystem& disk, std::string_view input) {
  const server::Path folder = "/models/m/0000000001";
  for (const server::Path& each : {server::Path("/models"), folder.parent_path(), folder})
    CHECK_OK(disk.MakeFolder(each));
  const std::array<std::string_view, 3> files = absl::StrSplit(input, "\n--\n");
  const std::array names = {"state.json", "weights.safetensors", "optimizer.safetensors"};
  server::Json manifest = {{"format", kStateFormat}};
  for (size_t i = 0; i < files.size(); ++i) {
    CHECK_OK(disk.WriteAll(folder / names[i], files[i]));
    manifest["crc32c"][names[i]] = static_cast<uint32_t>(absl::ComputeCrc32c(files[i]));
  }
  CHECK_OK(disk.WriteAll(folder / "manifest.json", manifest.dump()));
}

absl::Status RestoreAndSave(server::FileSystem& disk) {
  server::MemoryBudget memory(1 << 24);
  const std::unique_ptr<server::Aggregator> aggregator = server::NewTorchAggregator(
      {.device = "cpu", .allocate = [&](size_t size) { return memory.pool().Allocate(size); }});
  server::ThreadPool executor(1);
  server::Environment environment{executor, memory, *aggregator};
  server::ModelStore models(executor, memory, {1, 1000});
  server::Reducers reducers(environment, {1, 1000});
  auto checkpointer = std::make_unique<server::Checkpointer>(server::CheckpointFolder(disk, "/", 1),
                                                             environment, models, reducers);
  absl::Status status = checkpointer->RestoreAll();
  if (status.ok()) {
    const std::shared_ptr<server::Model> model = models.FindModel("m").value();
    const std::shared_ptr<server::Trainer> trainer = reducers.TrainerOf(model);
    CHECK_OK(server::WaitFor(trainer->Describe()));
    for (const server::RecordPtr& record : trainer->history().All())
      CHECK(trainer->history().Find(record->number) == record);
    model->NoteChange();
    CHECK_OK(checkpointer->Finish());
  }
  checkpointer.reset();
  executor.Finish();
  return status;
}

}  // namespace

void Checkpoints(std::string_view input) {
  spdlog::set_level(spdlog::level::off);
  server::FailingDisk disk;
  LayOut(disk, input);
  // Threads are slow to start, and most inputs do not parse.
  if (!server::CheckpointFolder(disk, "/", 1).Open("m").ok()) return;
  if (RestoreAndSave(disk).ok()) CHECK_OK(RestoreAndSave(disk));
}

}  // namespace gradwire::fuzz
