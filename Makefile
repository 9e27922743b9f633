# Each target sets up all that it needs: Debian packages, uv and .venv.

PYTHON ?= python3
DEMO_PACKAGES := iproute2 libbpf1 nftables
TEST_PACKAGES := \
	chromium \
	chromium-driver \
	conntrack \
	curl \
	git \
	iperf3 \
	bpftool
# Installing these would start a server, so they are only unpacked. The first on offer is enough.
TEST_UNPACKED := promtool,prometheus

# Without root, the packages that the demo needs are unpacked here too.
UNPACKED := $(CURDIR)/.tools/root
MULTIARCH := $(shell uname -m)-linux-gnu
export PATH := $(CURDIR)/.venv/bin:$(PATH):/usr/sbin:/sbin:$(CURDIR)/.tools/bin
export PATH := $(PATH):$(UNPACKED)/usr/sbin:$(UNPACKED)/usr/bin:$(UNPACKED)/sbin:$(UNPACKED)/bin
export LD_LIBRARY_PATH := $(UNPACKED)/usr/lib/$(MULTIARCH):$(UNPACKED)/lib/$(MULTIARCH)$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))

.PHONY: demo test sanitize lint clean

demo:
	@$(PYTHON) scripts/bootstrap.py $(DEMO_PACKAGES)
	.venv/bin/warpbench demo $(ARGS)

test:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional $(TEST_PACKAGES) \
		--unpack $(TEST_UNPACKED)
	.venv/bin/pytest -ra $(ARGS)

# The tests of the Cython modules, under AddressSanitizer and UndefinedBehaviorSanitizer.
sanitize:
	@$(PYTHON) scripts/bootstrap.py --dev $(DEMO_PACKAGES) --optional curl iperf3
	scripts/sanitize $(ARGS)

lint:
	@$(PYTHON) scripts/bootstrap.py --dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/cython-lint $$(find ext -name '*.pyx' -o -name '*.pxd')
	.venv/bin/mypy
	.venv/bin/lint-imports

clean:
	rm -rf .tools .venv build dist *.egg-info
	find warpproxy bench \( -name '*.so' -o -name '*.o' \) -delete
