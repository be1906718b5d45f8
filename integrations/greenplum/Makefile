# Needs libplancast and libzstd where pkg-config finds them. See README.md.
MODULE_big = gp_plancast
OBJS = cache.o cut.o dispatch.o hostfile.o idle.o module.o publish.o receive.o send.o server.o \
	stats.o stub.o writer.o
EXTENSION = gp_plancast
DATA = gp_plancast--0.1.sql

# The library is linked in, so that a segment host needs only the module.
PG_CPPFLAGS = -I$(includedir) -I$(includedir_internal) $(shell pkg-config --cflags plancast libzstd)
SHLIB_LINK = $(subst -lplancast,-l:libplancast.a,$(shell pkg-config --libs --static plancast)) \
	$(shell pkg-config --libs libzstd) -Wl,--exclude-libs,ALL -Wl,--gc-sections -Wl,-Bsymbolic

# This lets the build run in another directory, with make --file.
VPATH := $(dir $(abspath $(firstword $(MAKEFILE_LIST))))
srcdir := $(VPATH)

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): gp_plancast.h server.h
