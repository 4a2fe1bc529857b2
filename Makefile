PYTHON ?= python3
# JAX 0.11 and later need it.
NEWEST_PYTHON ?= python3.12
BIN := .venv/bin
BENCHMARKS ?= kernels limits training lora recomputation lowering loading flows neighbors autoencoder keras_ops checking gallery loops attention caches published sparsity
EXAMPLES ?= two_moons conditional_density neighbor_regularizer gradual_pruning rigl sparse_autoencoder
PEERS := matplotlib nflows pzflow zuko torch_geometric transformers peft
XLA_PLUGIN := jax-cuda13-plugin==0.10.1 jax-cuda13-pjrt==0.10.1
PROGRAMS ?= 0:2000
INSTALLED := .venv/installed
# The install compiles no bytecode, to save minutes, so each module must cache its own on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-quick test-promises test-slow test-browser test-xla-gpu test-install test-oldest test-newest docs fuzz lint demo examples bench gpu published gpt2 imports imports-torchax

test: $(INSTALLED)
	$(MAKE) -j2 test-quick lint docs

test-quick: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --quick-xla

test-promises: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m promises --durations=5

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not (download or fuzz or browser or xla_gpu or install)"

test-install: $(INSTALLED)
	$(BIN)/pytest -q -m install tests/test_installation.py

test-oldest:
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/pip install --quiet --no-compile --editable ".[test]" $$($(PYTHON) tests/support/oldest.py)
	.venv/oldest/bin/pytest -q -n 2 --dist loadfile

# Flax may hold JAX back. So its tests come first, and the rest follow without it.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv/newest
	.venv/newest/bin/pip install --quiet --no-compile --upgrade --upgrade-strategy eager --editable ".[test]"
	.venv/newest/bin/pytest -q -n 2 --dist loadfile -k "nnx or libraries or wrap"
	.venv/newest/bin/pip uninstall --quiet --yes flax
	.venv/newest/bin/pip install --quiet --no-compile --upgrade jax
	.venv/newest/bin/pytest -q -n 2 --dist loadfile

docs: $(INSTALLED)
	$(BIN)/mkdocs build

test-browser: $(INSTALLED)
	$(BIN)/python -m pip install --quiet playwright
	$(BIN)/pytest -q -m browser tests/conformance

# The plugin stays out of the environment, where JAX would look for a GPU each time it starts.
test-xla-gpu: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/xla-gpu $(XLA_PLUGIN)
	PYTHONPATH=.venv/xla-gpu JAX_PLATFORMS=cpu $(BIN)/pytest -q -m xla_gpu tests/backends/test_gpu_calls.py

fuzz: $(INSTALLED)
	$(BIN)/pytest -q -s -m fuzz tests/conformance --programs $(PROGRAMS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	MYPYPATH=.editable $(BIN)/mypy -p isolayer

demo: $(INSTALLED)
	$(BIN)/isolayer build examples/models.py
	$(BIN)/python examples/train_digits.py
	$(BIN)/isolayer check examples/models.py --kernels require

# Each exits 1 if it misses its own target. The plots land in the current folder.
examples: $(INSTALLED)
	$(BIN)/python -m pip install --quiet matplotlib
	for name in $(EXAMPLES); do $(BIN)/python examples/$$name.py || exit; done

# With several arenas, memory that a thread has freed would hide a peak.
bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet $(PEERS)
	for name in $(BENCHMARKS); do MALLOC_ARENA_MAX=1 $(BIN)/python -m benchmarks.$$name || exit; done

# It installs nothing. GPU may name parts, or be --rehearse or --help.
gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU)

published gpt2: $(INSTALLED)
	$(BIN)/python -m pip install --quiet transformers
	$(BIN)/python examples/gpt2.py
	$(BIN)/python examples/llama.py
	$(BIN)/pytest -q -s -m download tests/examples

# Each part prints what disagrees, and the last three exit 1 if they miss their targets.
imports: $(INSTALLED)
	$(BIN)/python -m pip install --quiet transformers timm expecttest $$($(BIN)/pip freeze | grep '^torch==')
	for name in samples sweep published speed; do $(BIN)/python -m benchmarks.importing.$$name || exit; done

imports-torchax:
	$(PYTHON) -m venv .venv/torchax
	.venv/torchax/bin/pip install --quiet --no-compile --editable ".[jax,torch]" torch==2.11.0 torchax==0.0.13 transformers
	.venv/torchax/bin/python -m benchmarks.importing.beside_torchax

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
