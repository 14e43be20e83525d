# `make demo`, `make test` and `make test-system` install all that they need.

BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-system test-rtsp test-rabbitmq-4 test-kubernetes test-browser install format pins schemas
.SILENT:

# Without brokers the demo runs on the in-memory planes.
demo:
	scripts/install-python cpu
	scripts/install-brokers || true
	$(BIN)/dualplane demo $(ARGS)

# More processes than a small machine has cores, since the tests on real brokers mostly wait.
test: install
	$(BIN)/ruff check --quiet .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	report=$$($(BIN)/lint-imports) || { echo "$$report"; exit 1; }
	$(BIN)/pytest -q -n 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The compose stack on engines of its own, real RTSP, the contract on RabbitMQ 4, Kubernetes, Chromium, and real links.
# The last line runs alone, since on a busy machine its tests would take a slow box for a dead one.
test-system: install
	scripts/install-system-tools
	$(BIN)/pytest -q -m docker -n 2 --dist loadgroup $(ARGS)
	$(MAKE) --no-print-directory --jobs 3 --output-sync test-rtsp test-rabbitmq-4 test-kubernetes test-browser
	$(BIN)/pytest -q -m "netns or three_nodes"

# Parts of test-system, which installs their programs.
test-rtsp:
	DUALPLANE_MEDIAMTX=$(CURDIR)/.venv/system/programs/bin/mediamtx $(BIN)/pytest -q -m rtsp

test-rabbitmq-4:
	DUALPLANE_RABBITMQ_SERVER=.venv/system/programs/bin/rabbitmq-server $(BIN)/pytest -q -m brokers tests/contract tests/integration/disks/test_up.py

test-kubernetes:
	$(BIN)/pytest -q -m kubernetes tests/system/kubernetes

test-browser:
	$(BIN)/pytest -q -m browser tests/system/browser

install:
	scripts/install-python cpu dev train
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
