PYTHON ?= python3
# Installed first, so that the project's wider range keeps this build. Override it for another release or index.
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint targets install

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py $(ARGS)

# Tests start many processes, and each would compile the source where Python may not write bytecode.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

targets: $(INSTALLED)
	for target in sm_80 sm_89 sm_90 sm_100 gfx942; do \
		PYTHONPATH=tests $(BIN)/python tests/kernels/compile_for.py $$target || exit; \
	done

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Needs Python 3.11 or later. Set PYTHON to one.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(TORCH)
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
