"""Lets the ranks of a DDP or FSDP2 model act as one worker, called a *team*.

Every rank runs the same training code, on its own shards of the tensors. Rank 0, the *leader*,
makes the calls to the server without their tensors, and tells the others each result. Each rank
moves its own *share* of the tensors, in calls of its own.

    find        finds out whether a call is a team's.
    shards      `TeamShards` runs a call on all the ranks.
    channel     carries the ranks' small messages to each other.
    leading     makes the leader's calls refer to the ranks' shares.
    division    says which elements of a tensor are this rank's share.
    shares      uploads and downloads this rank's shares.
    calls       has the team's form of a step and of a membership.
"""
