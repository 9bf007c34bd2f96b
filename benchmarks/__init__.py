"""kopt's benchmarks. Run each from the repository's root, as `python -m benchmarks.NAME`.

speed        KernelBench, the serving set and other real models against torch.compile
report       the tables and the chart of docs/benchmarks.md, from the rows in results/
gates        what the gates let through, and what they reject though it is right
rehearsal    the rules' kernels for an H100, checked without a GPU
serving      a loaded model's first answer, its overhead, its answers under traffic, and whole workloads' times
reliability  builds across torch versions and across machines
"""
