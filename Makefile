# `make demo`, `make test` and `make test-system` install all that they need.

BIN := .venv/bin
SIDE_BY_SIDE := --dist loadgroup --no-loadscope-reorder
SYSTEM_PARTS := test-slow test-rabbitmq-4 test-other-folders test-kubernetes test-browser test-training
NAMED_FOLDERS := compose seeds netns three_nodes training kubernetes browser
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest test-system $(SYSTEM_PARTS) install format pins schemas
.SILENT:

# Without brokers the demo runs on the in-memory planes.
demo:
	scripts/install-python cpu
	scripts/install-brokers || true
	$(BIN)/dualplane demo $(ARGS)

test: install
	$(BIN)/ruff check --quiet .
	$(BIN)/ruff format --check --quiet .
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# The two halves of `make test`. The linters take what time the tests leave.
lint:
	nice $(BIN)/mypy --no-error-summary
	report=$$(nice $(BIN)/lint-imports) || { echo "$$report"; exit 1; }

# More processes than a small machine has cores, since the tests of clusters mostly wait.
pytest:
	$(BIN)/pytest -q -n 5 $(SIDE_BY_SIDE) $(ARGS)

# All that `make test` leaves out: tests/system, and the tests elsewhere that are marked slow, hub or rtsp.
# The seeds go to whichever process first runs out of compose's tests.
# The last line runs alone, since on a busy machine its tests would take a slow box for a dead one.
test-system: install
	scripts/install-python cpu dev train
	scripts/install-system-tools
	$(BIN)/pytest -q -n 2 $(SIDE_BY_SIDE) tests/system/compose tests/system/seeds $(ARGS)
	$(MAKE) --no-print-directory --jobs 3 --output-sync $(SYSTEM_PARTS)
	$(BIN)/pytest -q tests/system/netns tests/system/three_nodes

# Parts of test-system, which installs their programs.
test-slow:
	DUALPLANE_MEDIAMTX=$(CURDIR)/.venv/system/programs/bin/mediamtx $(BIN)/pytest -q -n 3 $(SIDE_BY_SIDE) -m "slow or hub or rtsp"

# So that a new folder under tests/system runs without a line here.
test-other-folders:
	$(BIN)/pytest -q tests/system $(NAMED_FOLDERS:%=--ignore=tests/system/%)

test-training:
	scripts/install-python cpu dev train
	$(BIN)/pytest -q tests/system/training

test-rabbitmq-4:
	DUALPLANE_RABBITMQ_SERVER=.venv/system/programs/bin/rabbitmq-server $(BIN)/pytest -q -m brokers tests/contract tests/integration/disks/test_up.py

test-kubernetes:
	$(BIN)/pytest -q tests/system/kubernetes

test-browser:
	$(BIN)/pytest -q tests/system/browser

install:
	scripts/install-python cpu dev
	scripts/install-brokers
	scripts/install-mosquitto

format:
	scripts/install-python cpu dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

pins:
	scripts/update-pins

schemas:
	scripts/install-python cpu dev
	$(BIN)/python -m scripts.generate_schemas
