-- A dashboard, for --measure --sql: star joins and a UNION ALL view over a year of daily
-- append-optimized partitions.
CREATE TABLE shops AS SELECT i AS shop, 'region ' || i % 8 AS region, i % 3 AS format
    FROM generate_series(1, 200) i DISTRIBUTED BY (shop);
CREATE TABLE products AS SELECT i AS product, 'category ' || i % 20 AS category, i % 50 AS brand
    FROM generate_series(1, 2000) i DISTRIBUTED BY (product);
CREATE TABLE customers AS SELECT i AS customer, 'segment ' || i % 5 AS segment
    FROM generate_series(1, 5000) i DISTRIBUTED BY (customer);
CREATE TABLE calendar AS SELECT date '2023-01-01' + i AS day, i / 7 AS week, i % 7 > 4 AS is_weekend
    FROM generate_series(0, 364) i DISTRIBUTED BY (day);
CREATE TABLE shop_sales (id int, day date, shop int, product int, customer int, amount numeric)
    WITH (appendonly = true) DISTRIBUTED BY (id) PARTITION BY RANGE (day)
    (START (date '2023-01-01') END (date '2024-01-01') EVERY (interval '1 day'));
CREATE TABLE web_sales (id int, day date, shop int, product int, customer int, amount numeric)
    WITH (appendonly = true) DISTRIBUTED BY (id) PARTITION BY RANGE (day)
    (START (date '2023-01-01') END (date '2024-01-01') EVERY (interval '1 day'));
INSERT INTO shop_sales SELECT i, date '2023-01-01' + i % 365, 1 + i % 199, 1 + i % 1999, 1 + i % 4999, i % 97
    FROM generate_series(1, 100000) i;
INSERT INTO web_sales SELECT i, date '2023-01-01' + i % 365, 1 + i % 7, 1 + i % 1997, 1 + i % 4993, i % 89
    FROM generate_series(1, 50000) i;
CREATE VIEW sales AS SELECT 'shop'::text AS channel, * FROM shop_sales
    UNION ALL SELECT 'web', * FROM web_sales;
ANALYZE shops;
ANALYZE products;
ANALYZE customers;
ANALYZE calendar;
ANALYZE shop_sales;
ANALYZE web_sales;

SELECT region, category, sum(amount) FROM shop_sales JOIN shops USING (shop) JOIN products USING (product)
    WHERE day >= '2023-12-01' GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT 10;
SELECT week, segment, count(*), sum(amount)
    FROM shop_sales JOIN calendar USING (day) JOIN customers USING (customer) JOIN shops USING (shop)
    JOIN products USING (product)
    WHERE day >= '2023-10-01' AND format = 1 AND brand < 10 GROUP BY 1, 2 ORDER BY 1, 2;
SELECT channel, day, sum(amount) FROM sales WHERE day >= '2023-12-25' GROUP BY 1, 2 ORDER BY 1, 2;
SELECT channel, region, count(DISTINCT customer) FROM sales JOIN shops USING (shop)
    WHERE day BETWEEN '2023-11-01' AND '2023-11-30' GROUP BY 1, 2 ORDER BY 1, 2;
SELECT category, segment, sum(amount), rank() OVER (PARTITION BY segment ORDER BY sum(amount) DESC)
    FROM sales JOIN products USING (product) JOIN customers USING (customer) JOIN calendar USING (day)
    WHERE is_weekend AND day >= '2023-12-01' GROUP BY 1, 2 ORDER BY 2, 4, 1;
SELECT channel, sum(amount) FROM sales GROUP BY 1 ORDER BY 1;
