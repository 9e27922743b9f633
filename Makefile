# Each target sets up all that it needs: Debian packages, uv and .venv.

PYTHON ?= python3
DEMO_PACKAGES := iproute2 libbpf1 nftables
TEST_PACKAGES := \
	chromium \
	chromium-driver \
	conntrack \
	curl \
	iperf3 \
	libgtp6 \
	libosmoctrl0 \
	libosmovty9 \
	libsodium23 \
	kcptun \
	bpftool \
	fish \
	mandoc \
	zsh
# Installing these would start a server or hook into apt, so they are only unpacked. The first on offer is enough.
TEST_UNPACKED := promtool,prometheus osmo-ggsn needrestart
MACHINE_PACKAGES := curl debian-archive-keyring debootstrap procps

# Without root, the packages that the demo needs are unpacked here too.
UNPACKED := $(CURDIR)/.tools/root
MULTIARCH := $(shell uname -m)-linux-gnu
export PATH := $(CURDIR)/.venv/bin:$(PATH):/usr/sbin:/sbin:$(CURDIR)/.tools/bin
export PATH := $(PATH):$(UNPACKED)/usr/sbin:$(UNPACKED)/usr/bin:$(UNPACKED)/sbin:$(UNPACKED)/bin
export LD_LIBRARY_PATH := $(UNPACKED)/usr/lib/$(MULTIARCH):$(UNPACKED)/lib/$(MULTIARCH)$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))

CYTHON_MODULES = $(subst /,.,$(patsubst ext/%.pyx,%,$(shell find ext -name '*.pyx')))

.PHONY: demo test test-install test-capture test-upgrade test-guest test-fleet sanitize lint clean
.PHONY: figures release test-release test-kubernetes test-slow test-arm last-release

demo:
	@$(PYTHON) scripts/bootstrap.py $(DEMO_PACKAGES)
	scripts/awake .venv/bin/warpbench demo $(ARGS)

# Between them, these two run every test_*.py.
test: MARKS := not slow
test-slow: MARKS := slow
test test-slow:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional $(TEST_PACKAGES) \
		--unpack $(TEST_UNPACKED)
	scripts/awake .venv/bin/pytest -ra -m '$(MARKS)' $(ARGS)

# Builds and installs a wheel from the sdist, and the last commit with pip, and runs each one's demo.
test-install:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional git
	scripts/awake .venv/bin/pytest -ra tests/packaging/check_install.py $(ARGS)

# The slower tests of capture: endpoints' options, a crowd let go, random hosts, and a real WireGuard.
test-capture:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) \
		--optional conntrack iperf3 procps wireguard-go wireguard-tools
	scripts/awake .venv/bin/pytest -ra \
		$(filter-out %_upgrade.py,$(wildcard tests/capture/check_*.py)) $(ARGS)

# The way up from a running 0.2.0. RELEASED names a built checkout of it, or one is made.
RELEASED_COMMIT := faacf2c7b37877b5dbd6dfa0257ae5ba6bd3e901
RELEASED ?= $(CURDIR)/build/0.2.0
last-release: $(RELEASED)/.venv/bin/warpproxy
test-upgrade: last-release
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES)
	RELEASED=$(RELEASED) .venv/bin/pytest -ra tests/capture/check_upgrade.py $(ARGS)

$(CURDIR)/build/0.2.0/.venv/bin/warpproxy:
	@git cat-file -e $(RELEASED_COMMIT) 2>/dev/null || { echo "This checkout lacks the commit of" \
		"0.2.0: run git fetch --unshallow, or name a built 0.2.0 with RELEASED=DIR." >&2; exit 1; }
	mkdir -p build/0.2.0
	git archive $(RELEASED_COMMIT) | tar -xC build/0.2.0
	cd build/0.2.0 && CFLAGS=-O0 $(PYTHON) scripts/bootstrap.py

