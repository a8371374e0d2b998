"""Streaming DiLoCo (arXiv 2501.18512): local steps that sync in parts, and in the background.

A *fragment* is a set of parameters that sync together. The *synced copy* has the parameters as the
run has them, while the module has this worker's own.
"""
