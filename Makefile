# Every target makes what it needs in $(VENV). `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
SEEDS ?= 1000
MINUTES ?= 30
FUZZ_SECONDS ?= 600
BIN = $(VENV)/bin
COMPILE = $(BIN)/python build_hooks/compile_extension.py
SANITIZED = $(CURDIR)/build/sanitized
SANITIZED_TESTS ?= tests/native

# Tests and benchmarks start many peers, each of which would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help run demo survive test test-slow test-pure test-sanitized test-torch lint
.PHONY: bench simulate soak fuzz extension clean

help:
	@echo 'make run        solve a linear system on two peers (ARGS="--size 8192")'
	@echo 'make demo       an LU whose peers join and leave while it runs'
	@echo 'make survive    a plain mpi4py program is killed and moved, and ends with the same bytes'
	@echo 'make test       the quick tests (ARGS="-k broadcast")'
	@echo 'make test-slow  the slow tests: large messages, long churn, installing, test hosts, Docker'
	@echo 'make test-pure  the quick tests of the transport, communicators and MPI, in pure Python'
	@echo 'make test-sanitized  the tests of the C extension, under AddressSanitizer and UBSan'
	@echo 'make test-torch the tests with PyTorch, which it installs unless the environment has it'
	@echo 'make lint       ruff, mypy, the checks of layers and import cycles, and warnings in the C'
	@echo 'make bench      every comparison, into docs/figures.md (ARGS="messages lu", ARGS=--help)'
	@echo 'make simulate   seeded simulations of the runtime (SEEDS=$(SEEDS), ARGS=--faults)'
	@echo 'make soak       real peers join, leave and are killed (MINUTES=$(MINUTES), ARGS=--mpi4py)'
	@echo 'make fuzz       atheris on each of five decoders (FUZZ_SECONDS=$(FUZZ_SECONDS))'
	@echo 'make extension  compile the C extension if it has changed, as the other targets do'
	@echo 'make clean      remove .venv, the C extension and the caches'

run: $(VENV)/.has-package
	$(BIN)/phoenix-run -n 2 examples/lu.py $(ARGS)

demo: $(VENV)/.has-package
	$(BIN)/python examples/elastic.py $(ARGS)

survive: $(VENV)/.has-package
	$(BIN)/python examples/survive.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/pytest -m "not slow" --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: $(VENV)/.has-libraries
	$(BIN)/pytest -m slow $(ARGS)

test-pure: $(VENV)/.has-test
	PHOENIX_PURE_PYTHON=1 $(BIN)/pytest -m "not slow" --numprocesses auto --maxprocesses 4 \
		--dist loadfile tests/transport tests/comm tests/mpi $(ARGS)

# This runs in a copy of the tree, so that the ordinary build is neither replaced nor loaded. Python
# is not built with the sanitizer, whose library must therefore be preloaded, and it frees too little
# at exit for a check of leaks. Reports go to files, since a test may expect a process to die.
test-sanitized: $(VENV)/.has-test
	rm -rf "$(SANITIZED)" && mkdir -p "$(SANITIZED)"
	tar -c --exclude='*.so' pyproject.toml build_hooks examples phoenix tests | tar -x -C "$(SANITIZED)"
	CC=gcc $(COMPILE) --sanitize --into "$(SANITIZED)/phoenix/_native"
	cd "$(SANITIZED)" && PYTHONPATH="$(SANITIZED)" PYTHONMALLOC=malloc PHOENIX_PURE_PYTHON=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) libstdc++.so.6" \
		ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:log_path='$(SANITIZED)/report'" \
		UBSAN_OPTIONS="print_stacktrace=1:log_path='$(SANITIZED)/report'" \
		"$(abspath $(BIN))/pytest" -m "not slow" --numprocesses auto --maxprocesses 4 \
		tests/sanitizers/sanitized_build.py $(SANITIZED_TESTS) $(ARGS); \
	status=$$?; ! grep --no-messages --no-filename '' "$(SANITIZED)"/report.* && exit $$status

test-torch: $(VENV)/.has-test
	$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/pip install --quiet torch
	$(BIN)/pytest tests/pytorch $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict phoenix build_hooks/compile_extension.py
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python tests/import_cycles.py
	test "$$(uname)" != Linux || $(COMPILE) --strict --into build/lint

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/bench.py $(ARGS)

simulate: $(VENV)/.has-package
	$(BIN)/python -m phoenix.testing --seeds $(SEEDS) $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python benchmarks/soak.py --minutes $(MINUTES) $(ARGS)

fuzz: $(VENV)/.has-fuzz
	for decoder in frame handshake value checkpoint resumption; do \
		$(BIN)/python -m tests.fuzz $$decoder $(FUZZ_SECONDS) || exit; done

# An install compiles the extension too, and so comes first.
run demo survive test test-slow test-torch bench simulate soak fuzz: extension
extension: $(VENV)/.has-package
	@$(COMPILE) --if-changed --optional

clean:
	rm -f phoenix/_native/*.so
	rm -rf .venv .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Phoenix needs Python 3.11 or later; name one, as in: make run PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

EXTRAS = test libraries lint fuzz bench
$(EXTRAS:%=$(VENV)/.has-%): $(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@ $(VENV)/.has-package
