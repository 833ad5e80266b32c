PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
REQUIRED := .venv/.required
EXTRAS := langchain,llama-index,files,train,s3,ray,serve,dev
FLOORS := .venv-floors
# Two processes of one thread are quicker than one of two.
PYTEST := pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -rsfE
# uv writes no bytecode, so each module is compiled at its first import. That must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check lint cookbook peers s3 arm floors

demo: $(REQUIRED)
	$(BIN)/prefetch-rag demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# The tests that need no real model and no server.
check: lint
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# The quick tests, on the lowest versions that pyproject.toml allows.
floors: $(FLOORS)/.installed
	OMP_NUM_THREADS=1 $(FLOORS)/bin/$(PYTEST) -m "not slow"

# Copies, because NLTK refuses data files that are hard links.
$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python -m pip install -q -c constraints.txt uv
	$(FLOORS)/bin/uv pip install --python $(FLOORS) --link-mode copy --resolution lowest-direct \
	-e ".[$(EXTRAS)]"
	touch $@

# The S3 server that some tests start. Without it, they are skipped.
s3: .venv/s3/bin/minio
.venv/s3/bin/minio: | $(INSTALLED)
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/s3" --channel conda-forge minio-server

# The emulator and the cross compilers that some tests use, on Debian. Without them, they are skipped.
arm:
	apt-get update -qq
	apt-get install -qq --no-install-recommends qemu-user clang lld gcc-aarch64-linux-gnu libc6-dev-arm64-cross

# Runs the notebooks and saves their outputs.
cookbook: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_VERBOSITY=error \
	TRANSFORMERS_VERBOSITY=error PYTHONWARNINGS=ignore \
	jupyter execute --inplace $(or $(NOTEBOOKS),cookbook/*.ipynb)

# This needs `ollama` and `llama-server`: make peers ARGS="DATA FILE.gguf --out FOLDER"
peers: $(INSTALLED)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[peers]"
	$(BIN)/python -m benchmarks.peers $(ARGS)

# The demo needs no extra.
$(REQUIRED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

# torch comes through pip, whose configuration may name the build that suits this machine.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt --no-deps --no-compile torch uv
	$(BIN)/uv pip install --python $(BIN)/python --link-mode copy -c constraints.txt \
	-e ".[$(EXTRAS)]"
	touch $@ $(REQUIRED)

$(BIN)/python:
	$(PYTHON) -m venv .venv
