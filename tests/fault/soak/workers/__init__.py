"""The workers. Each is a process that repeats one job through the Python client.

A *subject* is a set of roles that work on the same model or queue, and a module here has its jobs.
A job's function sets it up, and returns the function that takes one *turn*. A turn has a serial
number that no other turn of that worker has, even after a restart.
"""
