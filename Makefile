# Each target first sets up what it needs, under .venv. TORCH=2.11 picks that version of torch.
PYTHON ?= python3
TORCH ?=
TESTS ?=
# EXTRA=dashboard adds Ray's dashboard and metrics, which make every cluster slower to start.
EXTRA ?=

# Without cached bytecode, every process that imports torch or Ray starts several times slower.
unexport PYTHONDONTWRITEBYTECODE

UV := .venv/uv/bin/uv
ENV := .venv/torch$(TORCH)$(EXTRA)

PYTEST := $(ENV)/bin/python -m pytest -n 2 --dist loadfile --durations 10

.PHONY: example test test-slow test-hooks test-all lint benchmark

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
	$(PYTEST) -m 'not any_torch' tests/inductor $(TESTS)

# Every test, and those of the hooks on the oldest and the newest torch too.
test-all:
	$(MAKE) test test-slow TORCH=2.14
	$(MAKE) test-hooks TORCH=2.11
	$(MAKE) test-hooks TORCH=2.16 EXTRA=dashboard TESTS=tests/cluster/coordinator/test_dashboard.py

lint: $(ENV)/.ready
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy
	$(ENV)/bin/lint-imports

benchmark: $(ENV)/.ready
	$(ENV)/bin/python -m benchmarks.cold_start

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

$(ENV)/.ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(ENV)
	$(UV) pip install --quiet --python $(ENV) --editable '.[test,lint$(EXTRA:%=,%)]' $(if $(TORCH),'torch==$(TORCH).*')
	touch $@
