# Needs libplancast and libzstd where pkg-config finds them. See README.md.
MODULE_big = gp_plancast
OBJS = changes.o cut.o dispatch.o entry.o gangs.o hostfile.o module.o plankey.o planning.o \
	plantext.o publish.o receive.o send.o server.o settings.o share.o shmem.o slices.o stats.o \
	stub.o writer.o
EXTENSION = gp_plancast
DATA = gp_plancast--0.1--0.2.sql
DATA_built = gp_plancast--0.2.sql

# Greenplum 6 is PostgreSQL 9.4.
PG_CONFIG ?= pg_config
OBJS += $(if $(findstring PostgreSQL 9.4,$(shell $(PG_CONFIG) --version)),server6.o idle6.o,server7.o)

# The library is linked in, so that a segment host needs only the module.
PG_CPPFLAGS = -I$(includedir) -I$(includedir_internal) $(shell pkg-config --cflags plancast libzstd)
SHLIB_LINK = $(subst -lplancast,-l:libplancast.a,$(shell pkg-config --libs --static plancast)) \
	$(shell pkg-config --libs libzstd) -Wl,--exclude-libs,ALL -Wl,--gc-sections -Wl,-Bsymbolic

# This lets the build run in another directory, with make --file.
VPATH := $(dir $(abspath $(firstword $(MAKEFILE_LIST))))
srcdir := $(VPATH)

PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): gp_plancast.h server.h server6.h server7.h

# Greenplum 6 cannot install one version and update it in one step.
gp_plancast--0.2.sql: gp_plancast--0.1.sql gp_plancast--0.1--0.2.sql
	cat $^ >$@
