# Every target makes its own virtual environment. PYTHON is any of 3.11 to 3.14, except 3.14.1.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# Tests start hundreds of processes, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo picture install warm test quick acceptance oldest lock lint format

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet $(INSTALL_FLAGS) --constraint $(CONSTRAINTS) --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo_photos.py .demo/photos
	$(BIN)/caption-assets run .demo/photos --project .demo/project --model smolvlm2-256m
	$(BIN)/caption-assets sql --project .demo/project "select key, caption from captions"

picture: $(READY)
	$(BIN)/python examples/demo_photos.py .demo/photos
	$(BIN)/caption-assets run .demo/photos --project .demo/picture --model smolvlm2-256m --model smolvlm2-500m \
		--verify flag --verify-with smolvlm2-500m
	$(BIN)/python examples/review_picture.py .demo/picture docs/review.webp

install: $(READY)

# Imports the tests, which compiles them and their libraries once for all the processes to come.
warm: $(READY)
	$(BIN)/pytest --collect-only -qqq

# Two at a time, so torch's threads must not spin while they wait.
BOTH := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal $(TEST_FLAGS)

test: $(READY)
	$(BOTH)

quick: $(READY)
	$(BOTH) -m 'not slow and not acceptance'

# ONLY=part_of_a_name picks tests. RECORD=1 writes the measured figures into the docs.
acceptance: $(READY)
	RECORD_FIGURES=$(RECORD) $(BIN)/pytest -m acceptance --verbose --durations=0 --durations-min=10 -k '$(ONLY)'

# The tests, with every dependency at its lower bound.
oldest: build/oldest.txt
	$(MAKE) test VENV=build/oldest CONSTRAINTS=$<

build/oldest.txt: pyproject.toml
	mkdir -p build
	sed -n '/^dependencies/,/^dev/s/.*"\([a-z0-9._-]*\)>=\([0-9.]*\).*/\1==\2/p' $< > $@

# Moves constraints.txt to the newest versions that pyproject.toml allows.
lock:
	rm -rf build/lock
	$(MAKE) build/lock/.ready VENV=build/lock CONSTRAINTS=/dev/null
	build/lock/bin/pip freeze --exclude-editable > constraints.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
