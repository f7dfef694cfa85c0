PYTHON ?= python3
STACK ?= invoicing
COUNT ?= 500

UV_VERSION := 0.13.15
UV := .tools/uv/bin/uv
UV_INSTALLED := .tools/uv/installed-$(UV_VERSION)
BIN := .venv/bin
EXPORT := $(UV) export --locked --no-default-groups --extra templates --no-emit-project --no-hashes --no-header --no-annotate

.PHONY: help setup test test-slow test-postgres test-browser dev demo rehearse chaos bench docs lint requirements fill

help: ## List these commands
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

$(UV_INSTALLED):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)
	touch $@

# --locked also fails when uv.lock is behind pyproject.toml.
setup: $(UV_INSTALLED) ## Install the locked dependencies into .venv
	$(UV) sync --locked

test: setup ## Run the tests, but for the slow ones, the browser's and PostgreSQL's
	$(BIN)/pytest -n auto --dist worksteal -m "not slow and not browser and not postgres"

test-slow: setup ## Kill runs at every call, search the state machine, and follow the tutorial
	$(BIN)/pytest -n auto --dist worksteal -m "slow and not postgres"

test-postgres: setup ## Run the tests that need PostgreSQL's server and PgBouncer installed, and fail if one is skipped
	$(BIN)/pytest -n auto --dist worksteal -m postgres --no-skips

test-browser: setup ## Drive the console in Chromium, from PATH or CHROMIUM (SCREENSHOTS=folder keeps a picture of each page)
	$(BIN)/pytest -m browser

dev: setup ## Open the console on the sample app, with some history and no AWS account
	$(BIN)/python -m demo.dev

demo: setup ## Watch a mailing survive a crash, with no AWS account
	$(BIN)/python -m demo

rehearse: setup ## Deploy with SAM onto an emulator and drive the function (WITHOUT=ses:SendEmail takes a permission away)
	$(BIN)/python -m proofs.rehearse $(if $(WITHOUT),--without "$(WITHOUT)")

chaos: setup ## Kill, freeze and throttle real workers, and count duplicates (CHAOS="--short --seed 1")
	$(BIN)/python -m proofs.chaos $(CHAOS)

bench: setup ## Measure speed, memory and cost, and rewrite docs/reference/performance.md (BENCH="--quick --only mailing")
	$(BIN)/python -m benchmarks $(BENCH)

docs: setup ## Rewrite the generated pages of docs/reference from the code
	$(BIN)/python -m docgen

lint: setup ## Check style, types, import order, the generated pages, the template and src/requirements.txt
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m docgen --check
	$(BIN)/eachturn check >/dev/null || $(BIN)/eachturn check
	$(BIN)/eachturn sync --print >.tools/whole-template.yaml
	$(BIN)/cfn-lint .tools/whole-template.yaml
	$(EXPORT) | diff -u src/requirements.txt - || { echo "src/requirements.txt differs from uv.lock. Run: make requirements"; exit 1; }

requirements: $(UV_INSTALLED) ## Rewrite src/requirements.txt, which sam build installs, from uv.lock
	$(EXPORT) --quiet --output-file src/requirements.txt

fill: setup ## Put sample rows and a price list in a deployed stack (STACK=invoicing COUNT=500)
	$(BIN)/python -m invoicing.fill "$(STACK)" --count "$(COUNT)"
