PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
FLOORS := .venv-floors

.PHONY: demo test lint cookbook peers s3 floors

demo: $(INSTALLED)
	$(BIN)/prefetch-rag demo

# Two processes of one thread are quicker than one of two.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -rsfE

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The quick tests, on the lowest versions that pyproject.toml allows.
floors: $(FLOORS)/.installed
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest --numprocesses 2 --dist loadfile -rsfE -m "not slow"

$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python -m pip install -q -c constraints.txt uv
	$(FLOORS)/bin/uv pip install --python $(FLOORS) --resolution lowest-direct \
	-e ".[langchain,llama-index,s3,ray,serve,dev]"
	touch $@

# The S3 server that some tests start. Without it, they are skipped.
s3: .venv/s3/bin/minio
.venv/s3/bin/minio: | $(INSTALLED)
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/s3" --channel conda-forge minio-server

# Runs the notebooks and saves their outputs.
cookbook: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_VERBOSITY=error \
	TRANSFORMERS_VERBOSITY=error PYTHONWARNINGS=ignore \
	jupyter execute --inplace $(or $(NOTEBOOKS),cookbook/*.ipynb)

# Builds llama.cpp for this CPU, then runs the benchmark: make peers ARGS="--quick"
peers: $(INSTALLED)
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/python -m pip install -q \
	-c constraints.txt --no-binary llama-cpp-python -e ".[peers]"
	$(BIN)/python -m benchmarks.peers $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[langchain,llama-index,s3,ray,serve,dev]"
	touch $@
