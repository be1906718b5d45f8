\echo Use "ALTER EXTENSION gp_plancast UPDATE" to load this file. \quit

CREATE FUNCTION plancast_plannings(OUT plan text, OUT reason text, OUT statements bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'gp_plancast_plannings' LANGUAGE C VOLATILE EXECUTE ON MASTER;

CREATE VIEW plancast_plannings AS SELECT * FROM plancast_plannings();
GRANT SELECT ON plancast_plannings TO PUBLIC;

CREATE FUNCTION plancast_shared_plans(OUT role oid, OUT statement text, OUT bytes bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'gp_plancast_shared_plans' LANGUAGE C VOLATILE EXECUTE ON MASTER;

CREATE VIEW plancast_shared_plans AS
    SELECT pg_catalog.pg_get_userbyid(role) AS role, statement, bytes FROM plancast_shared_plans();
GRANT SELECT ON plancast_shared_plans TO PUBLIC;

CREATE FUNCTION plancast_forget_plans() RETURNS void
AS 'MODULE_PATHNAME', 'gp_plancast_forget_plans' LANGUAGE C VOLATILE;
REVOKE ALL ON FUNCTION plancast_forget_plans() FROM PUBLIC;
