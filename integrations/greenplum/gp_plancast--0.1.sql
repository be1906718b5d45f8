\echo Use "CREATE EXTENSION gp_plancast" to load this file. \quit

CREATE FUNCTION plancast_dispatches(
    OUT route text,
    OUT reason text,
    OUT is_fallback boolean,
    OUT dispatches bigint,
    OUT executors bigint,
    OUT libpq_bytes bigint,
    OUT store_bytes bigint,
    OUT skipped_bytes bigint
) RETURNS SETOF record
AS 'MODULE_PATHNAME', 'gp_plancast_dispatches' LANGUAGE C VOLATILE EXECUTE ON MASTER;

CREATE VIEW plancast_dispatches AS SELECT * FROM plancast_dispatches();
GRANT SELECT ON plancast_dispatches TO PUBLIC;

CREATE FUNCTION plancast_reset_dispatches() RETURNS void
AS 'MODULE_PATHNAME', 'gp_plancast_reset_dispatches' LANGUAGE C VOLATILE;
REVOKE ALL ON FUNCTION plancast_reset_dispatches() FROM PUBLIC;
