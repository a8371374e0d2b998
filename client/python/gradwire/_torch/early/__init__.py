"""With overlap, exchanges gradients for weights while `backward` is still running.

Nobody knows during `backward` what the script will do next, so the exchange is provisional. `step`
confirms it if it sent exactly what `step` would send, and otherwise withdraws it.

    steps       watches `backward`, and decides when to begin an exchange and whether it counts.
    exchange    runs one exchange on a thread, between copies of the module's tensors.
"""
