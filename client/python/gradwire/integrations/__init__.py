"""Training under Hugging Face's Trainer, Accelerate and Lightning. docs/frameworks.md is the guide.

This package needs PyTorch, and each public module needs its framework, so `import gradwire` loads
none of them.

    transformers    `GradwireTrainer`
    accelerate      `GradwireAccelerator`
    lightning       `GradwireStrategy`

Each of those takes a `Run` (_run), which holds the rules that the frameworks share. It is built on:

    _roles          claims a rank, and elects the main worker.
    _shares         gives each rank its share of the batches, from any step.
    _weights        counts a batch's tokens or examples, and weighs accumulated gradients.

`_accelerate_state` has what the first two frameworks need from Accelerate.
"""

from gradwire.integrations._run import Run

__all__ = ["Run"]