# Capture, netem and IPsec on Debian's 6.1 kernel, in QEMU.
GUEST_TESTS ?= tests/guest/check_*.py
test-guest:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) \
		--optional busybox-static conntrack cpio curl iperf3 qemu-system-x86 wireguard-tools
	scripts/guest.sh --virtual-time .venv/bin/pytest --timeout=0 $(GUEST_TESTS) $(ARGS)

# Failover under keepalived, and three gateways behind ECMP.
test-fleet:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional curl iputils-ping procps \
		wireguard-go wireguard-tools \
		--unpack-whole keepalived
	.venv/bin/pytest -rap tests/fleet/check_failover.py tests/fleet/check_scale_out.py \
		tests/fleet/check_remote_site.py $(ARGS)

# Measures what this build has not yet, in about 55 minutes, keeps the runs in FIGURES, and rewrites the tables and
# plots. TRACES holds the recordings. ARGS names sections, or --dry-run. `training` needs PyTorch in .venv.
FIGURES ?= docs/figures
figures:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) \
		--optional libgtp6 libosmoctrl0 libosmovty9 libsodium23 ngtcp2-client ngtcp2-server wireguard-go wireguard-tools \
		--unpack osmo-ggsn --unpack-whole haproxy nginx libnginx-mod-stream
	scripts/awake .venv/bin/warpbench figures $(FIGURES) --measure $(if $(TRACES),--traces $(TRACES)) $(ARGS); \
	status=$$?; run=$(FIGURES)/controller/runs.json.gz; \
	[ ! -e $$run ] || .venv/bin/python -m scripts.plot_run $$run jitter-and-steps >docs/images/controller-run.svg; \
	exit $$status

# dist/: the sdist, manylinux wheels for each Python, and a .deb. uv fetches the Pythons.
release:
	@$(PYTHON) scripts/bootstrap.py --group release $(DEMO_PACKAGES)
	.venv/bin/python -m scripts.release $(ARGS)

# What is in dist/, on clean Debian systems that boot in namespaces.
test-release:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional $(MACHINE_PACKAGES)
	.venv/bin/pytest -ra tests/fleet/check_packages.py $(ARGS)

# Cross-builds the wheel and the .deb for aarch64, and runs a gateway from each, in QEMU.
test-arm:
	@$(PYTHON) scripts/bootstrap.py --dev --group release $(DEMO_PACKAGES) \
		--optional cpio qemu-system-arm
	.venv/bin/python -m scripts.release --machine aarch64 --output dist/aarch64
	DIST=$(CURDIR)/dist/aarch64 .venv/bin/python -m pytest -ra tests/arm/check_gateway.py $(ARGS)

# The chart under a real API server and kubelet. It needs dist/ too, and micromamba.
test-kubernetes: export PATH := $(CURDIR)/.tools/kubernetes/bin:$(PATH)
test-kubernetes: .tools/kubernetes
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional $(MACHINE_PACKAGES) openssl \
		--unpack containerd runc containernetworking-plugins golang-github-containers-common
	.venv/bin/pytest -ra tests/fleet/check_kubernetes.py $(ARGS)

.tools/kubernetes:
	micromamba create -qy -p $(CURDIR)/$@ -c conda-forge etcd kubernetes-helm prometheus \
		kubernetes-client=1.34 kubernetes-node=1.34 kubernetes-server=1.34

# The fuzz runs and the tests of the Cython modules, under AddressSanitizer and UndefinedBehaviorSanitizer.
sanitize:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional curl iperf3 libsodium23
	scripts/sanitize $(ARGS)

lint:
	@$(PYTHON) scripts/bootstrap.py --dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/cython-lint $$(find ext -name '*.pyx' -o -name '*.pxd')
	.venv/bin/mypy
	.venv/bin/stubtest --mypy-config-file pyproject.toml --ignore-disjoint-bases \
		--allowlist ext/stubtest-allowlist.txt $(CYTHON_MODULES)
	.venv/bin/lint-imports

clean:
	rm -rf .tools .venv build dist *.egg-info
	find warpproxy bench \( -name '*.so' -o -name '*.o' \) -delete
