# Needs libplancast where pkg-config finds it. See integrations/postgres/README.md.
MODULE_big = pg_plancast
OBJS = entry.o execute.o publish.o session.o
EXTENSION = pg_plancast
DATA = pg_plancast--0.1.sql

PG_CPPFLAGS = $(shell pkg-config --cflags plancast)
SHLIB_LINK = $(shell pkg-config --libs plancast) -Wl,-rpath,$(shell pkg-config --variable=libdir plancast)

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): pg_plancast.h
