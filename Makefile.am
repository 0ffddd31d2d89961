ACLOCAL_AMFLAGS = -I build-aux/m4 -I m4
AM_DISTCHECK_CONFIGURE_FLAGS = --enable-tests=require --with-cuda=$(CUDA_ROOT)

# Clients of the library see only include/; the library and the tests add src/.
AM_CPPFLAGS = $(PINPOOL_CPPFLAGS) -I$(srcdir)/include $(CUDA_CPPFLAGS)
AM_CFLAGS = $(PINPOOL_CFLAGS)
CLIENT_LIBS = libpinpool.la $(CUDA_LIBS)

EXTRA_DIST = \
	CONTRIBUTING.md LICENSE .clang-format .clang-tidy docs locks pyproject.toml scripts \
	examples/CMakeLists.txt examples/batches.cpp examples/bursts.c \
	examples/checkpoint.py examples/descriptors.c examples/sharded_checkpoint.py \
	examples/migration_0.c examples/migration_1.c examples/migration_2.c examples/train.py \
	python/from_root.py python/native python/pinpool python/pyproject.toml \
	python/newer_libstdcxx.cpp python/prebuild_shims.py \
	python/run_main.c python/setup.py python/tests
CLEANFILES =
check_PROGRAMS =

include src/local.am
include src/cli.am
include src/interpose.am
include src/install.am
include man/local.am
include bench/local.am
include tests/local.am

check_PROGRAMS += examples/loader
examples_loader_LDADD = $(CLIENT_LIBS)
examples_loader_LDFLAGS = -no-install

check_PROGRAMS += examples/workers
examples_workers_LDADD = $(CLIENT_LIBS)
examples_workers_LDFLAGS = -no-install

# The tarball gets the real configure, and its history.
dist-hook:
	$(AM_V_at)chmod -R u+w $(distdir)/python && \
		find $(distdir)/python -name __pycache__ -prune -exec rm -r {} +
	$(AM_V_at)if test -f $(srcdir)/configure.generated; then \
		rm -f $(distdir)/configure && cp $(srcdir)/configure.generated $(distdir)/configure; \
	fi
	$(AM_V_at)if test -e $(srcdir)/.git; then \
		rm -f $(distdir)/ChangeLog && git -C $(srcdir) log --date=short \
			--format='%ad  %an%n%n%w(0,8,8)%B' >$(distdir)/ChangeLog; \
	fi

.PHONY: install-pages uninstall-pages sim tests-built
