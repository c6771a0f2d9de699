# Development tasks. Pass options in ARGS, as in `sudo make test ARGS=--slow`.
.PHONY: help install hooks format lint unit test coverage fuzz conformance benchmark ci

help: ## List the tasks
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "%-12s %s\n", $$1, $$2}' Makefile

install: ## Create .venv with cri-shim and the development tools
	scripts/install python

hooks: ## Install the pre-commit hooks
	scripts/install lint
	.venv/bin/pre-commit install

format: install ## Apply ruff's fixes and formatting
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format

lint: ## Run ruff, shellcheck, import-linter and mypy
	scripts/lint

unit: install ## Run the tests that need no root
	.venv/bin/pytest tests/unit tests/fuzz $(ARGS)

test: ## Run all tests and the conformance suite (root)
	scripts/test $(ARGS)

coverage: install ## Report line coverage, including subprocesses (root)
	scripts/coverage $(ARGS)

fuzz: install ## Fuzz each parser with atheris, by default for 60 s
	PATH="$$PATH:.tools/uv/bin" uv run --frozen --with atheris python -m tests.fuzz $(ARGS)

conformance: ## Run the conformance suite and critest (root)
	conformance/run $(ARGS)

benchmark: ## Compare timings with containerd and CRI-O (root)
	benchmarks/run $(ARGS)

ci: ## Run every check that a change must pass (root)
	.ci/run
