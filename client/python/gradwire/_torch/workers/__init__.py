"""Training in which the server only combines the gradients, and each worker's optimizer steps.

The workers then hold the newest version, and the server's model is a *copy* that one of them
*refreshes* when the server asks: for a worker that joins or falls behind, on the checkpoint
schedule, and when a worker leaves.

    trainee         `WorkerTrainee` all-reduces the gradients, steps, and notices drift.
    stepping        runs the local optimizer on the gradients of a round.
    replica         `WorkerReplica` loads the copy, and refreshes it.
    own_state       `OwnState` gives the script the local optimizer's state, and notices loads.
    packing         converts any optimizer's state to named tensors and back, with no pickle.
"""
