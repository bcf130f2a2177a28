PYTHON ?= python3
TORCH ?= torch==2.13.0
LIGHTNING ?= lightning==2.6.6 pytorch-lightning==2.6.6
VENV ?= .venv
OLDEST_PYTHON ?= $(PYTHON)
OLDEST_VENV ?= .venv-oldest
NEWEST_PYTHON ?= $(PYTHON)
NEWEST_VENV ?= .venv-newest
BIN := $(VENV)/bin
READY := $(VENV)/.ready
STACKS := $(VENV)-stacks
CARD := .venv-card
CARD_TORCH := torch==2.14.1
ON_CARD := tests/gpu/stand_in/run $(CARD)/bin/python
# These are the lower bounds of pyproject.toml.
OLDEST := PYTHON=$(OLDEST_PYTHON) VENV=$(OLDEST_VENV) TORCH=torch==2.6.0 \
	LIGHTNING='lightning==2.6.0 pytorch-lightning==2.6.0'
NEWEST := PYTHON=$(NEWEST_PYTHON) VENV=$(NEWEST_VENV) TORCH=torch LIGHTNING='lightning pytorch-lightning'
# The tests with these marks have targets of their own.
SEPARATE := gpu or browser or hub or loggers or libraries or wheel
BIOME := npx --yes @biomejs/biome@2.6.12
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# A third of the installed source, which the tests hardly import.
SELDOM_IMPORTED := /(tests?|testing/_internal|pip|debugpy|textual|fontTools|mypyc?|jedi|lexers|sympy/(physics|stats))/

.PHONY: setup demo test test-gpu test-card test-browser test-hub test-loggers test-libraries lint lint-js score recordings \
	bench bench-gpu bench-card bench-tab bench-compile bench-restarts bench-stacks private-names quick \
	test-wheel test-versions test-oldest test-newest setup-oldest setup-newest

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	@# It is one command, since a second one would replace an old torch to suit the other packages.
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' $(LIGHTNING) -r requirements-dev.txt -e '.[all]'
	@# pip would compile on one core. A few files are for other Pythons, and fail.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' $(VENV)/lib || true
	touch $@

demo: $(READY)
	$(BIN)/guardtrain run --config examples/small_budget.yaml -- $(BIN)/python examples/train.py
	$(BIN)/guardtrain run --config examples/small_budget.yaml -- $(BIN)/python examples/native_leak.py
	$(BIN)/python examples/demo.py

# With LONG=1, the tests that are marked long run too.
test: $(READY)
	$(BIN)/python -m compileall -q -x '/test_' guardtrain tests
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not ($(SEPARATE)$(if $(LONG),, or long))'

quick: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not ($(SEPARATE) or long or slow)'

# It packs only the files that git tracks.
test-wheel: $(READY)
	$(BIN)/pytest -q -m wheel tests/test_wheel.py

# It goes on after a failure. Each environment has a CUDA build of torch, which takes 6 GB.
test-versions:
	$(MAKE) --jobs=1 --keep-going test-oldest test-newest

test-oldest: setup-oldest
	$(MAKE) test LONG=1 $(OLDEST)

test-newest: setup-newest
	$(MAKE) test LONG=1 $(NEWEST)

setup-oldest:
	$(MAKE) setup $(OLDEST)

# An environment that is there already may be behind. Naming the package keeps pip within its ranges.
setup-newest:
	$(MAKE) setup $(NEWEST)
	$(NEWEST_VENV)/bin/pip install --quiet --upgrade torch lightning pytorch-lightning -e .

test-gpu: $(READY)
	$(BIN)/pytest -q -m gpu

# The stand-in card needs g++, and a CUDA build of torch, which takes 6 GB. It goes on after a failure.
# As in the tests, malloc's threshold is fixed, or it would be luck how far the workers' heaps spread on the host.
test-card:
	$(MAKE) setup VENV=$(CARD) TORCH=$(CARD_TORCH)
	status=0; \
	$(ON_CARD) -m pytest -q -m gpu -n 2 --dist worksteal || status=1; \
	MALLOC_MMAP_THRESHOLD_=131072 \
	$(ON_CARD) benchmarks/scenarios/score.py --root benchmarks/scenarios/cuda --accelerator cuda || status=1; \
	exit $$status

# Needs Chromium or Chrome, on PATH or named by CHROMIUM.
test-browser: $(READY)
	$(BIN)/pytest -q -m browser

