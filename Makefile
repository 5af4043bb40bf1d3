# Each target builds the environment it needs: .venv/, or the conda one if it is active.
.DEFAULT_GOAL := help
.PHONY: help reproduce test check lint train lab bench publish lock

PYTHON := python3
ifeq ($(CONDA_DEFAULT_ENV),judgelab)
ENV := $(CONDA_PREFIX)
else
ENV := .venv
endif
BIN := $(ENV)/bin
READY := $(ENV)/.judgelab-ready
TOOLS := $(ENV)/.judgelab-tools
# Most of a test's time goes to starting Python, so two processes beat two threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --maxschedchunk 1

# Only the command line counts, so that a DATA or PROFILE in the environment changes nothing.
TAKES_reproduce := NB PROFILE JUDGE PAIRS DATA WORKERS RAY DTYPE DEVICE
TAKES_publish := PROFILE NB DATA RUN SKIP
TAKES_train := ADAPTER DATA STEPS SEED
KNOWN := $(strip $(foreach goal,$(MAKECMDGOALS),$(TAKES_$(goal))) PYTHON)
GIVEN := $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))
ifneq ($(filter-out $(KNOWN),$(GIVEN)),)
$(error Unknown parameter $(filter-out $(KNOWN),$(GIVEN)). Use one of $(KNOWN))
endif
option = $(if $(filter $(1),$(GIVEN)),$(if $($(1)),--$(2)="$$$(1)"))

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-10s %s\n", $$1, $$2}' Makefile

reproduce: $(READY) ## Run the notebooks into runs/ [NB=03 PROFILE=smoke JUDGE=id PAIRS=file DATA=folder WORKERS=2 RAY=address DTYPE=bfloat16 DEVICE=cpu]
	@$(BIN)/judgelab reproduce $(call option,NB,nb) $(call option,PROFILE,profile) $(call option,JUDGE,judge) $(call option,PAIRS,pairs) $(call option,DATA,data) $(call option,WORKERS,workers) $(call option,RAY,ray) $(call option,DTYPE,dtype) $(call option,DEVICE,device)

lab: $(READY) ## Open the notebooks in JupyterLab
	@$(BIN)/judgelab lab

lint: $(TOOLS) ## Style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint ## Style, types and unit tests
	$(PYTEST) -m "not notebooks"

test: lint ## All of check, and run the notebooks and compare their outputs
	$(PYTEST)

train: $(READY) ## Train the adapters into runs/train [ADAPTER=pocket-multi DATA=folder STEPS=n SEED=1]
	@$(BIN)/judgelab train $(call option,ADAPTER,adapter) $(call option,DATA,data) $(call option,STEPS,steps) $(call option,SEED,seed)

bench: $(READY) ## Time the sweeps against other tools, and against their floor
	$(BIN)/python -m pip install -q -c requirements.lock -e ".[bench]"
	$(BIN)/python benchmarks/speed.py

publish: $(READY) ## Refresh the committed notebooks, shipped tables and figures [PROFILE=small NB=06 DATA=folder SKIP=secondary RUN=stored-run.zip]
	@$(BIN)/python scripts/publish.py $(call option,RUN,run) $(call option,SKIP,skip) $(call option,NB,nb) $(call option,PROFILE,profile) $(call option,DATA,data)

lock: $(BIN)/python ## Bring requirements.lock in line with pyproject.toml
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate --custom-compile-command "make lock" -o requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv $(ENV)

$(READY): pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing judgelab into $(ENV). The first time, this takes a few minutes."
	$(BIN)/python -m pip install -q -c requirements.lock -e .
	@touch $@

$(TOOLS): $(READY)
	$(BIN)/python -m pip install -q -c requirements.lock -e ".[test,ray,quantised]"
	@touch $@
