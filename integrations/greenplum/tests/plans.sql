-- One of each shape of plan that the module cuts. Every result is the same on each run.
SET client_min_messages = warning;
SET statement_mem = '1GB';
CREATE TABLE orders AS
    SELECT i AS id, i % 7 AS customer, i * 3 AS amount FROM generate_series(1, 60) i
    DISTRIBUTED BY (id);
CREATE TABLE customers AS
    SELECT i AS id, 'name ' || i AS name, i % 3 AS region FROM generate_series(0, 8) i
    DISTRIBUTED BY (id);
CREATE TABLE regions AS SELECT i AS id FROM generate_series(0, 2) i DISTRIBUTED REPLICATED;
CREATE TABLE events (id int, day int, amount int) DISTRIBUTED BY (id)
    PARTITION BY RANGE (day) (START (0) END (40) EVERY (1));
CREATE TABLE archive (id int, day int) WITH (appendonly = true) DISTRIBUTED BY (id)
    PARTITION BY RANGE (day) (START (0) END (8) EVERY (2));
CREATE INDEX ON orders (amount);
CREATE INDEX ON events (amount);
INSERT INTO events SELECT id, id % 40, amount FROM orders;
ANALYZE orders;
ANALYZE customers;
ANALYZE events;

-- Joins, aggregates, windows and direct dispatch
SELECT name, sum(amount) FROM orders JOIN customers ON customer = customers.id GROUP BY 1 ORDER BY 1;
SELECT region, count(DISTINCT customer), count(DISTINCT amount)
    FROM orders FULL JOIN customers ON customer = customers.id GROUP BY ROLLUP (region);
SELECT id, rank() OVER (PARTITION BY customer ORDER BY amount) FROM orders ORDER BY id LIMIT 9;
SELECT * FROM orders WHERE id = 17;
SELECT count(*) FROM regions JOIN customers ON region = regions.id;
SELECT row_to_json(o) FROM orders o (a, b, c) JOIN customers ON b = region WHERE a < 9 ORDER BY a;
SELECT x, name FROM (VALUES (1), (2)) v (x) JOIN customers ON x = region;

-- SubPlans, and InitPlans whose values are used in other slices
SELECT id, (SELECT max(amount) FROM orders WHERE customer = c.id AND amount > c.region) FROM customers c;
SELECT count(*) FROM orders WHERE customer NOT IN (SELECT region FROM customers) OR amount = 3;
SELECT count(*) FROM orders a JOIN orders b ON a.customer = b.amount
    WHERE a.amount > (SELECT avg(amount) FROM orders WHERE id > (SELECT min(id) FROM customers))
    AND b.id < (SELECT max(id) FROM customers);
SELECT name FROM customers WHERE name = (SELECT max(name) FROM customers)
    OR id = ANY (ARRAY(SELECT customer FROM orders WHERE id < 3));

-- Shared scans and recursion
SET gp_cte_sharing = on;
WITH totals AS (SELECT customer, sum(amount) AS total FROM orders GROUP BY 1)
    SELECT count(*), sum(a.total) FROM totals a JOIN totals b ON a.total > b.total + a.customer;
RESET gp_cte_sharing;
WITH RECURSIVE chain (id) AS (
    SELECT id FROM customers WHERE id = 1
    UNION ALL SELECT orders.id FROM chain JOIN orders ON orders.id = chain.id * 2)
    SELECT * FROM chain;

-- Partitions: all of them, chosen by a constant, chosen by a join, and by index
SELECT sum(amount) FROM events UNION ALL SELECT sum(id) FROM events WHERE amount > 30
    UNION ALL SELECT count(e) FROM events e WHERE row_to_json(e)::text LIKE '%"day":1%';
SELECT count(*) FROM events WHERE day BETWEEN 3 AND 9;
SELECT sum(amount) FROM events JOIN customers ON day = customers.id WHERE region = 1;
SET enable_seqscan = off;
SELECT a.id, b.id FROM events a JOIN events b ON a.day = b.id WHERE a.amount < 20 AND b.amount < 15;
RESET enable_seqscan;

