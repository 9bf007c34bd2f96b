"""kopt's commands, one a file. Start with `build.py`, which runs the `stages` in order.

The stages ask a `session` for device work. It answers from its journal, or else runs a job from `device` in a worker.
`record` writes down what became of every region and candidate.
"""
