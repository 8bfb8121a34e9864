# `make run` and `make test` install whatever they lack; Rust is the one prerequisite.

SHELL := /bin/bash
.SHELLFLAGS := -euo pipefail -c

# `make PROFILE=quick ...` builds in a fraction of the time, and runs nearly as fast.
PROFILE ?= release
TRIPLE := $(shell uname -m)-unknown-linux-gnu
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
AS_ROOT := $(if $(SUDO),sudo --preserve-env env "PATH=$$PATH" "HOME=$$HOME")
VENV := target/venv
# The agent frameworks need a newer Python than Debian's, and versions of their own.
FRAMEWORKS := target/frameworks
# Their imports take seconds each time, unless bytecode is kept.
FRAMEWORK_TESTS := env PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=$(abspath target/pycache) $(FRAMEWORKS)/bin/python -m pytest --quiet
UV := UV_NATIVE_TLS=1 $(VENV)/bin/uv --quiet
# A fixed load address leaves no relocations to apply, so the two processes that each session runs from this
# executable start sooner and share nearly all of its pages.
STATIC := -C target-feature=+crt-static -C relocation-model=static
REQUIREMENTS := $(shell git ls-files '*requirements.txt' 2>/dev/null || find clients deploy integration -name requirements.txt)
# The released commits, one a line. The current executable must serve the sessions and uppers of each.
RELEASES := $(patsubst %,target/releases/%/isoexec,$(shell cat integration/releases.txt))
# The tests' executable is built as the user and run as root.
BUILD_SUITE := cargo test --locked -p isoexec-integration --test suite --no-run
SUITE = $$($(BUILD_SUITE) --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\/suite-[^"]*\)".*/\1/p')
# Tests spend a third of their time waiting for timers, so more of them run at once than there are CPUs.
SUITE_FLAGS := --quiet --test-threads=$(shell echo $$(($$(nproc) + 2)))

# Installs the Debian packages that are missing. A command of the same name counts, wherever it came from.
define install
@missing=(); for package in $(1); do \
	command -v $$package >/dev/null || dpkg-query -Wf '$${Status}' $$package 2>/dev/null | grep -q 'ok installed' || missing+=($$package); \
done; if (($${#missing[@]})); then \
	$(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$${missing[@]}"; \
fi
endef

# Makes a virtual environment of Python 3.12. uv downloads a Python if it finds none, but cannot where only package
# registries are within reach.
define venv312
if command -v micromamba >/dev/null && [ ! -d target/python ]; then micromamba create -qy -p $(abspath target/python) -c conda-forge python=3.12; fi
PATH="$(abspath target/python)/bin:$$PATH" $(UV) venv --clear --python 3.12 $(1)
endef

.PHONY: compilers build run test test-unit test-suite test-properties test-upgrade test-pod test-debian test-sdks test-clients test-frameworks pin-frameworks test-vm test-dist test-kuberay fuzz lint bench soak dist openapi tools

compilers:
	$(call install,gcc libc6-dev musl-tools)

build: compilers
	RUSTFLAGS='$(STATIC)' cargo build --locked -p isoexec --profile $(PROFILE) --target $(TRIPLE)
	@cp target/$(TRIPLE)/$(PROFILE)/isoexec target/isoexec.new && mv target/isoexec.new target/isoexec

run: build
	$(call install,curl)
	@echo 'In another terminal, paste:'
	@echo '  curl -H "X-EXECD-ACCESS-TOKEN: $$($(SUDO) cat /run/isoexec/token)" localhost:44772/v1/isolated/session -d '\''{"workspace": {"path": "$(CURDIR)"}}'\'
	$(SUDO) target/isoexec serve

tools: $(VENV)/.installed integration/sdk/js/node_modules target/unpacked

$(VENV)/.installed: $(REQUIREMENTS) integration/packages.txt integration/hosts/packages.txt
	$(call install,$(shell cat integration/packages.txt integration/hosts/packages.txt))
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(addprefix -r ,$(REQUIREMENTS))
	touch $@

# Packages that tests only read or start by hand. Installing them would start services, and make host keys.
target/unpacked: integration/unpacked.txt
	rm -rf $@ $@.new && mkdir -p $@.new/root
	cd $@.new && download() { apt-get download -qq $(shell cat $<); } && { download || { $(SUDO) apt-get update -qq && download; }; }
	for package in $@.new/*.deb; do dpkg -x $$package $@.new/root; done
	mv $@.new/root $@ && rm -r $@.new && touch $@

integration/sdk/js/node_modules: integration/sdk/js/package-lock.json | $(VENV)/.installed
	cd integration/sdk/js && npm ci --no-audit --no-fund
	touch $@

$(FRAMEWORKS)/.installed: integration/frameworks/pinned.txt clients/python/pyproject.toml | $(VENV)/.installed
	$(call venv312,$(FRAMEWORKS))
	$(UV) pip install --python $(FRAMEWORKS) --no-deps -r $< -e clients/python
	$(UV) pip install --python $(FRAMEWORKS) --no-deps --target $(FRAMEWORKS)/older deepagents==0.6.12
	touch $@

pin-frameworks: $(VENV)/.installed
	$(UV) pip compile --python-version 3.12 --no-header --no-annotate integration/frameworks/wanted.txt -o integration/frameworks/pinned.txt

# The last four run one test at a time, and so run side by side.
test: test-unit test-suite test-upgrade test-pod
	$(MAKE) --jobs=2 --output-sync test-frameworks test-clients test-debian test-sdks

test-unit: compilers
	cargo test --locked --workspace --exclude isoexec-integration --exclude isoexec-kuberay

# `test-pod` runs all of it under bwrap, so here that gets only the tests in which the host may matter. The native
# isolator is spared the long tests of layers and stores, in which no isolator has a part.
ONLY_IN_POD := images::store:: images::registry:: builds::oracle:: artifacts::kinds:: properties:: chain_of_a_thousand
test-suite: build tools
	suite=$(SUITE); $(AS_ROOT) env ISOEXEC_TEST_ISOLATOR=native $$suite $(SUITE_FLAGS) $(addprefix --skip=,$(ONLY_IN_POD))
	suite=$(SUITE); $(AS_ROOT) env ISOEXEC_TEST_ISOLATOR=bwrap $$suite $(SUITE_FLAGS) sandbox:: roots:: on_images::
	suite=$(SUITE); for isolator in bwrap native; do $(AS_ROOT) env ISOEXEC_TEST_ISOLATOR=$$isolator $$suite $(SUITE_FLAGS) --ignored hung_mounts::; done

# `make test` runs these with fixed seeds. This searches further, from a new seed each time.
test-properties: build tools
	suite=$(SUITE); seed=$${ISOEXEC_TEST_SEED:-$$((RANDOM << 15 | RANDOM))}; cases=$${ISOEXEC_TEST_CASES:-100}; \
	echo "ISOEXEC_TEST_SEED=$$seed ISOEXEC_TEST_CASES=$$cases"; \
	$(AS_ROOT) env ISOEXEC_TEST_SEED=$$seed ISOEXEC_TEST_CASES=$$cases $$suite $(SUITE_FLAGS) properties:: runs::differential

test-upgrade: build tools $(RELEASES)
	suite=$(SUITE); for release in $(abspath $(RELEASES)); do for isolator in bwrap native; do \
		$(AS_ROOT) env ISOEXEC_RELEASED_BIN=$$release ISOEXEC_TEST_ISOLATOR=$$isolator $$suite $(SUITE_FLAGS) --ignored upgrade::; \
	done; done

# A release never changes, so it is built once. It does little work in the tests, so it is not optimised.
target/releases/%/isoexec: | compilers
	@git cat-file -e '$*^{commit}' 2>/dev/null || { \
		echo 'The upgrade test builds commit $*, which this history lacks. In a shallow clone, run: git fetch --unshallow' >&2; \
		exit 1; \
	}
	rm -rf $(@D)/source && mkdir -p $(@D)/source
	git archive $* | tar -x -C $(@D)/source
	cd $(@D)/source && RUSTFLAGS='$(STATIC)' \
		CARGO_PROFILE_QUICK_OPT_LEVEL=0 CARGO_PROFILE_QUICK_DEBUG=false CARGO_PROFILE_QUICK_INCREMENTAL=false \
		cargo build --locked -p isoexec --profile quick --target $(TRIPLE) --target-dir target
	mv $(@D)/source/target/$(TRIPLE)/quick/isoexec $@
	rm -rf $(@D)/source

test-pod: build tools
	suite=$(SUITE); $(AS_ROOT) integration/hosts/pod.sh $$suite $(SUITE_FLAGS)

test-debian: build tools target/debian
	suite=$(SUITE); $(AS_ROOT) integration/hosts/pod.sh $$suite $(SUITE_FLAGS) --ignored roots::debian::

target/debian: integration/hosts/debian.sh | $(VENV)/.installed
	$(AS_ROOT) $< $@ $(VENV)/bin/pip

test-sdks: build tools
	$(AS_ROOT) $(VENV)/bin/python -m pytest --quiet integration/sdk/python
	cd integration/sdk/js && $(AS_ROOT) node --test

test-clients: build tools
	$(AS_ROOT) $(VENV)/bin/python -m pytest --quiet clients/python
	$(AS_ROOT) $(VENV)/bin/python -m pytest --quiet integration/adoption

# LangChain's suite was written for the older deepagents, and contradicts the newer in places.
test-frameworks: build target/debian $(FRAMEWORKS)/.installed
	$(AS_ROOT) $(FRAMEWORK_TESTS) integration/frameworks
	$(AS_ROOT) env PYTHONPATH=$(FRAMEWORKS)/older $(FRAMEWORK_TESTS) integration/frameworks/test_deepagents.py::TestStandardSuite

test-vm: build tools
	suite=$(SUITE); $(AS_ROOT) env ISOEXEC_VM_TIMEOUT=1500 integration/hosts/vm.sh $$suite $$(cat integration/hosts/vm-tests.txt)

test-dist: dist tools target/debian
	$(AS_ROOT) $(VENV)/bin/python -m pytest --quiet integration/install

# It compiles for minutes, and only a change to raycluster.yaml can alter its result.
test-kuberay:
	cargo test --locked -p isoexec-kuberay

# The readers of archives, one after another, for FUZZ_SECONDS in all. What fails is kept in target/fuzz/artifacts.
FUZZ_SECONDS ?= 600
FUZZ_TARGETS := members layer import
fuzz: target/cargo-fuzz/bin/cargo-fuzz
	$(call install,gcc g++ libc6-dev python3 zstd)
	cp Cargo.lock fuzz/
	$< build --sanitizer none --debug-assertions --codegen-units 16 --target-dir target/fuzz
	python3 fuzz/seeds.py target/fuzz/corpus
	mkdir -p target/fuzz/artifacts
	for target in $(FUZZ_TARGETS); do $(AS_ROOT) target/fuzz/$(TRIPLE)/release/$$target target/fuzz/corpus/$$target \
		-max_total_time=$$(($(FUZZ_SECONDS) / $(words $(FUZZ_TARGETS)))) -max_len=32768 -timeout=20 -malloc_limit_mb=48 \
		-dict=fuzz/words.txt -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=target/fuzz/artifacts/$$target-; done

target/cargo-fuzz/bin/cargo-fuzz:
	cargo install --locked --root target/cargo-fuzz cargo-fuzz@0.13.2

lint: compilers tools $(FRAMEWORKS)/.installed
	cargo fmt --all --check
	rustfmt --edition 2024 --check fuzz/src/*.rs fuzz/src/bin/*.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict --exclude adapters/ clients/python/src deploy/ray deploy/package fuzz
	$(VENV)/bin/mypy --strict --python-version 3.12 --python-executable $(FRAMEWORKS)/bin/python clients/python/src/isoexec/adapters

# `make bench BENCH='--url URL --token TOKEN'` measures another server of this API, and `NITROBOX=1` adds that rival.
bench: build tools target/task.tar $(if $(NITROBOX),target/nitrobox)
	$(call install,rsync)
	cargo build --locked --profile quick -p isoexec-integration --bin bench
	$(AS_ROOT) target/quick/bench $(if $(NITROBOX),--nitrobox target/nitrobox/bin/python) $(BENCH)

target/task.tar: integration/hosts/task.sh | target/debian
	$(AS_ROOT) $< $@ $(VENV)/bin/pip target/debian/project.tar.gz

target/nitrobox: | $(VENV)/.installed
	$(call venv312,$@.new) --relocatable
	$(UV) pip install --python $@.new nitrobox==0.1.0
	mv $@.new $@

soak: build tools
	cargo build --locked --profile quick -p isoexec-integration --bin soak
	$(AS_ROOT) target/quick/soak $(SOAK)

dist: build
	$(call install,python3)
	deploy/package/build.sh

openapi: build
	target/isoexec openapi > docs/openapi.json
