venv := "python3 bootstrap.py"

# List the recipes
default:
    @just --list

# Run the main job: four ranks against the committed baseline
smoke *arguments:
    {{venv}} accuracy-kit run smoke --check {{arguments}}

# Run the tests; those that need a GPU skip without one
test *arguments:
    {{venv}} pytest {{arguments}}

# Check style, types and the direction of imports
lint:
    .ci/lint

# Format the code and apply safe fixes
format:
    {{venv}} ruff check --fix-only .
    {{venv}} ruff format .

# Run every bundled profile against its baseline
align *arguments:
    .ci/align {{arguments}}

# Make runs the baselines, after an intended change of arithmetic
bless reason +runs:
    {{venv}} accuracy-kit bless {{runs}} --reason {{quote(reason)}}

# Time the CPU kernels beside their peers; `.venv/bin/pip install -e '.[bench]'` adds xsum
bench *arguments:
    {{venv}} python kernels/benchmarks/bench.py {{arguments}}

# The same on the GPU
bench-gpu *arguments:
    {{venv}} python kernels/benchmarks/bench.py --device cuda {{arguments}}

# Print the figures that matter most beside their targets; it needs a GPU
bench-summary:
    {{venv}} python kernels/benchmarks/summary.py

# Time what recording costs a training step
bench-recording *arguments:
    {{venv}} python kernels/benchmarks/recording.py {{arguments}}

# Time `watch` on GPT-2, or with --long measure what it holds after 100,000 steps
bench-watch *arguments:
    {{venv}} python kernels/benchmarks/watch.py {{arguments}}

# Time an audit of GPT-2 on a GPU
bench-audit:
    {{venv}} python kernels/benchmarks/audit.py

# Time what determinism costs a step on a GPU
bench-determinism:
    {{venv}} python kernels/benchmarks/determinism.py

# Time what recording costs Megatron on a GPU
bench-megatron:
    {{venv}} python kernels/benchmarks/megatron_recording.py

# Time tensor-core numerics against native BF16, on a GPU
bench-tensor-core *arguments:
    {{venv}} python kernels/benchmarks/tensor_core.py {{arguments}}

# Time what recording adds to a step of TRL's GRPO
bench-rollouts *arguments:
    {{venv}} python kernels/benchmarks/rollouts.py {{arguments}}

# Time a portable step of GPT-2 or Llama against a native one
bench-portable *arguments:
    {{venv}} python kernels/benchmarks/portable_step.py {{arguments}}

# Time the comparison of two 4 GB checkpoints against md5sum
bench-checkpoints *arguments:
    {{venv}} python kernels/benchmarks/checkpoints.py {{arguments}}

# Time recording, merging and comparing at millions of rows and a thousand ranks
bench-scale *arguments:
    {{venv}} python kernels/benchmarks/scale.py {{arguments}}

# Count how often `compare --noise` is right about harmless changes and bugs
bench-noise *arguments:
    {{venv}} python kernels/benchmarks/noise.py {{arguments}}

# Count the silent bugs from public trackers that `audit` names, or that TrainCheck detects
bench-silent-bugs *arguments:
    {{venv}} python kernels/benchmarks/silent_bugs/run.py {{arguments}}

# Time the commands against `import torch`
bench-commands:
    {{venv}} python kernels/benchmarks/commands.py

# Do all that CI does
ci:
    .ci/run
