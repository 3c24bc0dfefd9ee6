# Each target sets up what it needs first. ARGS go to the program that it runs.
BIN := .venv/bin
# The lab makes namespaces and changes user, which takes root.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CI)
# Most tests wait for other processes, so more workers than cores is quicker.
PYTEST := -m pytest -q --dist loadfile --no-loadscope-reorder

.PHONY: demo test lint dist distros bench model fuzz soak

demo:
	@.ci/setup demo
	@PATH="$(CURDIR)/$(BIN):$$PATH" docs/demo.sh

test:
	@.ci/setup test
	.venv39/bin/python $(PYTEST) -n 2 tests/unit tests/simulated
	$(AS_ROOT) $(BIN)/python $(PYTEST) -n 4 $(ARGS)

lint:
	@.ci/setup test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dist:
	@.ci/setup dist
	$(BIN)/python etc/packaging dist

distros:
	@.ci/setup test
	@.ci/setup distros
	$(AS_ROOT) $(BIN)/python -m pytest -v tests/packaging/distros.py $(ARGS)

bench:
	@.ci/setup test bench
	$(AS_ROOT) $(BIN)/python -m tests.bench $(ARGS)

model:
	@.ci/setup demo
	$(BIN)/python -m tests.bench.job_start $(ARGS)
	$(BIN)/python -m tests.bench.boot_model

fuzz:
	@.ci/setup test fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

soak:
	@.ci/setup test
	$(AS_ROOT) $(BIN)/python -m tests.soak $(ARGS)
