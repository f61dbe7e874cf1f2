PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-docs test-lowest test-slow test-modules test-release test-remote test-weights test-gpu lint bench

demo: .venv/ready
	$(BIN)/fedloom demo

docs: .venv/ready
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-slow: .venv/ready
	$(BIN)/pytest -q -m "slow and not remote" -n auto --maxprocesses 4 --dist worksteal
	ATEN_CPU_CAPABILITY=default $(BIN)/pytest -q -n 2 tests/test_trainers.py

test-modules: .venv/ready
	$(BIN)/pytest -q -m modules -n 2 tests/test_users_modules.py

test-release: .venv/ready
	$(BIN)/pytest -q -m release -n 2 --dist worksteal tests/release

test-remote: .venv/ready
	$(BIN)/pytest -q -m remote -n 2 --dist loadgroup

test-docs: docs
	$(BIN)/pytest -q -m docs -n 2 --dist worksteal tests/manual

test-lowest: .venv/ready
	$(BIN)/python tools/lowest.py > .lowest.txt
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet --constraint .lowest.txt --editable '.[dev]'
	.venv-lowest/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-weights: .venv/ready
	$(BIN)/pytest -q -m weights

test-gpu: .venv/ready .venv-peers/ready
	$(BIN)/pytest -q -m gpu
	$(BIN)/python benchmarks/speed.py --device cuda --systems fedloom,pfl1

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready .venv-peers/ready .venv-blazefl/ready
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/lora.py
	$(BIN)/python benchmarks/comparison.py
	$(BIN)/python benchmarks/methods.py
	$(BIN)/python benchmarks/population.py
	$(BIN)/python benchmarks/million.py
	$(BIN)/python benchmarks/asynchronous.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/forgetting.py
	$(BIN)/python benchmarks/secure.py

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@

# BlazeFL needs a free-threaded Python, which conda-forge has.
.venv-blazefl/ready: benchmarks/peers/requirements-blazefl.txt
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-blazefl --channel conda-forge python-freethreading=3.14 pip
	.venv-blazefl/bin/python -m pip install --quiet --requirement $<
	touch $@
