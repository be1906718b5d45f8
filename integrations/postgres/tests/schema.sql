CREATE EXTENSION pg_plancast;

CREATE TABLE customers AS SELECT id, 'région ' || id % 7 AS region FROM generate_series(1, 200) id;
CREATE TABLE orders AS SELECT id, id % 200 + 1 AS customer, id * 1.25 AS total FROM generate_series(1, 5000) id;
ALTER TABLE customers ADD PRIMARY KEY (id);

CREATE TABLE events (day int, amount int) PARTITION BY RANGE (day);
DO $$ BEGIN
    FOR day IN 0..1999 LOOP
        EXECUTE format('CREATE TABLE events_%s PARTITION OF events FOR VALUES FROM (%1$s) TO (%s)', day, day + 1);
    END LOOP;
END $$;
INSERT INTO events SELECT n % 2000, n FROM generate_series(1, 6000) n;
ANALYZE customers, orders;

-- The queries that are tested and measured.
CREATE TABLE queries (name, sql, columns) AS VALUES
    ('join',
     'SELECT o.id, region, sum(total) OVER (PARTITION BY region ORDER BY o.id) FROM orders o
      JOIN customers c ON c.id = customer WHERE total > (SELECT avg(total) FROM orders) ORDER BY 1',
     'id int, region text, total numeric'),
    ('partitions',
     'SELECT day % 10, count(*), sum(amount) FROM events WHERE amount > 5 GROUP BY 1 ORDER BY 1',
     'digit int, events bigint, amount bigint');

CREATE SEQUENCE counter;
CREATE ROLE ordinary;
CREATE DATABASE other;
\connect other
CREATE EXTENSION pg_plancast;
