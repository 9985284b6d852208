PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The scripts that install packages use uv if they find it.
WITH_UV := PATH="$(abspath $(BIN)):$$PATH"
PYTEST := $(WITH_UV) $(BIN)/pytest
# Most tests wait for servers, so even two cores keep three files going.
TOGETHER := --numprocesses 3 --dist loadfile
NOT_QUICK := triton or infrastructure or servers or install
NOT_IN_COMPAT := $(NOT_QUICK) or once

.PHONY: demo soak bench test simulations quick lint docs compat compat-oldest compat-newest pins clean

demo: $(VENV)/.base
	$(BIN)/resilient-infer demo

# Everything. The first run installs the servers.
# IN_PARTS=1 leaves out what `compat`, `simulations` and `test ARGS="-m alone"` run.
test: $(VENV)/.dev
ifdef ARGS
	$(PYTEST) $(ARGS)
else ifdef IN_PARTS
	$(PYTEST) $(TOGETHER) --ignore tests/core -m "not alone and ($(NOT_IN_COMPAT))"
else
	$(PYTEST) $(TOGETHER) -m "not alone"
	$(PYTEST) -m alone
endif

# Their clock is injected, so they can make do with the processor time that other tests leave, however long that takes.
simulations: $(VENV)/.dev
	nice -n 19 $(BIN)/pytest tests/core -m once --numprocesses 2 --timeout 1800

# Without real servers or installs.
quick: $(VENV)/.dev
	$(PYTEST) $(TOGETHER) -m "not ($(NOT_QUICK))" $(ARGS)

SECONDS ?= 600
SEED ?= 1

# Random harm to real Triton servers, under every kind of client.
soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak --seconds $(SECONDS) --seed $(SEED)

# About 80 minutes, on an idle machine. ARGS names rows; see docs/performance.md.
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

# The manual as a site, in build/site. Any warning, such as a broken link, fails it.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# The quick suite, at both ends of the supported range of Python and of each dependency.
compat: $(BIN)/uv
	$(MAKE) --jobs 2 --output-sync compat-oldest compat-newest

compat-oldest: $(BIN)/uv
	$(WITH_UV) bash tests/compat.sh oldest "not ($(NOT_IN_COMPAT))"

compat-newest: $(BIN)/uv
	$(WITH_UV) bash tests/compat.sh newest "not ($(NOT_IN_COMPAT))"

# The versions in the environments that tests build. ARGS=--upgrade takes the latest.
pins: $(VENV)/.dev
	$(WITH_UV) bash tests/servers/pins/refresh.sh $(ARGS)

clean:
	rm -rf .venv .venv-* .mypy_cache .pytest_cache .ruff_cache dist build/site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	@touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(WITH_UV) bash tests/pip_install.sh $(BIN)/python -e '.[dev]'
	@touch $@
