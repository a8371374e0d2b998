gradwire_library(client
  SOURCES activity_calls.cc all_reduce.cc batches.cc catch_up.cc checksum_decoder.cc client.cc
    collate.cc connection.cc credentials.cc destination.cc early_step.cc history_calls.cc
    incoming.cc local_steps.cc membership.cc merge_shards.cc nan_spreader.cc notices.cc optimizer.cc
    optimizer_step.cc outgoing.cc patch.cc pending_version.cc pull.cc pull_each.cc puller.cc
    queue.cc received_rows.cc recovery_calls.cc reduce_calls.cc replay.cc replay_writer.cc
    sent_copy.cc shards.cc start.cc state_calls.cc subscription.cc table_calls.cc team.cc
    team_writes.cc threads.cc weights_calls.cc worker_name.cc worker_optimizer.cc writes.cc
    transport/bundle_sender.cc transport/call.cc transport/shared_memory.cc transport/stream.cc
    transport/stripes.cc
  PUBLIC gradwire_api PRIVATE gradwire_wire absl::crc32c absl::random_random)
target_include_directories(gradwire_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
add_library(Gradwire::client ALIAS gradwire_client)
