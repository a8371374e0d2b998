# One target for each folder, so that a change recompiles only its own.
gradwire_library(reduce_upload
  SOURCES upload/contribution.cc upload/layout_matcher.cc upload/topk_rows.cc
    upload/upload_progress.cc upload/upload_stager.cc
  PUBLIC gradwire_weights)
gradwire_library(reduce_round
  SOURCES sweep.cc tensor_list.cc round/event_log.cc round/history.cc round/overlap.cc round/quorum.cc
    round/round_sums.cc round/saved_round.cc
    round/roster.cc round/round.cc round/round_driver.cc round/row_sums.cc
    round/guards.cc round/opposition.cc round/outliers.cc round/round_guards.cc
  PUBLIC gradwire_reduce_upload absl::btree PRIVATE spdlog::spdlog)
gradwire_library(reduce_training
  SOURCES training/changed_rows.cc training/changes.cc training/plan.cc training/restore.cc training/seniority.cc
    training/limited_workers.cc training/lineage.cc training/provisional_step.cc
    training/settings.cc training/settings_vote.cc training/sparse_steps.cc training/step_method.cc
    training/stepper.cc training/trainer.cc training/trainer_checkpoints.cc
    training/trainer_evictions.cc training/trainer_provisional.cc training/trainer_rounds.cc
    training/trainer_seats.cc training/trainer_state.cc training/trainer_workers.cc
    training/unheeded_rates.cc
    training/version_memory.cc training/worker_run.cc
  PUBLIC gradwire_reduce_allreduce PRIVATE spdlog::spdlog)
gradwire_library(reduce_allreduce
  SOURCES allreduce/group.cc allreduce/group_result.cc allreduce/group_steps.cc
    allreduce/kept_results.cc allreduce/row_results.cc allreduce/topk_results.cc
  PUBLIC gradwire_reduce_round)
gradwire_library(reduce SOURCES reducers.cc PUBLIC gradwire_reduce_training gradwire_reduce_allreduce)
