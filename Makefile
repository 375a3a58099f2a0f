PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-system test-versions lint format generate provider-table picture lock bench

demo: $(VENV)/.demo
	@$(BIN)/cachectl demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist loadgroup $(ARGS)

test-system: $(VENV)/.system
	PATH="$$PATH:$(abspath $(BIN))" $(BIN)/pytest -q -n 2 --dist loadgroup -m system $(ARGS)

test-versions:
	.ci/versions

bench: $(VENV)/.bench
	for name in $(or $(ONLY),audit rejitter hitrate curve cold_start stale distance discover stampede service checklist commands client shapes calls applications bloom follow); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || exit; done

generate: $(VENV)/.dev
	$(BIN)/python -m cachectl.cli.manual

provider-table: $(VENV)/.system
	PATH="$$PATH:$(abspath $(BIN))" CACHECTL_WRITE_TABLE=1 $(BIN)/pytest -q -m '' tests/managed/test_matrix.py

picture: $(VENV)/.dev
	$(BIN)/python docs/picture.py

lock: $(VENV)/.dev
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command 'make lock' pyproject.toml -o requirements.lock $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# One stamp for each extra, so that the demo does not wait for the test tools.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.system $(VENV)/.bench: $(VENV)/.%: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cachectl needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock --editable '.[$*]'
	@$(BIN)/python -m compileall -q cachectl  # as pip does for any install but an editable one
	@touch $@
