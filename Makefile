# `make help` lists the targets.
PREFIX ?= /usr/local
FERRULE_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ferrule
OMPI5_PREFIX ?= $(FERRULE_CACHE)/ompi5
CARGO_TARGET_DIR ?= target
export PREFIX DESTDIR FERRULE_CACHE OMPI5_PREFIX CARGO_TARGET_DIR

TOOLS = "$$FERRULE_CACHE/venv/bin"
UNIT_TESTS = cargo test --locked --lib --no-run && timeout 600 cargo test --locked --lib -q
HEADER = cargo run --locked -q --profile test --example generate-header

.PHONY: all demo check test lint bench install uninstall header bindings clean help
.NOTPARALLEL:

all: ## Build the library, the plugin and the header under build/
	@scripts/setup.sh build
	cargo build --locked --release
	@DESTDIR= PREFIX="$$PWD/build" scripts/install.sh install

demo: all ## Run a checked MPI ping-pong over ferrule and over Open MPI's own shared memory
	@scripts/setup.sh demo
	@python3 bench/demo.py

check: all ## The quick loop: linters, unit tests and the C harness
	@scripts/setup.sh check
	@$(MAKE) --no-print-directory lint
	$(UNIT_TESTS)
	$(TOOLS)/pytest c_tests/test_abi.py -m 'not slow'

test: all ## Every linter and every test
	@scripts/setup.sh test
	@$(MAKE) --no-print-directory lint
	$(UNIT_TESTS)
	$(TOOLS)/pytest

lint:
	cargo fmt --check
	cargo clippy --locked -q --all-targets -- -D warnings
	$(HEADER) | diff -u include/ferrule.h - || { echo 'include/ferrule.h is stale: run `make header`'; exit 1; }
	shellcheck .ci/run $$(find scripts c_tests -name '*.sh')
	$(TOOLS)/ruff check -q
	$(TOOLS)/ruff format -q --check
	$(TOOLS)/mypy

bench: all ## Compare with the stock transports, UCX and MPICH; needs a quiet machine
	@scripts/setup.sh bench
	python3 bench/compare.py --suite btl
	python3 bench/compare.py --suite rma
	python3 bench/sweep.py build/sweep.svg
	cc -O2 -Wall -Wextra -Werror bench/idle_poll.c -o build/idle_poll -Iinclude -Lbuild/lib -lferrule
	LD_LIBRARY_PATH=build/lib build/idle_poll
	python3 bench/cost.py

install: ## Install under PREFIX (/usr/local); DESTDIR is honoured
	@if command -v cargo >/dev/null || [ ! -e build/lib/libferrule.so.1 ]; then $(MAKE) --no-print-directory all; fi
	@scripts/install.sh install

uninstall: ## Remove what install put there
	@scripts/install.sh uninstall

header: ## Regenerate include/ferrule.h from the sources
	$(HEADER) >include/ferrule.h.new && mv include/ferrule.h.new include/ferrule.h

bindings: ## Regenerate the Rust types of rdma-core's headers; needs bindgen
	scripts/generate_bindings.sh >bindings.new && mv bindings.new src/device/verbs/bindings.rs

clean: ## Remove build/ and Cargo's output
	rm -rf build
	cargo clean

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' Makefile