# Downloads distilgpt2. Naming torch keeps pip from replacing it.
test-hub: $(READY)
	$(BIN)/pip install --quiet '$(TORCH)' 'transformers>=5,<6' 'accelerate>=1,<2'
	$(BIN)/pytest -q -m hub

# Nothing leaves the machine: W&B is offline, and MLflow's store is a folder.
test-loggers: $(READY)
	$(BIN)/pip install --quiet 'wandb>=0.22,<1' 'mlflow-skinny>=3,<4' 'optuna>=4,<6'
	$(BIN)/pytest -q -m loggers

test-libraries: $(READY)
	$(BIN)/pip install --quiet '$(TORCH)' lxml pyarrow rasterio spacy
	$(BIN)/pytest -q -m libraries

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Node.js. `$(BIOME) check --write` mends what it can.
lint-js:
	$(BIOME) ci --error-on-warnings

score: $(READY)
	$(BIN)/python benchmarks/scenarios/score.py

# Run it when the decisions are meant to change, and read the diff that it prints.
recordings: $(READY)
	$(BIN)/python -m tests.policy.record

# Run it after a change in guardtrain/patching/table.py.
private-names: $(READY)
	$(BIN)/python -m tests.patching.page

bench: $(READY)
	-$(BIN)/pip install --quiet '$(TORCH)' traceml-ai
	-$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.overhead --parts
	$(BIN)/python -m benchmarks.counts
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python benchmarks/report.py
	$(BIN)/python -m benchmarks.many_runs
	$(BIN)/python benchmarks/tracing.py
	$(BIN)/python benchmarks/kill_at_cap.py
	$(BIN)/python -m benchmarks.spill
	$(BIN)/python benchmarks/restarts/cases.py

# It goes on after a failure.
bench-restarts: $(READY)
	status=0; \
	$(BIN)/python benchmarks/restarts/score.py --leak native || status=1; \
	$(BIN)/python benchmarks/restarts/score.py --leak objects || status=1; \
	$(BIN)/python benchmarks/restarts/score.py --leak tensors || status=1; \
	$(BIN)/python benchmarks/restarts/score.py --ranks 2 --jobs 1 || status=1; \
	exit $$status

# The stacks' libraries get an environment of their own, which sees the packages of the first.
$(STACKS)/.ready: $(READY) benchmarks/restarts/stacks/requirements.txt
	$(BIN)/python -m venv $(STACKS)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(STACKS)/bin/python $(SITE_PACKAGES))/development.pth"
	$(STACKS)/bin/pip install --quiet '$(TORCH)' -r benchmarks/restarts/stacks/requirements.txt
	@# litdata brings torchvision, and runs without it. One that is built for another torch breaks Lightning's import.
	$(STACKS)/bin/pip uninstall --quiet --yes torchvision
	touch $@

# Nothing leaves the machine: the data is local, and the libraries are offline.
bench-stacks: $(STACKS)/.ready
	$(STACKS)/bin/python benchmarks/restarts/score.py --stacks

# Needs a CUDA device, and a torch for it, as with TORCH=torch==2.14.1. It goes on after a failure.
bench-gpu: $(READY)
	status=0; \
	$(BIN)/pytest -q -m gpu || status=1; \
	$(BIN)/python benchmarks/scenarios/score.py --root benchmarks/scenarios/cuda --accelerator cuda || status=1; \
	$(BIN)/python benchmarks/restarts/cases.py --accelerator cuda 'no workers' 'two workers' killed || status=1; \
	$(BIN)/python -m benchmarks.overhead --accelerator cuda 'empty callback' MemoryGuard || status=1; \
	exit $$status

bench-card:
	$(MAKE) setup VENV=$(CARD) TORCH=$(CARD_TORCH)
	$(ON_CARD) -m tests.gpu.made_up_jobs 0 200
	$(ON_CARD) -m benchmarks.overhead --accelerator cuda MemoryGuard DeviceStatsMonitor

# Needs Chromium, as test-browser does.
bench-tab: $(READY)
	$(BIN)/python -m benchmarks.tab

# torchvision has to be built for the torch that is installed, as with TORCH=torch==2.14.1.
bench-compile: $(READY)
	$(BIN)/pip install --quiet '$(TORCH)' torchvision 'transformers>=5,<6' pytorch-forecasting
	$(BIN)/python -m benchmarks.cures
	$(BIN)/python -m benchmarks.parity
