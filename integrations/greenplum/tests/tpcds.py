"""Writes TPC-DS for --sql: tpcds.py SCALE DIRECTORY. It needs duckdb and duckdb-extension-tpcds."""

import importlib
import sys
from pathlib import Path


def main(scale: float, directory: Path) -> None:
    database = importlib.import_module("duckdb").connect()
    package = Path(str(importlib.import_module("duckdb_extension_tpcds").__file__)).parent
    database.execute(f"LOAD '{next(package.rglob('*.duckdb_extension'))}'")
    database.execute(f"CALL dsdgen(sf = {scale})")

    directory.mkdir(parents=True, exist_ok=True)
    statements = []
    for (table,) in database.execute("SHOW TABLES").fetchall():
        described = database.execute(f"DESC {table}").fetchall()
        columns = [f"{name} {kind}" for name, kind, *_ in described]
        rows = directory / f"{table}.csv"
        database.execute(f"COPY {table} TO '{rows}' (HEADER false)")
        statements += [
            f"CREATE TABLE {table} ({', '.join(columns)}) DISTRIBUTED BY ({described[0][0]});",
            f"COPY {table} FROM '{rows}' CSV;",
            f"ANALYZE {table};",
        ]

    queries = database.execute("SELECT query FROM tpcds_queries() ORDER BY query_nr").fetchall()
    statements += [query.strip().rstrip(";") + ";" for (query,) in queries]
    (directory / "tpcds.sql").write_text("\n".join(statements) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(float(sys.argv[1]), Path(sys.argv[2]).resolve())
