"""Training with PyTorch's modules and optimizers.

This package needs PyTorch, so `import gradwire` does not load it. `Client` imports it on demand.

A script *wraps* its own torch.optim optimizer, the *local optimizer*, in one of two classes:

    optimizer       `Optimizer` sends gradients, for a step on their mean.
    local_steps     `LocalSteps` sends how far the parameters have moved since the last sync.

Both delegate to a `Trainee` (trainee), which is one worker's part in training one model. It owns:

    gradients       `Gradients` or `Drifts` says what a step sends for each parameter.
    replica         `Replica` keeps the module's tensors consistent with the server's model.
    step_call       `StepCalls` runs one step's exchange with every shard.
    resume          `Resume` turns a checkpoint that the script loads into a restore on the server.
    remote_state    `RemoteState` presents the server's optimizer state as the local optimizer's.
    schedule        `Schedule` keeps the learning rate schedulers at the run's current step.

Four packages add to a trainee, or replace parts of it:

    workers         has each worker's own optimizer take the steps.
    streaming       syncs local steps in fragments, and in the background.
    early           sends gradients during the backward pass.
    team            makes the ranks of a DDP or FSDP2 model one worker.

Those classes are built on:

    combinations    refuses the settings that cannot work together.
    siblings        brings a new worker into step, if its module has several optimizers.
    module_tensors  names the module's tensors, and fills them from the server's replies.
    writes          detects changes that the script makes to the weights outside the optimizer.
    changed_rows    asks for only the changed rows of sparse parameters, and writes them.
    delta_reply     applies a reply that has deltas, as with topk.
    placing         gives received tensors their devices and strides.
    digest          computes checksums of tensors.
    param_groups    translates the local optimizer's settings into the protocol's messages.
    server_state    makes the calls that fetch and replace the server's optimizer state.
    state_dict      converts optimizer state between torch.optim's form and the protocol's.
    start_hooks     reports `load_state_dict` calls and forward passes before the first step.
    redirect        forwards the local optimizer's `state_dict` methods to its wrapper.

`Client` also uses three modules directly, with no `Trainee`:

    into_module     loads a pulled version into a module.
    ddp             averages DistributedDataParallel's gradients through the server.
    flat_state      flattens a local optimizer's state, so that workers can average it.
"""
