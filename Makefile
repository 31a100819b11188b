PYTHON ?= python3
BIN := .venv/bin

OUT ?= outputs/gpu-check
DEVICE ?= gpu

.PHONY: run test lint install gpu-check

run: install
	$(BIN)/python -m trainkit model=lenet optim=adam $(ARGS)

test: .venv/tested
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the Python at hand: a GPU machine has its own torch, and maybe no network.
gpu-check:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu_check.py --device "$(DEVICE)" --out "$(OUT)"

install: .venv/installed

# The tests also need the `pretrained` extra, which a first run should not have to wait for.
.venv/tested: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[pretrained]"
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
