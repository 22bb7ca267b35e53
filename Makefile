# Each target first sets up what it needs, under .venv. TORCH=2.11 picks that version of torch.
PYTHON ?= python3
TORCH ?=
TESTS ?=
# RAY=2.52 picks that version of Ray.
RAY ?=
# EXTRA=dashboard adds Ray's dashboard and metrics, which make every cluster slower to start. EXTRA=recipes adds
# those, Ray Serve and Lightning.
EXTRA ?=

# Without cached bytecode, every process that imports torch or Ray starts several times slower.
unexport PYTHONDONTWRITEBYTECODE

UV := .venv/uv/bin/uv
ENV := .venv/torch$(TORCH)$(EXTRA)$(RAY:%=ray%)

PYTEST := $(ENV)/bin/python -m pytest -n 2 --dist loadfile --durations 10

.PHONY: example test test-slow test-hooks test-all lint benchmark s3-server

example: $(ENV)/.ready
	$(ENV)/bin/python examples/quick_start.py

# The quick tests, which cover each feature with real Ray.
test: $(ENV)/.ready
	$(PYTEST) -m 'not slow' $(TESTS)

# Long faults, whole models and the examples.
test-slow: $(ENV)/.ready
	$(PYTEST) -m slow $(TESTS)

# What can differ between versions of torch.
test-hooks: $(ENV)/.ready
	$(PYTEST) -m 'not any_torch' $(addprefix tests/,frontend background link cut graph kernels tuning) $(TESTS)

# Every test, and those of the hooks on the oldest and the newest torch, and of the cluster on the oldest Ray.
test-all:
	$(MAKE) test test-slow TORCH=2.14
	$(MAKE) test-hooks TORCH=2.11
	$(MAKE) test-hooks TORCH=2.16 EXTRA=dashboard TESTS=tests/cluster/coordinator/test_dashboard.py
	$(MAKE) test test-slow TORCH=2.14 RAY=2.52 TESTS='tests/cluster tests/cli tests/graph/remote'
	$(MAKE) test-slow TORCH=2.14 EXTRA=recipes TESTS='tests/usage/test_unedited.py -k "lightning or serve"'
	$(MAKE) test-slow TORCH=2.11 EXTRA=torchtitan TESTS=tests/usage/test_torchtitan.py

lint: $(ENV)/.ready
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy
	$(ENV)/bin/lint-imports

benchmark: $(ENV)/.ready
	$(ENV)/bin/python -m benchmarks.cold_start

# For tests/store/test_real_s3.py, which skips without it.
s3-server: .venv/s3/bin/weed

.venv/s3/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath .venv/s3) --channel conda-forge seaweedfs

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

$(ENV)/.ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(ENV)
	$(UV) pip install --quiet --python $(ENV) --editable '.[test,lint$(EXTRA:%=,%)]' $(TORCH:%='torch==%.*') $(RAY:%='ray==%.*')
	touch $@
