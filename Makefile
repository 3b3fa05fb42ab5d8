# `make help` lists the targets.
PREFIX ?= /usr/local
FERRULE_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ferrule
OMPI5_PREFIX ?= $(FERRULE_CACHE)/ompi5
CARGO_TARGET_DIR ?= target
export PREFIX DESTDIR FERRULE_CACHE OMPI5_PREFIX CARGO_TARGET_DIR

TOOLS = "$$FERRULE_CACHE/venv/bin"
HEADER = cargo run --locked -q --profile test --example generate-header

.PHONY: all demo check test lint soak seeds long-tests fuzz asan aarch64 gpu bench install uninstall dist deb rpm header docs abi bindings clean help
.NOTPARALLEL:

all: ## Build the command, the library and the plugins under build/
	@scripts/setup.sh build
	cargo build --locked --release
	@DESTDIR= PREFIX="$$PWD/build" scripts/install.sh install

demo: all ## Run a checked MPI ping-pong over ferrule and over Open MPI's own shared memory
	@scripts/setup.sh demo
	@python3 bench/demo.py

check: ## The quick loop: linters, unit tests and the C harness
	@scripts/first_tests.sh check
	$(TOOLS)/pytest c_tests/test_abi.py -m 'not slow'

test: ## Every linter and every suite
	@scripts/first_tests.sh test
	$(TOOLS)/pytest

lint:
	cargo fmt --check
	cargo clippy --locked -q --all-targets -- -D warnings
	$(HEADER) | diff -u include/ferrule.h - || { echo 'include/ferrule.h is stale: run `make header`'; exit 1; }
	shellcheck .ci/run $$(find scripts c_tests -name '*.sh')
	$(TOOLS)/ruff check -q
	$(TOOLS)/ruff format -q --check
	$(TOOLS)/mypy

soak: seeds long-tests fuzz asan aarch64 ## All of the next five, which takes hours

seeds: ## 100,000 seeds of the simulator; FERRULE_SEEDS=FIRST..END picks others
	@scripts/setup.sh build
	FERRULE_SEEDS=$${FERRULE_SEEDS:-100000} cargo test --locked --lib _seeds

long-tests: all ## The tests that `make test` has no time for
	@scripts/setup.sh test
	@scripts/setup.sh soak
	$(TOOLS)/pytest -m soak

fuzz: ## Fuzz each parser of peers' bytes for FUZZ_SECONDS (120); ONLY=WORD picks targets
	@scripts/setup.sh fuzz
	scripts/fuzz.sh $(or $(FUZZ_SECONDS),120) "$(ONLY)"

asan: ## The C harness and the MPI tests under AddressSanitizer; ONLY=WORD picks tests
	@scripts/setup.sh asan
	scripts/test_variant.sh asan -k "$(ONLY)"

aarch64: ## The unit tests and the C harness on emulated aarch64 with 64 KiB pages; ONLY=WORD picks tests
	@scripts/setup.sh aarch64
	scripts/test_variant.sh aarch64 -k "$(ONLY)"

gpu: all ## The tests that need an NVIDIA GPU
	@scripts/setup.sh gpu
	$(TOOLS)/pytest -m gpu

bench: all ## Compare with the stock transports, UCX, MPICH and Intel MPI; needs a quiet machine
	@scripts/setup.sh bench
	python3 bench/compare.py --suite btl
	python3 bench/compare.py --suite rma
	python3 bench/compare.py --suite mtl
	python3 bench/compare.py --suite patterns
	python3 bench/compare.py --suite collectives
	python3 bench/compare.py --suite windows
	python3 bench/nwchem.py
	python3 bench/compare.py --suite tcp
	python3 bench/compare.py --suite threads
	python3 bench/compare.py --suite depth
	python3 bench/fabric.py
	python3 bench/sweep.py build/sweep.svg
	cc -O2 -Wall -Wextra -Werror bench/idle_poll.c -o build/idle_poll -Iinclude -Lbuild/lib -lferrule
	LD_LIBRARY_PATH=build/lib build/idle_poll
	python3 bench/full_node.py
	python3 bench/traffic.py
	FERRULE_PEERS=100000 CARGO_PROFILE_RELEASE_LTO=off cargo test --locked --release --target-dir "$$CARGO_TARGET_DIR/bench" --lib -q -- \
		--nocapture --test-threads 1 thousands_of_peers what_the_proxy_adds simulation::clusters
	python3 bench/fabric_instructions.py
	python3 bench/instructions.py

install: ## Install under PREFIX (/usr/local); DESTDIR is honoured
	@if command -v cargo >/dev/null || [ ! -e build/lib/libferrule.so.1 ]; then $(MAKE) --no-print-directory all; fi
	@scripts/install.sh install

uninstall: ## Remove what install put there
	@scripts/install.sh uninstall

dist: all ## Make a tarball under build/ that works wherever it is unpacked
	@scripts/package.sh dist

deb: all ## Make a Debian package under build/
	@scripts/package.sh deb

rpm: all ## Make an RPM under build/; needs rpmbuild
	@scripts/package.sh rpm

docs: all ## Regenerate the table in docs/settings.md
	{ sed '/^| Name | Default/,$$d' docs/settings.md; build/bin/ferrule settings; } >build/settings.md
	mv build/settings.md docs/settings.md

abi: all ## Take additions to the C ABI into its baseline; needs abidw
	scripts/abi_model.sh include/ferrule.h build/model.so
	abidw --no-corpus-path --no-comp-dir-path --no-show-locs --no-architecture --no-elf-needed build/model.so >c_tests/baseline/ferrule.abi
	nm -D --defined-only --format=just-symbols build/lib/libferrule.so.1 | LC_ALL=C sort >c_tests/baseline/exports.txt

header: ## Regenerate include/ferrule.h from the sources
	$(HEADER) >include/ferrule.h.new && mv include/ferrule.h.new include/ferrule.h

bindings: ## Regenerate the Rust types of rdma-core's and libfabric's headers; needs bindgen
	scripts/generate_bindings.sh >bindings.new && mv bindings.new src/device/verbs/bindings.rs
	scripts/generate_fabric_bindings.sh >bindings.new && mv bindings.new src/fabric/bindings.rs

clean: ## Remove build/ and Cargo's output
	rm -rf build
	cargo clean

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' Makefile
