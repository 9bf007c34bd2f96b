"""The four gates. Each module makes one gate's verdict.

static    1: a candidate is allowed, traces, compiles and runs
region    2: it is as accurate as its region, on real and hostile draws
model     3: the stitched model is as accurate as the model
speed     4: it is faster than torch.compile. `speed_verdict` holds the margin, and imports no torch

`numerics` makes the draws and measures errors against float64. `harness` runs what is judged.
"""