-- Slices that run in the coordinator's entry database
SELECT count(*) FROM orders JOIN pg_class ON relnatts = customer WHERE relname = 'orders';
CREATE TABLE names AS SELECT relname::text FROM pg_class WHERE relname = 'events' DISTRIBUTED RANDOMLY;
TABLE names;

-- Writes
INSERT INTO orders VALUES (61, 1, 5);
INSERT INTO orders SELECT id + 100, region, (SELECT max(amount) FROM orders) FROM customers RETURNING id;
INSERT INTO archive SELECT amount, customer FROM orders;
INSERT INTO archive_1_prt_1 SELECT region, id FROM customers WHERE id < 2;
UPDATE orders SET amount = amount + region FROM customers WHERE customer = customers.id;
UPDATE orders SET id = id + 1000 WHERE amount > (SELECT avg(amount) FROM orders);
UPDATE events SET amount = events.amount + 1 FROM events other WHERE other.amount = events.id;
UPDATE archive SET id = id + 1 WHERE day = 3;
DELETE FROM events WHERE day IN (SELECT region FROM customers);
DELETE FROM archive USING customers WHERE day = region + 5;
WITH gone AS (DELETE FROM orders WHERE customer = 6 RETURNING *) SELECT sum(amount) FROM gone;
CREATE MATERIALIZED VIEW totals AS SELECT customer, sum(amount) FROM orders GROUP BY 1;
REFRESH MATERIALIZED VIEW totals;
COPY (SELECT * FROM totals ORDER BY 1) TO STDOUT;
ALTER TABLE names SET DISTRIBUTED BY (relname);
SELECT id FROM customers WHERE region = 1 FOR UPDATE;

-- Updatable views
CREATE VIEW large AS SELECT * FROM orders WHERE amount > 50 WITH CHECK OPTION;
UPDATE large SET amount = amount + 1 WHERE customer IN (SELECT region FROM customers);
INSERT INTO large SELECT id + 200, region, 60 FROM customers;
INSERT INTO large VALUES (300, 1, 1);

-- Cursors
BEGIN;
DECLARE joined CURSOR FOR SELECT orders.id, name FROM orders JOIN customers ON customer = customers.id
    WHERE amount > (SELECT min(amount) FROM orders) ORDER BY 1;
DECLARE one CURSOR FOR SELECT * FROM orders WHERE id = 2;
FETCH 3 FROM joined;
FETCH one;
UPDATE orders SET amount = 0 WHERE CURRENT OF one;
FETCH 3 FROM joined;
COMMIT;

-- Prepared statements, whose stable functions are folded anew, and PL/pgSQL
PREPARE matching (int) AS SELECT count(*) FROM orders JOIN customers ON customer = region
    WHERE amount > $1 AND customers.id < current_setting('extra_float_digits')::int + 4;
EXECUTE matching (10);
SET extra_float_digits = 2;
EXECUTE matching (10);
CREATE FUNCTION churn() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    c record;
    total bigint := 0;
BEGIN
    FOR c IN SELECT * FROM customers ORDER BY id LOOP
        BEGIN
            total := total + (SELECT count(*) FROM orders WHERE amount / c.region > c.id);
            UPDATE orders SET amount = amount + 1 WHERE customer = c.id;
        EXCEPTION WHEN division_by_zero THEN
            total := total + 1000;
        END;
    END LOOP;
    RETURN total;
END $$;
SELECT churn();
CREATE FUNCTION largest() RETURNS int STABLE LANGUAGE sql AS 'SELECT max(id) FROM customers';
SELECT count(*) FROM orders WHERE customer < largest() - 4;

-- Errors and permissions. The role is the tests'.
SELECT count(*) FROM orders JOIN customers ON amount / (customer - customer) = region;
GRANT SELECT ON customers TO guest;
GRANT SELECT (id), UPDATE (amount) ON orders TO guest;
SET ROLE guest;
SELECT count(*) FROM orders JOIN customers ON customer = region;
UPDATE orders SET amount = region FROM customers WHERE orders.id = customers.id + 1;
DELETE FROM orders USING customers WHERE orders.id = region;
RESET ROLE;
BEGIN READ ONLY;
SELECT count(*) FROM orders JOIN customers ON customer = region;
DELETE FROM orders;
ROLLBACK;

TABLE orders;
TABLE events;
TABLE archive;
