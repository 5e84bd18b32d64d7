PYTHON ?= python3
BIN := .venv/bin

export OMP_NUM_THREADS ?= 1

.PHONY: demo test test-cuda test-fake-cuda test-installed port setup lint format bench test-upstream test-bite rebase test-rebase requirements

demo: setup
	$(BIN)/python examples/demo.py $(ARGS)

# A release, such as 2.14.1, for `make test` and `make rebase`.
TORCH ?= torch
export TORCH

# These set up what they need themselves.
CHECKS = PYTHONPATH="$$PWD/tools" $(PYTHON) -m checks

ifeq ($(value TORCH),torch)
test: setup
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)
else
test:
	$(CHECKS).release "$$TORCH" $(ARGS)
endif

test-cuda: setup
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(MAKE) test

# Needs no GPU.
test-fake-cuda:
	$(MAKE) test ARGS=test/fake_cuda

# Needs no network. ARGS="--help" lists the options.
test-installed:
	$(CHECKS).installed $(ARGS)

# ARGS="--check" writes nothing, and ARGS="--edit 2.14.1" makes a work tree.
port: setup
	$(BIN)/torch-patches port $(ARGS)

setup: .venv/requirements.txt
	@$(BIN)/python setup.py --quiet develop

.venv/requirements.txt: requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("torch needs Python 3.11 or later: name one with PYTHON=")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.txt uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -r requirements.txt
	cp requirements.txt $@

lint: setup
	PATH="$$PWD/$(BIN):$$PATH" lintrunner --all-files

format: FORMATTED = $(filter-out torch/%,$(shell git ls-files '*.py')) \
	$(addprefix worktree/,$(shell git ls-files 'torch/*.py'))
format: setup
	$(BIN)/ruff check --quiet --fix-only --config pyproject.toml $(FORMATTED)
	$(BIN)/ruff format --quiet --config pyproject.toml $(FORMATTED)

# ARGS go to training_speed.py and STEP_ARGS to step_speed.py, as in ARGS="--device cuda".
bench: setup
	$(BIN)/python benchmarks/overlay_cost.py
	$(BIN)/python benchmarks/call_cost.py
	$(BIN)/python benchmarks/attention_gain.py
	TORCH_PATCHES=off $(BIN)/python benchmarks/export_cost.py --retrace 100
	$(BIN)/python benchmarks/export_cost.py
	TORCH_PATCHES=off $(BIN)/python benchmarks/op_call.py
	$(BIN)/python benchmarks/op_call.py
	$(BIN)/python benchmarks/backward_profile.py
	$(BIN)/python benchmarks/derivative_speed.py
	$(BIN)/python benchmarks/training_speed.py $(ARGS)
	$(BIN)/python benchmarks/step_speed.py --json build/step_speed.json $(STEP_ARGS)
	$(BIN)/python benchmarks/training_chart.py build/step_speed.json --workloads "distilgpt2, 4 micro-batches"

# FILES and PATCHES choose what to check. PYTORCH names a checkout to take tests from.
test-upstream: setup
	$(BIN)/python -m checks.upstream $(strip $(FILES)) $(if $(PYTORCH),--pytorch "$$PYTORCH")

# PATCHES chooses patches, and ARGS="--help" lists the options.
test-bite: setup
	$(BIN)/python -m checks.bite $(ARGS) $(PATCHES)

# Moves the work tree onto the newest torch, or onto TORCH.
NO_DEPS = --no-deps
rebase: setup
	rm -rf build/rebase
	$(BIN)/uv pip install --python $(BIN)/python $(NO_DEPS) --target build/rebase \
		"$$(printf %s "$$TORCH" | sed 's/^[0-9][0-9a-z.+]*$$/torch==&/')"
	$(BIN)/torch-patches rebase build/rebase

# Then runs the series' tests on that torch.
test-rebase: NO_DEPS =
test-rebase: rebase
	git -C worktree diff-tree --patch --binary $$(git -C worktree rev-list --max-parents=0 HEAD) HEAD \
		| git -C build/rebase --git-dir=/dev/null apply --whitespace=nowarn
	TORCH_PATCHES=off PYTHONPATH="$$PWD/build/rebase" \
		$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile build/rebase/test $(ARGS)

requirements: .venv/requirements.txt
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate --no-header requirements.in -o requirements.txt
