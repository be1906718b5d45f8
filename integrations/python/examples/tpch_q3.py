"""TPC-H query 3 with DuckDB in the workers: three scans, a shuffle, and a join.

One worker is killed in the middle of its task, and the answer is compared with one process's.

    pip install duckdb pyarrow tpchgen-cli
    tpchgen-cli parquet -s 0.1 --parts 4 --tables customer,orders,lineitem --output-dir tpch
    python tpch_q3.py tpch
"""

import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

import plancast

CUSTOMERS = "select c_custkey from source where c_mktsegment = 'BUILDING'"
ORDERS = """select o_orderkey, o_custkey, o_orderdate, o_shippriority from source
            where o_orderdate < date '1995-03-15'"""
LINES = """select l_orderkey, l_extendedprice, l_discount from source
           where l_shipdate > date '1995-03-15'"""
JOIN = """select l_orderkey, sum(l_extendedprice * (1 - l_discount)) as revenue,
                 o_orderdate, o_shippriority
          from customers join orders on c_custkey = o_custkey join lines on l_orderkey = o_orderkey
          group by all order by revenue desc, o_orderdate, l_orderkey limit 10"""

Row = tuple[Any, ...]


def read(files: list[str], query: str) -> pa.Table:
    with duckdb.connect(config={"threads": 1}) as db:
        db.read_parquet(files).create_view("source")
        return db.sql(query).to_arrow_table()


def top_orders(customers: pa.Table, orders: pa.Table, lines: pa.Table) -> list[Row]:
    with duckdb.connect(config={"threads": 1}) as db:
        db.register("customers", customers).register("orders", orders).register("lines", lines)
        return db.sql(JOIN).fetchall()


def scan_for_all(task: plancast.Task, files: list[str], query: str) -> None:
    task.broadcast(read([files[task.index]], query))


def scan_by_key(task: plancast.Task, files: list[str], query: str, key: str) -> None:
    rows = read([files[task.index]], query)
    with duckdb.connect(config={"threads": 1}) as db:
        for partition in range(task.partitions):
            part = db.from_arrow(rows).filter(f"hash({key}) % {task.partitions} = {partition}")
            task.write(partition, part.to_arrow_table())

            # Half of this output is written. No reader will see it, and the task runs again.
            if (key, task.index, task.attempt, partition) == ("l_orderkey", 0, 0, 3):
                print(f"killing worker {os.getpid()}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)


def join(task: plancast.Task, *inputs: Iterator[pa.Table]) -> list[Row]:
    return top_orders(*(pa.concat_tables(batches) for batches in inputs))


def main(directory: Path) -> None:
    customer, orders, lineitem = (
        sorted(str(file) for file in (directory / table).glob("*.parquet"))
        for table in ("customer", "orders", "lineitem")
    )
    if not (customer and orders and lineitem):
        sys.exit(f"{directory} lacks a table; make them with tpchgen-cli, as this file says")

    joined = plancast.Stage(
        join,
        plancast.Stage(scan_for_all, customer, CUSTOMERS, tasks=len(customer)),
        plancast.Stage(scan_by_key, orders, ORDERS, "o_orderkey", tasks=len(orders)),
        plancast.Stage(scan_by_key, lineitem, LINES, "l_orderkey", tasks=len(lineitem)),
        tasks=8,
    )
    with plancast.Executor(max_workers=4) as executor:
        rows = [row for part in executor.run_stages(joined).result() for row in part]
    answer = sorted(rows, key=lambda row: (-row[1], row[2], row[0]))[:10]

    for row in answer:
        print(*row, sep="\t")
    if answer != top_orders(read(customer, CUSTOMERS), read(orders, ORDERS), read(lineitem, LINES)):
        sys.exit("one process gives another answer")
    print("one process gives the same answer")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
