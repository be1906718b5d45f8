\echo Use "CREATE EXTENSION pg_plancast" to load this file. \quit

CREATE FUNCTION plancast_publish(session bigint, query bigint, sql text) RETURNS bigint
    AS 'MODULE_PATHNAME', 'pg_plancast_publish' LANGUAGE C STRICT;

CREATE FUNCTION plancast_dispatch(session bigint, query bigint, sql text, writer text) RETURNS bigint
    AS 'MODULE_PATHNAME', 'pg_plancast_dispatch' LANGUAGE C STRICT;

CREATE FUNCTION plancast_execute(session bigint, query bigint) RETURNS SETOF record
    AS 'MODULE_PATHNAME', 'pg_plancast_execute' LANGUAGE C STRICT;

REVOKE ALL ON FUNCTION plancast_publish, plancast_dispatch, plancast_execute FROM PUBLIC;
