PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench docs run test test-minimum-versions lint

run: $(VENV)/run.stamp
	$(BIN)/isolarm run -c config/demo.yaml

test: $(VENV)/test.stamp
	$(BIN)/isolarm compile
	$(BIN)/pytest -n auto --dist worksteal

test-minimum-versions: | $(BIN)/python
	$(BIN)/python .ci/test_minimum_versions.py

lint: $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/test.stamp
	$(BIN)/python -m isolarm.config.reference > docs/reference.md

BENCHMARKS := alert_quality noise feedback forecast replay_speed detector_accuracy detector_speed files \
	commands templates logs sockets delivery page fleet faults cluster cold_start root_cause
WITH_DATA := alert_quality feedback forecast replay_speed detector_accuracy files templates root_cause
OPTIONS_sockets := --statsd $(VENV)/statsd

.NOTPARALLEL:
bench: $(BENCHMARKS:%=bench-%)

bench-%: $(VENV)/bench.stamp
	$(BIN)/isolarm compile
	$(BIN)/python benchmarks/$*.py $(OPTIONS_$*) \
		$(if $(filter $*,$(WITH_DATA)),--data $(or $(DATA),$(error give DATA=DIR)))

bench-sockets: $(VENV)/statsd

$(VENV)/statsd:
	npm install --prefix $@ statsd

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/%.stamp
EXTRAS_bench := [bench]
EXTRAS_test := [test]
EXTRAS_lint := [test,lint]

$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(EXTRAS_$*)'
	touch $@
