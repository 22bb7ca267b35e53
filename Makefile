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

.PHONY: example test lint benchmark

example: $(ENV)/.ready
	$(ENV)/bin/python examples/quick_start.py

test: $(ENV)/.ready
	$(ENV)/bin/python -m pytest -n 2 --dist loadfile --durations 10 $(TESTS)

lint: $(ENV)/.ready
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy

benchmark: $(ENV)/.ready
	$(ENV)/bin/python -m benchmarks.cold_start

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

$(ENV)/.ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(ENV)
	$(UV) pip install --quiet --python $(ENV) --editable '.[test,lint$(EXTRA:%=,%)]' $(if $(TORCH),'torch==$(TORCH).*')
	touch $@
